package initiator_test

import (
	"fmt"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func TestIdleLUNsThatHaveStalledStopNoOther(t *testing.T) {
	for kind, stalled := range map[sim.Kind]int{sim.SCST: 33, sim.LIO: 140} {
		b := newBed(t, setup{target: sim.TargetConfig{Kind: kind}})
		var others []*sim.LUN
		for i := range stalled {
			others = append(others, b.target.AddLUN(initiator.LUN(i+1), sim.LUNConfig{SizeBytes: mib}))
		}
		b.login()
		b.Run(10 * time.Second)
		for _, lun := range others {
			lun.Stall()
		}
		for range 300 {
			b.ok(b.read(2*mib, 512))
			b.Run(time.Second)
		}
		equal(t, "reconnects", b.sessions[0].Status().Reconnects, 0)
		b.target.Unstick()
	}
}

func TestOneHangingReadDoesNotStopEveryWrite(t *testing.T) {
	const badBlock = 3*mib + 64*kib
	for name, s := range map[string]setup{"default": {lun: cached}, "exclusive": keeping} {
		for _, fault := range []sim.Fault{{Drop: true}, {Backend: 20 * time.Second}} {
			t.Run(fmt.Sprint(name, "/", fault.Backend), func(t *testing.T) {
				b := loggedIn(t, s)
				b.fault = func(c sim.Command) sim.Fault {
					if c.Op.IsRead() && c.LBA == badBlock/512 {
						return fault
					}
					return sim.Fault{}
				}
				// A write from before the read has to wait for it, unless it can be sent again.
				older := b.write(0, 512, 1)
				hanging := b.read(badBlock, 512)
				b.succeed(3*time.Second, older)
				if name == "exclusive" {
					b.succeed(time.Minute, b.flush())
				}
				for range 5 {
					b.succeed(3*time.Second, b.write(2*mib, 512, 2))
					b.succeed(3*time.Second, b.flush())
				}
				b.fault = nil
				b.succeed(time.Minute, hanging)
			})
		}
	}
}

func TestATargetThatIsSlowOverEveryCommandIsStillFenced(t *testing.T) {
	for _, slow := range []time.Duration{time.Second, 2 * time.Second, 3 * time.Second, 5 * time.Second} {
		b := loggedIn(t, setup{lun: cached})
		b.fault = func(sim.Command) sim.Fault { return sim.Fault{Reply: slow} }
		w := b.write(0, 512, 1)
		b.Run(10 * ms)
		b.port(0).Disconnect()
		b.succeed(5*time.Minute, w)
		equal(t, "resets", b.lun.Resets, 1)
	}
}

func TestAHangingReadHoldsNoFlushThatHasNothingToWriteAgain(t *testing.T) {
	hang := sim.Fault{Backend: 20 * time.Second}
	t.Run("after a fence", func(t *testing.T) {
		b := loggedIn(t, setup{lun: cached})
		w := b.strandWrite(0)
		b.Run(time.Second)
		b.failNext(1, sim.Op.IsRead, hang)
		hanging := b.read(2*mib, 512)
		b.target.Unstick()
		b.succeed(3*time.Second, w)
		b.succeed(time.Minute, hanging)
	})
	t.Run("with the cache off", func(t *testing.T) {
		b := loggedIn(t, setup{})
		b.ok(b.write(0, 512, 1))
		b.failNext(1, sim.Op.IsRead, hang)
		hanging := b.read(2*mib, 512)
		b.Run(ms)
		b.ok(b.flush())
		b.succeed(time.Minute, hanging)
	})
}

func TestAFlushLeavesAPathThatHasStalledOverASample(t *testing.T) {
	settings := initiator.Settings{Sharing: initiator.SharingExclusive, PathPolicy: initiator.Failover}
	b := withLUNs(t, 2, setup{target: twoPorts, lun: cached, settings: settings}) // The second LUN keeps the connection up.
	b.seen = nil
	b.fault = func(c sim.Command) sim.Fault { return sim.Fault{Stuck: c.LUN == 0 && c.Op.IsRead()} }
	for len(b.sent(sim.Op.IsRead)) == 0 {
		b.ok(b.write(3*mib+64*kib, 512, 1))
		b.Run(tick)
	}
	b.fault = nil
	b.succeed(time.Minute, b.flush())
	b.wantMedium(3*mib+64*kib, 512, 1)
	b.target.Unstick()
}
