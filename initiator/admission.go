package initiator

// A request gets all its buffers at once. Reads and writes each wait in order of arrival, but not
// for each other: writes may be waiting for a slow flush with their buffers.

import (
	"slices"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/deque"
)

const (
	// starvedAfter is how long a request waits for memory that is not about to come back.
	starvedAfter = time.Second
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
	if r.op == OpRead {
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
func (d *Disk) admit(r *Request) (ready bool) {
	if !d.admission.waiting() && d.borrow(r) {
		return true
	}
	d.admission.queueOf(r).PushBack(r)
	d.work.Soon()
	return false
}

func (d *Disk) buffersLent()     { d.admission.lent++ }
func (d *Disk) buffersReturned() { d.admission.lent-- }

// withdraw is for a request that is released while it waits.
func (d *Disk) withdraw(r *Request) {
	d.admission.queueOf(r).Remove(r)
	d.work.Soon()
}

// lend serves the requests that wait. The younger queue gets only the reserve while the older one
// waits, or a large request would never find all its buffers free.
func (d *Disk) lend() {
	for !d.closed && d.admission.waiting() {
		order := d.admission.oldestFirst()
		switch older, younger := order[0], order[1]; {
		case d.borrow(older.Front()):
			older.Pop().ready()
		case younger.Len() > 0 && (d.borrowReserve(younger.Front()) || d.awaitsFlush(older.Front()) && d.borrow(younger.Front())):
			younger.Pop().ready()
		default:
			return
		}
	}
}

func (d *Disk) awaitsFlush(r *Request) bool { return r.op != OpRead && len(d.commits.waiting) > 0 }

func (d *Disk) borrow(r *Request) bool {
	// A disk in an outage would sit on its share for as long as that lasts.
	spare := d.in.pool.HalfLent() && d.hold.since != 0 && d.held()
	return !spare && r.split(d.memory.Take) || d.borrowReserve(r)
}

// borrowReserve leaves the reserve to reads while writes are waiting for a flush, which may be slow.
func (d *Disk) borrowReserve(r *Request) bool {
	return (r.op > OpWrite || r.length <= buffers.ChunkBytes) && !d.awaitsFlush(r) && r.split(d.memory.TakeReserve)
}

func (d *Disk) tickAdmission(now time.Duration) {
	if !d.admission.waiting() && d.memory.Quarantined() <= maxQuarantinedBytes || d.held() {
		return
	}
	queue := d.admission.oldestFirst()[0]
	starved := queue.Len() > 0 && now-queue.Front().began >= min(starvedAfter, d.policy.Hold/2)
	switch {
	case starved && d.admission.lent == 0 && d.memory.Quarantined() == 0 && queue.Front().split(d.memory.Overdraw):
		// Other disks hold the pool. One request at a time goes on all the same.
		queue.Pop().ready()
	case starved || d.memory.Quarantined() > maxQuarantinedBytes:
		for _, s := range d.in.sessions {
			if s.Up() && s.ch.Quarantines(d.memory) {
				s.renew()
			}
		}
	}
	d.work.Soon()
}

func (d *Disk) failWaiting(before time.Duration, err error) {
	for _, queue := range d.admission.oldestFirst() {
		for n := queue.Len(); n > 0 && queue.Len() > 0 && queue.Front().began < before; n-- {
			queue.Pop().finish(err)
			d.work.Soon()
		}
	}
}

// Starved reports whether requests are waiting for buffers that this disk's requests may hold: its
// own, or those of another disk that finds the pool empty.
func (d *Disk) Starved() bool { return d.starving() || d.in.poolWanted && d.memory.Bytes() > 0 }

func (d *Disk) starving() bool { return d.admission.waiting() && !d.held() }

// unpin makes room under a memlock limit, and reports whether it could.
func (in *Initiator) unpin() bool {
	return slices.ContainsFunc(in.disks, func(d *Disk) bool { return d.memory.Unpin() })
}
