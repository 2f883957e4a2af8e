package channel

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

// Queries ask a target about its LUNs. They use scratch memory of the channel's own, so that
// recovery needs no buffer from a disk, and an unproven LUN is never shown one.
const (
	slotBytes = 4096
	slots     = 32
	// LUNListBytes is the longest answer about the whole target. It lists 4096 LUNs.
	LUNListBytes = 8 + 8*4096
	maxTries     = 5
	listSlot     = slots // The one large slot, after the others.
)

type queries struct {
	mem       []byte
	region    transport.Region
	freeSlots []int
	lostSlots int
	waiting   deque.Deque[*query]
}

// A query is one command that reads a little. Nobody hears of it if its channel fails.
type query struct {
	Task
	cdb    scsi.CDB
	length int
	slot   int
	tries  int
	done   func(data []byte, result scsi.Result)
}

func (ch *Channel) setUpScratch() (err error) {
	ch.mem, err = unix.Mmap(-1, 0, slots*slotBytes+LUNListBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("map memory: %w", err)
	}
	for i := range slots {
		ch.freeSlots = append(ch.freeSlots, i)
	}
	ch.region, err = ch.Register(ch.mem)
	return err
}

func (ch *Channel) freeScratch() {
	if ch.mem != nil {
		_ = unix.Munmap(ch.mem)
	}
	ch.queries = queries{}
}

// Ask queues a query about a LUN, or about the whole target if u is nil.
func (ch *Channel) Ask(u *Unit, cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	q := &query{cdb: cdb, length: length, slot: listSlot, done: done}
	q.unit = u
	// An inspection that has begun goes on before another begins.
	ch.waiting.PushFront(q)
	ch.sendQueries()
}

func (ch *Channel) sendQueries() {
	for n := ch.waiting.Len(); n > 0 && len(ch.freeSlots) > 0 && ch.room(ordinary) > 0; n-- {
		q := ch.waiting.Pop()
		if q.unit != nil {
			if q.unit.paused {
				ch.waiting.PushBack(q)
				continue
			}
			last := len(ch.freeSlots) - 1
			q.slot, ch.freeSlots = ch.freeSlots[last], ch.freeSlots[:last]
		}
		iu := ch.beginCommand(&q.Task, q, q.unit, &q.cdb, ch.session.Timeouts().Command)
		if q.length > 0 {
			// Not every target reports a short transfer, and another LUN's answer must not show through.
			clear(q.bytes(ch))
			srp.PutDirect(iu, false, ch.region.Addr+uint64(q.slot*slotBytes), ch.region.RKey, q.length)
		}
	}
}

func (q *query) bytes(ch *Channel) []byte { return ch.mem[q.slot*slotBytes:][:q.length] }

func (q *query) Answered(ch *Channel, m *srp.Message) {
	// A copy, because the target can write to the original while it is being parsed.
	data := slices.Clone(q.bytes(ch)[:q.length-int(min(m.ResidualBytes, uint32(q.length)))])
	if q.slot != listSlot {
		ch.freeSlots = append(ch.freeSlots, q.slot)
	}
	r := Result(m)
	if q.unit != nil {
		q.unit.owner.HandleSense(r.Sense)
	}
	q.end(ch, data, r)
}

func (q *query) end(ch *Channel, data []byte, r scsi.Result) {
	if q.tries++; r.Action() == scsi.Retry && q.tries <= maxTries {
		ch.waiting.PushFront(q)
		return
	}
	q.done(data, r)
}

func (q *query) Unanswered(ch *Channel, _ bool) {
	if ch.Up() {
		q.end(ch, nil, scsi.Result{Status: scsi.TaskAborted})
	}
}

func (q *query) Overdue(ch *Channel) { ch.Escalate(&q.Task) }

func (q *query) Quarantine(ch *Channel) bool {
	ch.lostSlots++
	return q.slot != listSlot && ch.lostSlots <= slots/2
}
