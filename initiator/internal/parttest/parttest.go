// Package parttest gives one part of a disk a group of real paths to a simulated target, with none of
// the other parts. It is all test code.
package parttest

import (
	"math/rand/v2"
	"testing"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/queue"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
	"srpd/internal/testing/simtarget"
)

// SizeBytes is that of the LUN.
const SizeBytes = 4 << 20

// A Rig is logged in on every port, on a fake clock.
type Rig struct {
	*simtarget.Clock
	Target *simtarget.Target
	LUN    *simtarget.LUN
	Group  *path.Group
	// Step and Tick are those of the part, and OnInterrupt hears what a disk would pass on to it.
	Step        func()
	Tick        func(now time.Duration)
	OnInterrupt func(*path.Path)
	// Fault, if set, decides about each command. Seen has them all.
	Fault func(simtarget.Command) simtarget.Fault
	Seen  []simtarget.Command
}

// New returns one whose LUN has a write cache.
func New(t *testing.T, ports int, settings policy.Settings) *Rig {
	t.Helper()
	r := &Rig{Clock: simtarget.NewClock(), Step: func() {}, Tick: func(time.Duration) {}, OnInterrupt: func(*path.Path) {}}
	fabric := simtarget.NewFabric(r.Clock)
	r.Target = fabric.AddTarget(simtarget.TargetConfig{Ports: ports, ALUA: true})
	r.LUN = r.Target.AddLUN(0, simtarget.LUNConfig{SizeBytes: SizeBytes, WriteCache: true})
	r.Target.Intercept = func(c simtarget.Command) simtarget.Fault {
		r.Seen = append(r.Seen, c)
		if r.Fault == nil {
			return simtarget.Fault{}
		}
		return r.Fault(c)
	}
	e := &env.Env{Sched: r.Clock, Random: rand.New(rand.NewPCG(0, 0)), Pool: buffers.NewPool(r.Now, 64<<20, 64<<20)}
	info := path.Info{Identity: path.Identity{ID: "disk", BlockBytes: 512}, SizeBytes: SizeBytes}
	r.Group = path.NewGroup(e, info, settings.WithDefaults().Policy(), owner{r}, func() { r.Step() }, func(env.Level, string) {})
	set := &session.Set{Env: e, Dialer: fabric}
	for port := range ports {
		s := set.New(r.Target.Spec(port), settings, func(env.Level, env.DiskID, string) {})
		table := path.NewTable(e, s, owner{r})
		r.Group.Bind(table.At(0))
		s.Start(table)
	}
	r.Every(env.TickEvery, func() {
		for _, s := range set.All() {
			s.Tick()
		}
		r.Tick(r.Now())
		r.Group.Wake()
	})
	r.Run(time.Second)
	if r.Group.Any(func(p *path.Path) bool { return !p.Usable() }) {
		t.Fatal("a path is not up")
	}
	r.Seen = nil
	t.Cleanup(func() {
		if err := fabric.Err(); err != nil {
			t.Error(err)
		}
	})
	return r
}

// Count says how many such commands the target has seen.
func (r *Rig) Count(match func(simtarget.Op) bool) (n int) {
	for _, c := range r.Seen {
		if match(c.Op) {
			n++
		}
	}
	return n
}

// Is matches one operation.
func Is(op simtarget.Op) func(simtarget.Op) bool { return func(o simtarget.Op) bool { return o == op } }

// owner is a disk that objects to nothing.
type owner struct{ r *Rig }

func (owner) HasName(*path.Path) bool      { return true }
func (owner) NameChange(*path.Path) string { return "" }
func (owner) Veto(*path.Path) path.Veto    { return path.Vetted }
func (owner) Vetting(*path.Path) bool      { return false }
func (owner) Admits(*path.Path) bool       { return true }
func (owner) Holding() bool                { return false }
func (owner) ResetDue() bool               { return false }
func (owner) InDemand() bool               { return false }
func (owner) Inspected(*path.Path)         {}
func (o owner) Interrupted(p *path.Path)   { o.r.OnInterrupt(p) }
func (owner) ChannelLost(*path.Path)       {}
func (owner) Sense(*path.Path, scsi.Sense) {}
func (owner) ResponseLost(*path.Path)      {}
func (owner) CacheCameOn()                 {}
func (owner) Grew()                        {}
func (owner) Admit(*path.Path, bool) bool  { return false }
func (owner) HasNamesake(*path.Path) bool  { return false }
func (owner) Closed(*path.Table)           {}

// IO is the outcome of one request.
type IO struct {
	request *queue.Request
	Ended   bool
	Err     error
}

// Start begins a request, whose data is whatever its buffers hold.
func Start(q *queue.Queue, op env.Op, offset, length int64) *IO {
	io := &IO{}
	io.request = q.NewRequest(io)
	if ready, err := io.request.Begin(op, offset, length, false); err != nil {
		io.Ended, io.Err = true, err
	} else if ready {
		io.Ready()
	}
	return io
}

// OK reports whether it has succeeded.
func (io *IO) OK() bool { return io.Ended && io.Err == nil }

// Ready implements queue.Waiter.
func (io *IO) Ready() { io.request.Start() }

// Done implements queue.Waiter.
func (io *IO) Done(err error) {
	io.Ended, io.Err = true, err
	io.request.Release()
}

// Neighbours are a queue's disk and keys, for a LUN that nobody has reserved.
type Neighbours struct{}

// HoldReason implements queue.Disk.
func (Neighbours) HoldReason() string { return "" }

// HoldEnded implements queue.Disk.
func (Neighbours) HoldEnded() {}

// FreeQuarantine implements queue.Disk.
func (Neighbours) FreeQuarantine(*buffers.Account) {}

// Overwriting implements queue.Disk.
func (Neighbours) Overwriting(int64, int64, bool) {}

// WriteError implements queue.Keys.
func (Neighbours) WriteError() error { return nil }

// Conflict implements queue.Keys.
func (Neighbours) Conflict(*path.Path, bool, bool) bool { return false }
