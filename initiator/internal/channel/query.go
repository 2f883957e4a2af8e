package channel

import (
	"fmt"

	"golang.org/x/sys/unix"

	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/srp"
	"srpd/transport"
)

// Queries ask a target about its LUNs. They use scratch memory of the channel's own, so that
// recovery needs no buffer from a disk, and a stranger is never shown one.
const (
	// QueryBytes is the longest answer to a query, but for a list of LUNs.
	QueryBytes = 4096
	// LUNListBytes lists 4096 LUNs.
	LUNListBytes = 8 + 8*4096

	smallSlots = 32
	largeSlots = 3 // A stuck LUN may sit on one.
	maxTries   = 5
)

type queries struct {
	mem          []byte
	region       transport.Region
	small, large slots
	waiting      deque.Deque[*query]
}

// slots are equal parts of the scratch memory, known by their offsets.
type slots struct {
	free  []int
	spare int // How many more may be lost to quarantine.
}

// A query is one command that moves a little data.
type query struct {
	Task
	cdb    scsi.CDB
	length int
	slots  *slots
	offset int
	tries  int
	answer []byte
	done   func(data []byte, result scsi.Result)

	// Only for one that sends data.
	out    []byte
	wanted func() bool
}

func (ch *Channel) setUpScratch() (err error) {
	if ch.forFlushes {
		return nil
	}
	const smallBytes = smallSlots * QueryBytes
	ch.mem, err = unix.Mmap(-1, 0, smallBytes+largeSlots*LUNListBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("map memory: %w", err)
	}
	ch.small, ch.large = newSlots(0, QueryBytes, smallSlots), newSlots(smallBytes, LUNListBytes, largeSlots)
	ch.region, err = ch.Register(ch.mem)
	return err
}

func newSlots(offset, each, n int) slots {
	s := slots{spare: n / 2}
	for i := range n {
		s.free = append(s.free, offset+i*each)
	}
	return s
}

func (ch *Channel) freeScratch() {
	if ch.mem != nil {
		_ = unix.Munmap(ch.mem)
	}
	ch.queries = queries{}
}

// Ask queues a query that reads length bytes. Nobody hears of it if its channel fails.
func (ch *Channel) Ask(u *Unit, cdb scsi.CDB, length int, done func([]byte, scsi.Result)) {
	ch.Put(NewQuestion(u, cdb, length, done))
}

// A Question is a query that can be put again once it has been answered, and then allocates nothing.
type Question query

// NewQuestion is the first half of Ask.
func NewQuestion(u *Unit, cdb scsi.CDB, length int, done func([]byte, scsi.Result)) *Question {
	return &Question{Task: Task{unit: u}, cdb: cdb, length: length, done: done}
}

// Put is the second.
func (ch *Channel) Put(q *Question) {
	q.slots, q.tries = &ch.small, 0
	if q.length > QueryBytes {
		q.slots = &ch.large
	}
	// An inspection that has begun goes on before another begins.
	ch.waiting.PushFront((*query)(q))
	ch.sendQueries()
}

// Tell queues a command that sends a little data. It is dropped if it is no longer wanted when its
// turn comes, and is never sent twice: TASK ABORTED stands for an unknown outcome.
func (ch *Channel) Tell(u *Unit, cdb scsi.CDB, data []byte, wanted func() bool, done func(scsi.Result)) {
	ch.waiting.PushFront(&query{
		Task: Task{unit: u}, cdb: cdb, length: len(data), slots: &ch.small, tries: maxTries,
		done: func(_ []byte, r scsi.Result) { done(r) }, out: data, wanted: wanted,
	})
	ch.sendQueries()
}

func (ch *Channel) sendQueries() {
	for n := ch.waiting.Len(); n > 0 && len(ch.small.free) > 0 && ch.room(ordinary) > 0; n-- {
		q := ch.waiting.Pop()
		if q.wanted != nil && !q.wanted() {
			continue
		}
		free := q.slots.free
		if q.unit.paused || len(free) == 0 {
			ch.waiting.PushBack(q)
			continue
		}
		q.offset, q.slots.free = free[len(free)-1], free[:len(free)-1]
		iu := ch.beginCommand(&q.Task, q, q.unit, asking, &q.cdb, ch.session.Timeouts().Command)
		if q.length > 0 {
			// Not every target reports a short transfer, and another LUN's answer must not show through.
			clear(q.bytes(ch))
			copy(q.bytes(ch), q.out)
			srp.PutDirect(iu, q.out != nil, ch.region.Addr+uint64(q.offset), ch.region.RKey, q.length)
		}
	}
}

func (q *query) bytes(ch *Channel) []byte { return ch.mem[q.offset:][:q.length] }

func (q *query) Answered(ch *Channel, m *srp.Message) {
	// A copy, because the target can write to the original while it is being parsed.
	q.answer = append(q.answer[:0], q.bytes(ch)[:q.length-int(min(m.ResidualBytes, uint32(q.length)))]...)
	q.slots.free = append(q.slots.free, q.offset)
	if q.slots == &ch.large { // The list of LUNs involves no disk either, and is read even where no probe is needed.
		ch.roundTrip = ch.now() - q.sentAt
	}
	r := Result(m)
	q.unit.owner.HandleSense(r.Sense)
	q.end(ch, q.answer, r)
}

func (q *query) end(ch *Channel, data []byte, r scsi.Result) {
	if q.tries++; r.Action() == scsi.Retry && q.tries <= maxTries {
		ch.waiting.PushFront(q)
	} else if ch.Up() {
		q.done(data, r)
	}
}

func (q *query) Unanswered(ch *Channel, _ bool) {
	if q.slots == &ch.large {
		q.tries = maxTries // Each try may cost one of very few slots.
	}
	if ch.Up() {
		q.end(ch, nil, scsi.Result{Status: scsi.TaskAborted})
	}
}

func (q *query) Overdue(ch *Channel) { ch.Escalate(&q.Task) }

func (q *query) Quarantine(*Channel) bool {
	if q.length == 0 {
		q.slots.free = append(q.slots.free, q.offset)
		return true
	}
	q.slots.spare--
	return q.slots.spare >= 0
}
