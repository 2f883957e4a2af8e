package initiator

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

// Queries ask a target about its LUNs. They use scratch memory of the channel's own, so that
// recovery needs no buffer from a disk, and an unproven LUN is never shown one.
const (
	slotBytes = 4096
	slots     = 32
	// MaxLUNs is the most LUNs that a session uses.
	MaxLUNs      = 4096
	lunListBytes = 8 + 8*MaxLUNs
	listSlot     = slots // The one large slot, after the others.
)

type queries struct {
	mem       []byte
	region    transport.Region
	freeSlots []int
	lostSlots int
	waiting   deque[*query]
}

// A query is one command that reads a little. Nobody hears of it if its channel fails.
type query struct {
	task
	cdb    scsi.CDB
	length int
	slot   int
	tries  int
	done   func(data []byte, result scsi.Result)
}

func (ch *channel) setUpScratch() (err error) {
	ch.mem, err = unix.Mmap(-1, 0, slots*slotBytes+lunListBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("map memory: %w", err)
	}
	for i := range slots {
		ch.freeSlots = append(ch.freeSlots, i)
	}
	ch.region, err = ch.conn.Register(ch.mem, transport.RemoteReadWrite)
	return err
}

func (ch *channel) freeScratch() {
	if ch.mem != nil {
		_ = unix.Munmap(ch.mem)
	}
	ch.queries = queries{}
}

// ask queues a query about a LUN, or about the whole target if p is nil.
func (ch *channel) ask(p *path, cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	q := &query{cdb: cdb, length: length, slot: listSlot, done: done}
	q.owner, q.path = q, p
	if p != nil {
		q.lun = p.wire
	}
	// A survey that has begun goes on before another begins.
	ch.waiting.pushFront(q)
	ch.sendQueries()
}

func (ch *channel) sendQueries() {
	for n := ch.waiting.n; n > 0 && len(ch.freeSlots) > 0 && ch.room(ordinary) > 0; n-- {
		q := ch.waiting.pop()
		if q.path != nil {
			if d := q.path.disk; d != nil && d.phase == fencing {
				ch.waiting.pushBack(q) // The reset might swallow it.
				continue
			}
			last := len(ch.freeSlots) - 1
			q.slot, ch.freeSlots = ch.freeSlots[last], ch.freeSlots[:last]
		}
		iu := ch.begin(&q.task, ch.s.settings.CommandTimeout)
		srp.PutCommand(iu, q.tag, q.lun, &q.cdb)
		if q.length > 0 {
			// Not every target reports a short transfer, and another LUN's answer must not show through.
			clear(q.bytes(ch))
			srp.PutDirect(iu, false, ch.region.Addr+uint64(q.slot*slotBytes), ch.region.RKey, q.length)
		}
	}
}

func (q *query) bytes(ch *channel) []byte { return ch.mem[q.slot*slotBytes:][:q.length] }

// result reads a command's outcome. A response code means that the target did not like the IU.
func result(m *srp.Message) scsi.Result {
	if m.HasCode && m.Code != 0 {
		return scsi.Result{Status: scsi.TaskAborted}
	}
	return scsi.Result{Status: scsi.Status(m.Status), Sense: scsi.ParseSense(m.Sense)}
}

func (q *query) answered(ch *channel, m *srp.Message) {
	// A copy, because the target can write to the original while it is being parsed.
	data := slices.Clone(q.bytes(ch)[:q.length-int(min(m.ResidualBytes, uint32(q.length)))])
	if q.slot != listSlot {
		ch.freeSlots = append(ch.freeSlots, q.slot)
	}
	r := result(m)
	if q.path != nil {
		q.path.notice(r.Sense)
	}
	q.end(ch, data, r)
}

func (q *query) end(ch *channel, data []byte, r scsi.Result) {
	if q.tries++; r.Action() == scsi.Retry && q.tries <= maxTries {
		ch.waiting.pushFront(q)
		return
	}
	q.done(data, r)
}

func (q *query) unanswered(ch *channel, _ bool) {
	if ch.up {
		q.end(ch, nil, scsi.Result{Status: scsi.TaskAborted})
	}
}

func (q *query) overdue(ch *channel) { ch.escalate(&q.task) }

func (q *query) quarantine(ch *channel) bool {
	ch.lostSlots++
	return q.slot != listSlot && ch.lostSlots <= slots/2
}
