package queue

// A request gets all its buffers at once. Reads and writes each wait in order of arrival, but not
// for each other: writes may be waiting for a slow flush with their buffers.

import (
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/deque"
	"srpd/initiator/internal/env"
)

const (
	// starvedAfter is how long a request waits for memory that is not about to come back.
	starvedAfter = time.Second
	// A request of up to smallBytes goes ahead of one that has waited for overtakeAfter.
	smallBytes    = 64 << 10
	overtakeAfter = 100 * time.Millisecond
	// maxQuarantinedBytes of one disk may wait for the death of a channel.
	maxQuarantinedBytes = 32 << 20
	// keepIdleChunk is how long a disk keeps an empty chunk, and with it the registrations.
	keepIdleChunk = 30 * time.Second
)

type admission struct {
	reads, writes deque.Deque[*Request]
	lent          int // Requests that have buffers.
}

func (a *admission) queueOf(r *Request) *deque.Deque[*Request] {
	if r.op == env.Read {
		return &a.reads
	}
	return &a.writes
}

func (a *admission) waiting() bool { return a.reads.Len()+a.writes.Len() > 0 }

// oldestFirst orders the two queues by their first requests.
func (a *admission) oldestFirst() [2]*deque.Deque[*Request] {
	if a.reads.Len() == 0 || a.writes.Len() > 0 && a.writes.Front().began < a.reads.Front().began {
		return [...]*deque.Deque[*Request]{&a.writes, &a.reads}
	}
	return [...]*deque.Deque[*Request]{&a.reads, &a.writes}
}

// admit lends r its buffers now, or else queues it.
func (q *Queue) admit(r *Request) (ready bool) {
	if !q.admission.waiting() && q.borrow(r) {
		return true
	}
	q.admission.queueOf(r).PushBack(r)
	q.g.Wake()
	return false
}

// Admitting counts the requests that wait for buffers.
func (q *Queue) Admitting() int { return q.admission.reads.Len() + q.admission.writes.Len() }

// withdraw is for a request that is released while it waits.
func (q *Queue) withdraw(r *Request) {
	q.admission.queueOf(r).Remove(r)
	q.g.Wake()
}

// Lend serves the requests that wait. The younger queue gets only the reserve while the older one
// waits, or a large request would never find all its buffers free.
func (q *Queue) Lend() {
	for !q.g.Closed && q.admission.waiting() {
		order := q.admission.oldestFirst()
		switch older, younger := order[0], order[1]; {
		case q.borrow(older.Front()):
			older.Pop().ready()
		case younger.Len() > 0 && (q.borrowReserve(younger.Front()) || q.awaitsFlush(older.Front()) && q.borrow(younger.Front())):
			younger.Pop().ready()
		case !q.overtake(older) && !q.overtake(younger):
			return
		}
	}
}

// overtake lends the reserve to a small request behind large ones, whose memory a slow client may hold for minutes.
func (q *Queue) overtake(queue *deque.Deque[*Request]) bool {
	if queue.Len() < 2 || q.g.Now()-queue.Front().began < overtakeAfter {
		return false
	}
	var small *Request
	if !queue.Any(func(r *Request) bool { small = r; return r.length <= smallBytes }) || !q.borrowReserve(small) {
		return false
	}
	queue.Remove(small)
	small.ready()
	return true
}

func (q *Queue) awaitsFlush(r *Request) bool { return r.op != env.Read && q.store.Committing() }

func (q *Queue) borrow(r *Request) bool {
	// A disk in an outage would sit on its share for as long as that lasts.
	spare := q.g.Pool.HalfLent() && q.hold.since != 0 && q.Held()
	return !spare && r.split(q.memory.Take) || q.borrowReserve(r)
}

// borrowReserve leaves the reserve to reads while writes are waiting for a flush, which may be slow.
func (q *Queue) borrowReserve(r *Request) bool {
	return (r.op > env.Write || r.length <= buffers.ChunkBytes) && !q.awaitsFlush(r) && r.split(q.memory.TakeReserve)
}

// TickMemory gives idle memory back, and finds some for a request that has waited too long.
func (q *Queue) TickMemory(now time.Duration) {
	q.memory.Shrink(keepIdleChunk)
	if !q.admission.waiting() && q.memory.Quarantined() <= maxQuarantinedBytes || q.Held() {
		return
	}
	queue := q.admission.oldestFirst()[0]
	starved := queue.Len() > 0 && now-queue.Front().began >= min(starvedAfter, q.g.Policy.Hold/2)
	switch {
	case starved && q.admission.lent == 0 && q.memory.Quarantined() == 0 && queue.Front().split(q.memory.Overdraw):
		// Other disks hold the pool. One request at a time goes on all the same.
		queue.Pop().ready()
	case starved || q.memory.Quarantined() > maxQuarantinedBytes:
		q.disk.FreeQuarantine(q.memory)
	}
	q.g.Wake()
}

func (q *Queue) failWaiting(before time.Duration, err error) {
	for _, queue := range q.admission.oldestFirst() {
		for n := queue.Len(); n > 0 && queue.Len() > 0 && queue.Front().began < before; n-- {
			queue.Pop().finish(err)
			q.g.Wake()
		}
	}
}

// Starving reports whether requests wait for buffers, and for nothing else.
func (q *Queue) Starving() bool { return q.admission.waiting() && !q.Held() }
