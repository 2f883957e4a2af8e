package engine

import (
	"net/netip"
	"testing"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// A countingLoop runs each call at once, as a turn of its own.
type countingLoop struct {
	*sim.Clock
	turns int
}

func (l *countingLoop) Call(f func()) {
	l.turns++
	f()
	l.Run(0)
}

func (l *countingLoop) turnsOf(f func()) int {
	before := l.turns
	f()
	return l.turns - before
}

func TestAChangeNamesItsSubjectAndNothingElseIsReadAgain(t *testing.T) {
	const absent, luns = 1000, 64
	loop := &countingLoop{Clock: sim.NewClock()}
	fabric := sim.NewFabric(loop.Clock)
	target := fabric.AddTarget(sim.TargetConfig{})
	for i := range luns {
		target.AddLUN(initiator.LUN(i), sim.LUNConfig{SizeBytes: 64 << 10})
	}
	changed := map[Subject]bool{}
	e, err := Start(Options{
		Log: zap.NewNop(), Simulation: &Simulation{Loop: loop, Dialer: fabric}, Changed: func(s Subject) { changed[s] = true },
		InUse: func(initiator.DiskID) bool { return false },
	})
	if err != nil {
		t.Fatal(err)
	}
	commands := []Command{Connect(1, "there", target.Spec(0), initiator.Settings{})}
	for i := range absent {
		spec := target.Spec(0)
		spec.Address.Dest = netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), uint16(i+1))
		commands = append(commands, Connect(SessionID(i+2), "absent", spec, initiator.Settings{}))
	}
	_ = e.Do(commands...)
	e.Latest()
	loop.Run(time.Minute)
	s := e.Latest()
	if len(s.Disks) != luns || s.Session(2).Failures == 0 {
		t.Fatalf("it has %d disks, and %+v", len(s.Disks), s.Session(2))
	}

	clear(changed)
	loop.Run(time.Minute)
	id := s.Disks[7].ID
	_ = e.Do(RecordLoss(id, "a test"))
	if len(changed) != 1 || !changed[Subject{Disk: id}] {
		t.Errorf("these were reported: %v", changed)
	}
	// Two list the sessions and the disks.
	if turns := loop.turnsOf(func() { s = e.Latest() }); turns != 3 || !s.Disk(id).Lost {
		t.Errorf("it took %d turns, and gave %+v", turns, s.Disk(id))
	}
	if turns := loop.turnsOf(func() { e.Snapshot() }); turns < (absent+luns)/lunsPerTurn {
		t.Errorf("a whole snapshot let I/O have only %d turns", turns)
	}

	target.Stop()
	loop.Run(time.Second)
	if s = e.Latest(); s.Session(1).Up || s.Disks[0].State != initiator.DiskHolding {
		t.Errorf("in an outage: %+v, and a disk that is %s", s.Session(1), s.Disks[0].State)
	}
}
