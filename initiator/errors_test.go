package initiator_test

import (
	"errors"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

var kinds = map[string]sim.Kind{"LIO": sim.LIO, "SCST": sim.SCST}

func TestBadBlockFailsItsRequestAtOnceAndSlowsNoOther(t *testing.T) {
	for name, kind := range kinds {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{target: sim.TargetConfig{Kind: kind, Ports: 2}})
			b.lun.Damage(mib, 512, sim.Unreadable|sim.Unwritable)
			read, write := b.read(mib, 4*kib), b.write(mib, 4*kib, 1)
			b.succeed(ms, b.read(0, 512), b.write(0, 512, 1))
			b.fail(100*ms, read, nil)
			b.fail(100*ms, write, nil)
			mentions(t, read.err.Error(), "read at block 2048")
			equal(t, "paths", [2]initiator.PathState{b.path(0).State, b.path(1).State}, [2]initiator.PathState{initiator.PathUp, initiator.PathUp})
			equal(t, "resets", b.lun.Resets, 0)
		})
	}
}

func TestErrorThatTakesLongIsNotRetriedForLong(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Kind: sim.SCST}})
	b.lun.Damage(0, 512, sim.Unwritable)
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Backend: time.Second})
	b.fail(3*time.Second, b.write(0, 512, 1), nil)
}

func TestFullPoolFailsOnlyTheWritesThatNeedSpace(t *testing.T) {
	for kind, want := range map[sim.Kind]error{sim.LIO: nil, sim.SCST: initiator.ErrNoSpace} {
		b := loggedIn(t, setup{target: sim.TargetConfig{Kind: kind}, lun: cached})
		b.ok(b.write(0, 4*kib, 1))
		b.lun.Fill()
		b.fail(100*ms, b.write(mib, 4*kib, 2), want)
		b.ok(b.write(0, 4*kib, 3))
		b.ok(b.flush())
		b.wantMedium(0, 4*kib, 3)
	}
}

func TestFailuresAreCountedAndLoggedAtABoundedRate(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Damage(mib, 512, sim.Unreadable)
	for range 200 {
		b.fail(100*ms, b.read(mib, 512), nil)
		b.Run(100 * ms)
	}
	b.Run(10 * time.Second)
	equal(t, "errors", b.disk.Status().Ops[initiator.OpRead].Errors, 200)
	equal(t, "lines in 20 s", b.logged("read at block 2048", "backend failed", "2/08/00"), 5)
}

func TestLongWaitIsCountedAndLogged(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Status: sim.StatusBusy})
	w := b.write(4*kib, 512, 1)
	b.held(10*time.Second, w)
	b.fault = nil
	b.succeed(2*time.Second, w)
	stats := b.disk.Status().Ops[initiator.OpWrite]
	equal(t, "delayed", stats.Delayed, 1)
	equal(t, "retries", stats.Retries, uint64(len(b.sent(sim.Op.IsWrite))-1))
	equal(t, "lines", b.logged("still retrying", "write at block 8", "busy"), 1)
}

func TestPathThatFailsWhatAnotherServesRestsAndReturns(t *testing.T) {
	for name, sense := range map[string]sim.Sense{
		"dead backend":    sim.SenseBackendFailed,
		"not the owner":   {Key: 5, ASC: 0x94, ASCQ: 0x01},
		"aborted command": sim.SenseAborted,
		"unknown":         {Key: 5, ASC: 0x80},
	} {
		for _, policy := range []initiator.PathPolicy{initiator.LeastBusy, initiator.Failover} {
			t.Run(name+"/"+policy.String(), func(t *testing.T) {
				b := loggedIn(t, setup{target: twoPorts, settings: initiator.Settings{PathPolicy: policy}})
				b.fault = func(c sim.Command) (f sim.Fault) {
					if f.Backend = ms; c.Op.IsMedia() && c.Port.Index() == 0 {
						f.Sense = sense
					}
					return f
				}
				var all []*io
				for i := range int64(64) {
					all = append(all, b.read(i*4*kib, 4*kib), b.write(mib+i*4*kib, 4*kib, 1))
				}
				b.ok(all...)
				b.Run(time.Minute)
				equal(t, "state", b.path(0).State, initiator.PathResting)
				mentions(t, b.path(0).Reason, sense.String())
				b.seen = nil
				b.ok(b.write(0, 512, 2))
				equal(t, "tries of the next write", len(b.sent(sim.Op.IsWrite)), 1)
				b.fault = nil
				b.awaitPath(0, initiator.PathUp, 2*time.Second)
			})
		}
	}
}

func TestRestDoublesForAPathThatKeepsFailingWrites(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, settings: failover})
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Op.IsWrite() && c.Port.Index() == 0 {
			f.Sense = sim.SenseHardwareError
		}
		return f
	}
	for _, seconds := range []float64{1, 2, 4, 8, 16, 32, 32} {
		b.ok(b.write(0, 512, 1))
		began := b.Now()
		b.awaitPath(0, initiator.PathUp, time.Minute)
		equal(t, "rest", (b.Now() - began).Round(time.Second).Seconds(), seconds)
	}
}

func TestDeadHeadIsLeftEvenBeforeTheOtherPathIsProven(t *testing.T) {
	for _, op := range []initiator.Op{initiator.OpRead, initiator.OpWrite, initiator.OpFlush} {
		b := loggedIn(t, setup{target: twoPorts, lun: cached, settings: failover})
		b.port(0).SetBackendDead(true)
		b.succeed(3*time.Second, b.do(op, 0, 512))
		b.ok(b.write(0, 512, 1))
		b.ok(b.flush())
		b.wantMedium(0, 512, 1)
	}
}

func TestRestingPathServesAsALastResort(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts, settings: failover})
	b.failNext(1, sim.Op.IsRead, sim.Fault{Sense: sim.SenseHardwareError})
	b.ok(b.read(0, 512))
	equal(t, "state", b.path(0).State, initiator.PathResting)
	b.sessions[1].SetEnabled(false)
	b.succeed(10*ms, b.read(0, 512))
}

func TestWrongControllerWaitsForTheOwnersPath(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts})
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Op.IsMedia() && c.Port.Index() == 1 {
			f.Sense = sim.Sense{Key: 5, ASC: 0x94, ASCQ: 0x01}
		}
		return f
	}
	b.port(0).SetWire(sim.Unplugged)
	b.port(0).Cut()
	r := b.read(0, 512)
	b.held(time.Minute, r)
	b.port(0).SetWire(sim.Open)
	b.succeed(3*time.Second, r)
}

func TestReservationConflictFailsAndResetsNothing(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Status: sim.StatusConflict})
	w := b.write(0, 512, 1)
	b.fail(100*ms, w, nil)
	equal(t, "a timeout", errors.Is(w.err, initiator.ErrHoldOver), false)
	equal(t, "resets", b.lun.Resets, 0)
}
