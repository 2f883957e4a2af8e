package simtarget

// A command's life in the target: arrive, fetch its data, wait in the backend, land, reply. With no
// fault and an open wire that is one chain of calls, and data moves straight between the host's
// memory and the LUN.

import (
	"slices"
	"time"
)

type stage uint8

const (
	fetching stage = iota // An abort or a closed channel still ends it.
	inBackend
	stuck
	waiting // Task management, for its victims.
	replying
)

type task struct {
	Command
	channel *channel
	lun     *LUN // Nil if none was mapped.
	fault   Fault
	stage   stage
	life    uint64 // Changes whenever timers and references to the task become void.

	buffer   descriptor
	out      bool
	data     []byte // A write's data or a read's result. It may be the host's memory.
	own      []byte // Reused from one task to the next.
	status   Status
	sense    Sense
	residual int
	code     byte // Task management's answer.

	tookError   bool // Of a failed write-back, and its host may yet hear of it.
	flushFailed bool
	blocked     bool // It waits for a reset to end before it is looked at.
	unmapped    bool // Its LUN has been unmapped since it arrived.

	aborted  bool      // It gets no response.
	disowned bool      // The host has been told that it is dead, though it runs on.
	victims  []taskRef // What task management waits for.
	awaited  bool

	standard [36]byte // Its INQUIRY data, so that a test can count the initiator's allocations.
}

type taskRef struct {
	task *task
	life uint64
}

func (k *task) ref() taskRef  { return taskRef{k, k.life} }
func (r taskRef) alive() bool { return r.task.life == r.life }

func (ch *channel) newTask() *task {
	t := ch.port.target
	var k *task
	if spare := &t.fabric.spare; len(*spare) > 0 {
		k, *spare = (*spare)[len(*spare)-1], (*spare)[:len(*spare)-1]
		*k = task{life: k.life, own: k.own}
	} else {
		k = &task{}
	}
	k.channel, k.Port = ch, ch.port
	t.tasks = append(t.tasks, k)
	return k
}

func (k *task) end() {
	t := k.Port.target
	k.life++
	k.loseError()
	t.tasks = without(t.tasks, k)
	t.fabric.spare = append(t.fabric.spare, k)
	k.releaseWaiters()
}

// later runs step after d, unless the task has ended or been redirected.
func (k *task) later(d time.Duration, step func(*task)) {
	if d == 0 {
		step(k)
		return
	}
	r := k.ref()
	k.Port.target.fabric.after(d, func() {
		if r.alive() {
			step(k)
		}
	})
}

// keep moves data out of the host's memory.
func (k *task) keep() {
	k.own = append(k.own[:0], k.data...)
	k.data = k.own
}

func (k *task) scratch(n int) []byte {
	k.own = slices.Grow(k.own[:0], n)[:n]
	return k.own
}

func (k *task) intercept() {
	t := k.Port.target
	if t.Intercept != nil {
		k.fault = t.Intercept(k.Command)
	}
	if trace := t.fabric.Trace; trace != nil {
		f := k.fault
		trace("conn %d: tag %d: op %#02x lun %d lba %d+%d fua=%v arrives; delays %v %v %v stuck=%v drop=%v",
			k.channel.conn.id, k.Tag, uint16(k.Op), k.LUN, k.LBA, k.Blocks, k.FUA, f.Fetch, f.Backend, f.Reply, f.Stuck, f.Drop)
	}
}

func (k *task) arrive() {
	k.decode()
	if k.blocked = k.lun != nil && k.lun.blocked(); k.blocked {
		if k.Immediate {
			k.keep()
		}
		return
	}
	k.Refusal = k.check()
	k.intercept()
	switch f := &k.fault; {
	case k.Refusal != Sense{}:
		k.finish(StatusCheck, k.Refusal)
	case k.conflicts():
		k.finish(StatusConflict, Sense{})
	case f.Status != StatusGood:
		k.finish(f.Status, f.Sense)
	case f.Sense != Sense{} && f.Sense.Key != SenseRecovered.Key:
		k.finish(StatusCheck, f.Sense)
	default:
		if k.Immediate && f.Fetch > 0 {
			k.keep()
		}
		k.later(f.Fetch, (*task).fetch)
	}
}

// reach returns the host's buffer for RDMA. If it cannot, it has parked or ended the task.
func (k *task) reach() []byte {
	ch := k.channel
	if !ch.closed && ch.port.wire != Open {
		ch.parked = append(ch.parked, k.ref())
		return nil
	}
	if !ch.closed {
		if mem := ch.conn.remote(k.buffer); mem != nil {
			return mem
		}
		// Revoking the key is a fair way to be rid of a command that was given up.
		if !k.disowned && !k.awaited && !ch.lied && ch.conn.state == connected {
			ch.conn.violate("the buffer of command % x was deregistered before its response", k.CDB)
		}
		ch.conn.cut(ErrCut)
		defer ch.close(false)
	}
	k.end()
	return nil
}

func (k *task) fetch() {
	if k.out && !k.Immediate {
		if k.data = k.reach(); k.data == nil {
			return
		}
	}
	k.stage = inBackend
	if k.fault.HoldsChannel && !k.lun.dummy { // That is in memory.
		k.channel.heldBy = k
	}
	if k.Op == OpSyncCache {
		k.lun.flush() // It promises nothing for writes that land from now on.
		k.flushFailed = k.takeError()
	}
	if k.out && (k.fault.Backend > 0 || k.sticks()) {
		k.keep()
	}
	k.later(k.fault.Backend, (*task).land)
}

func (k *task) sticks() bool { return k.fault.Stuck || k.Op.IsMedia() && k.lun.stalled }

func (k *task) land() {
	if k.sticks() {
		k.stage = stuck
		return
	}
	if trace := k.Port.target.fabric.Trace; trace != nil && k.Op.Modifies() {
		trace("conn %d: tag %d: lands", k.channel.conn.id, k.Tag)
	}
	if k.Op.Modifies() && k.lun.Written != nil {
		k.lun.Written(k.Port)
	}
	if k.Op == OpReserveOut {
		k.status, k.sense = k.reserveOut()
		k.data = nil
		k.leaveBackend()
		return
	}
	if sense := k.execute(); sense != (Sense{}) {
		k.finish(StatusCheck, sense)
		return
	}
	if k.awaited && k.Port.target.config.Kind != SCST {
		k.finish(StatusTaskAborted, Sense{}) // Though it has landed.
		return
	}
	if k.out {
		k.data = nil
	}
	if k.fault.Sense != (Sense{}) {
		k.status, k.sense = StatusCheck, k.fault.Sense
	}
	k.leaveBackend()
}

// finish ends a command that has moved no data.
func (k *task) finish(status Status, sense Sense) {
	k.status, k.sense, k.data, k.residual = status, sense, nil, k.Bytes
	k.leaveBackend()
}

func (k *task) leaveBackend() {
	k.stage = replying
	if k.channel.heldBy == k {
		defer k.channel.release()
	}
	if k.aborted && !k.disowned {
		k.channel.owed++
		k.end()
		return
	}
	r := k.ref()
	k.later(k.fault.Reply, (*task).reply)
	if r.alive() {
		k.releaseWaiters()
	}
}

func (k *task) reply() {
	if len(k.data) > 0 {
		mem := k.reach()
		if mem == nil {
			return
		}
		copy(mem, k.data)
	}
	k.respond()
}

func (k *task) respond() {
	ch := k.channel
	if trace := k.Port.target.fabric.Trace; trace != nil {
		trace("conn %d: tag %d: status %#02x sense %v code %d aborted=%v closed=%v",
			ch.conn.id, k.Tag, uint8(k.status), k.sense, k.code, k.aborted, ch.closed)
	}
	if !k.fault.Drop {
		ch.owed++
	}
	if !k.fault.Drop && !k.aborted {
		m := k.response(ch.repay())
		if k.tookError && !ch.closed && !ch.loggedOut {
			m.errorOf, k.tookError = k.lun, false
		}
		ch.send(m)
		if k.fault.Repeat {
			ch.send(k.response(0))
		}
	}
	if k.Port.target.config.CreditsIn != InResponse {
		ch.offerCredits()
	}
	k.end()
}

func (k *task) response(credits int) message {
	m := message{length: 36, credits: credits}
	iu := &m.iu
	iu[0], iu[19] = 0xc1, byte(k.status)
	be.PutUint32(iu[4:], uint32(credits))
	be.PutUint64(iu[8:], k.Tag)
	switch {
	case k.Op.IsManagement():
		iu[18], iu[35], iu[39], m.length = 0x01, 4, k.code, 40
	case k.residual > 0 && k.out:
		iu[18] = 0x08
		be.PutUint32(iu[20:], uint32(k.residual))
	case k.residual > 0:
		iu[18] = 0x20
		be.PutUint32(iu[24:], uint32(k.residual))
	}
	if k.sense != (Sense{}) {
		n := k.sense.put(iu[36:], k.lun != nil && k.lun.blocks() > 1<<32)
		iu[18] |= 0x02
		iu[31], m.length = byte(n), 36+n
	}
	if k.fault.Response != nil {
		k.channel.lied = true
		m.raw = append([]byte{}, k.fault.Response(slices.Clone(iu[:m.length]))...)
	}
	return m
}
