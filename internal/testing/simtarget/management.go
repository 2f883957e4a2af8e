package simtarget

// ABORT TASK and LUN RESET as LIO does them: a command that has not reached the backend dies, one
// in the backend is waited for and still lands, and one that is already replying is left alone.
//
// SCST's reset also holds every new command of the LUN until it ends, drops the queued commands of
// other hosts with no answer, misses those of a LUN that has been unmapped since, and turns the
// write cache on.

import "slices"

const managementFailed = 5

func (k *task) manage(victim uint64) {
	k.intercept()
	k.stage = waiting
	switch {
	case k.lun == nil || k.fault.Status != StatusGood || k.fault.Sense != Sense{}:
		k.code = managementFailed
	case k.Op == OpAbortTask:
		k.abortTask(k.channel.find(victim))
	case k.Op == OpLUNReset:
		k.resetLUN()
	default:
		k.code = managementFailed
	}
	k.answerIfDone()
}

func (k *task) abortTask(victim *task) {
	found := victim != nil && victim.lun == k.lun && victim.stage < waiting
	switch {
	case k.Port.target.config.Kind == Illumos:
		if found {
			victim.aborted, victim.disowned = true, true
		}
	case found:
		k.abort(victim)
	default:
		k.code = managementFailed
	}
}

func (k *task) resetLUN() {
	l, scst := k.lun, k.Port.target.config.Kind == SCST
	l.Resets++
	l.eachTask(func(victim *task) {
		if victim.stage < waiting && (!scst || !victim.unmapped) {
			victim.aborted = victim.aborted || scst && victim.stage == fetching
			k.abort(victim)
		}
	})
	if scst {
		l.blockedBy = append(l.blockedBy, k.ref())
	}
}

func (l *LUN) blocked() bool {
	l.blockedBy = slices.DeleteFunc(l.blockedBy, func(r taskRef) bool { return !r.alive() || r.task.stage != waiting })
	return len(l.blockedBy) > 0
}

func (k *task) endReset() {
	if k.Port.target.config.Kind != SCST {
		k.lun.Attention(SenseReset)
		return
	}
	c := &k.lun.config
	c.WriteCache = c.WriteCache || !c.NVCache
	k.lun.Attention(SensePowerOn)
	k.lun.eachTask(func(held *task) {
		if held.blocked && held.stage == fetching {
			held.arrive()
		}
	})
}

func (k *task) abort(victim *task) {
	victim.disowned = false
	victim.aborted = victim.aborted || victim.channel == k.channel
	if victim.stage == fetching {
		victim.life++
		victim.finish(StatusTaskAborted, Sense{})
		return
	}
	victim.awaited = true
	k.victims = append(k.victims, victim.ref())
}

func (k *task) answerIfDone() {
	if slices.ContainsFunc(k.victims, func(v taskRef) bool { return v.alive() && v.task.stage != replying }) {
		return
	}
	if k.stage = replying; k.Op == OpLUNReset && k.code == 0 {
		k.endReset()
	}
	k.later(k.fault.Reply, (*task).respond)
}

func (k *task) releaseWaiters() {
	if !k.awaited {
		return
	}
	k.awaited = false
	k.lun.eachTask(func(waiter *task) {
		if waiter.stage == waiting {
			waiter.answerIfDone()
		}
	})
}
