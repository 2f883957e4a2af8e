package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func manyLUNs(t *testing.T, n initiator.LUN) *bed {
	b := newBed(t, setup{lun: cached})
	for number := initiator.LUN(1); number < n; number++ {
		b.target.AddLUN(number, sim.LUNConfig{SizeBytes: 4 * kib, WriteCache: true})
	}
	b.port(0).Latency = 100 * time.Microsecond
	b.login()
	return b
}

func TestMappingOneLUNBeside256IsCheapAndPausesNothing(t *testing.T) {
	b := manyLUNs(t, 256)
	disks := b.in.Disks()
	b.target.AddLUN(256, sim.LUNConfig{SizeBytes: 4 * kib})
	for _, d := range disks {
		b.succeed(20*ms, start(d, initiator.OpWrite, 0, 512, 1, false))
	}
	equal(t, "disks", len(b.in.Disks()), 257)
	// Each LUN has one attention to report, and gives its name again.
	if n := len(b.seen); n > 8*len(disks) {
		t.Errorf("%d commands for %d writes", n, len(disks))
	}
	equal(t, "reconnects", b.sessions[0].Status().Reconnects, 0)
}

func TestLUNThatReturnsIsUsedWithin2SecondsBeside256(t *testing.T) {
	for name, number := range map[string]initiator.LUN{"at its number": 0, "at another": 300} {
		t.Run(name, func(t *testing.T) {
			b := manyLUNs(t, 256)
			b.inUse = number == 0 // Only a disk that nothing has open follows its name.
			b.target.Map(0, nil)
			w := b.write(0, 512, 1)
			b.held(12*time.Second, w)
			b.target.Map(number, b.lun)
			b.succeed(2*time.Second, w)
		})
	}
}

func TestDiskIsFoundBehindTheNumberOfAnIdleOne(t *testing.T) {
	b := manyLUNs(t, 256)
	idle, _ := b.addDisk(300, sim.LUNConfig{SizeBytes: mib})
	b.inUse = false
	b.target.Map(0, idle)
	b.target.Map(300, b.lun)
	b.Run(300 * ms)
	b.succeed(2*time.Second, b.write(0, 512, 1))
	equal(t, "the other LUN's writes", idle.Writes, 0)
}

func TestIdleCostStopsGrowingWithTheLUNs(t *testing.T) {
	commands := func(n initiator.LUN) int {
		b := manyLUNs(t, n)
		b.Run(10 * time.Second) // The disks take their first samples in turn.
		b.seen = nil
		b.Run(100 * time.Second)
		return len(b.seen)
	}
	if few, many := commands(60), commands(500); many > 2*few {
		t.Errorf("%d commands for 60 LUNs, and %d for 500", few, many)
	}
}

func TestTargetInAnOutageHoldsNoBuffersThatAnotherNeeds(t *testing.T) {
	for name, loadFirst := range map[string]bool{"requests that come during it": false, "requests that it finds in flight": true} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{options: initiator.Options{PoolBytes: 16 * mib, DiskBytes: 8 * mib}})
			_, second := b.addDisk(1, sim.LUNConfig{SizeBytes: mib})
			other := b.fabric.AddTarget(sim.TargetConfig{})
			other.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib})
			healthy := b.join(other, 0).Status().Paths[0].Disk
			if b.port(0).SetWire(sim.Silent); !loadFirst {
				b.Run(5 * time.Second)
			}
			for range 32 {
				b.read(0, mib)
				start(second, initiator.OpRead, 0, mib, 0, false)
			}
			b.Run(5 * time.Second)
			b.succeed(1100*ms, start(healthy, initiator.OpRead, 0, 4*mib, 0, false))
			began := b.Now()
			for range 20 {
				b.ok(start(healthy, initiator.OpRead, 0, 4*mib, 0, false), start(healthy, initiator.OpWrite, 0, 4*kib, 1, false))
			}
			if took := b.Now() - began; took > 100*ms {
				t.Errorf("20 large reads took %v", took)
			}
		})
	}
}

func TestDiskThatHoldsThePoolIsToldThatOthersStarve(t *testing.T) {
	b := loggedIn(t, setup{options: initiator.Options{PoolBytes: 2 * mib}})
	_, other := b.addDisk(1, sim.LUNConfig{SizeBytes: 2 * mib})
	paused := b.disk.NewRequest(&io{})
	_, _ = paused.Begin(initiator.OpWrite, 0, 2*mib, false)
	equal(t, "starved", b.disk.Starved(), false)
	r := start(other, initiator.OpRead, 0, 2*mib, 0, false)
	b.Run(100 * ms)
	equal(t, "starved", b.disk.Starved(), true)
	paused.Release()
	b.ok(r)
}

func TestMemlockLimitOnlySlowsRequests(t *testing.T) {
	b := newBed(t, setup{})
	b.fabric.MemlockBytes = 8 * mib
	b.login()
	_, other := b.addDisk(1, sim.LUNConfig{SizeBytes: mib})
	b.failNext(always, sim.Op.IsMedia, sim.Fault{Backend: ms})
	var all []*io
	for i := range int64(40) {
		all = append(all, b.write(i%4*mib, mib, 1), start(other, initiator.OpRead, 0, mib, 0, false))
	}
	b.succeed(5*time.Second, all...)
	b.wantMedium(0, 4*mib, 1)
	equal(t, "logins", b.port(0).Logins, 1)
}

func TestThousandsOfDownPathsDialSeldom(t *testing.T) {
	b := newBed(t, setup{})
	b.target.Stop()
	for range 1000 {
		b.connect(0)
	}
	b.Run(time.Minute)
	before := b.fabric.Dials()
	b.Run(time.Minute)
	if dials := b.fabric.Dials() - before; dials > 4000 {
		t.Errorf("%d dials in a minute", dials)
	}
}

func TestQuietDisksPinLittleAndNotForLong(t *testing.T) {
	b := manyLUNs(t, 256)
	before := b.fabric.PinnedBytes()
	for _, d := range b.in.Disks() {
		b.ok(start(d, initiator.OpWrite, 0, 4*kib, 1, false), start(d, initiator.OpRead, 0, 4*kib, 0, false))
	}
	if pinned := b.fabric.PinnedBytes() - before; pinned > 256*32*kib {
		t.Errorf("%d bytes are pinned", pinned)
	}
	b.Run(40 * time.Second)
	equal(t, "pinned bytes", b.fabric.PinnedBytes(), before)
}

func TestBuffersStopGrowingWhileMemoryIsShort(t *testing.T) {
	short := true
	b := loggedIn(t, setup{lun: cached, options: initiator.Options{MemoryIsShort: func() bool { return short }}})
	burst := func() (all []*io) {
		for i := range int64(32) {
			all = append(all, b.write(i%4*mib, mib, byte(i)), b.read(i%4*mib, mib))
		}
		return all
	}
	b.succeed(500*ms, burst()...)
	equal(t, "borrowed bytes", b.disk.Status().BufferBytes, 0)
	short = false
	b.Run(time.Second)
	b.ok(burst()...)
	equal(t, "borrows again", b.disk.Status().BufferBytes > mib, true)
}
