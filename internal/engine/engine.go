// Package engine runs the initiator on the I/O loop, and is the only holder of its disks and sessions.
//
// Commands come in by disk ID and session ID (command.go, and call.go for those with an answer).
// Snapshots and changes go out (snapshot.go, changes.go). An export gets a Disk, which is its way to the
// data path (disk.go).
//
// The methods of Engine wait for the loop, so they may be called from any goroutine but the loop's.
// The loop never waits for a caller, who may therefore hold locks.
package engine

import (
	"math/rand/v2"
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/process"
	"srpd/internal/text"
	"srpd/reactor"
	"srpd/transport"
)

// A SessionID names a session. The caller chooses it, and never uses it twice. Zero means none.
type SessionID uint64

// Options are those of an engine.
type Options struct {
	Log       *zap.Logger
	NewDialer func(*reactor.Loop) transport.Dialer
	// PoolBytes, Twins and Shared are as in initiator.Options.
	Twins     []initiator.Twin
	PoolBytes int64
	Shared    func(initiator.Target, transport.Endpoint) bool
	// So are Registrations, Record and Uptime.
	Record        func(initiator.DiskID) initiator.RecordFile
	Uptime        func() time.Duration
	Registrations map[initiator.DiskID]initiator.Registration
	// Alias gives a disk's, or nothing, for the log. It runs on the loop, and may be nil.
	Alias func(initiator.DiskID) string
	// Simulation is nil on a real host.
	Simulation *Simulation
	// Threads counts the engine's loop and its front loops. Zero chooses by the number of processors.
	Threads int
	// Changed runs on the loop when a session or a disk has changed state. It must not block, and may be nil.
	Changed func(Subject)
	// InUse reports whether anything has a disk open. It runs on a goroutine of its own.
	InUse func(initiator.DiskID) bool
}

// A Loop is what an engine needs of a reactor.Loop.
type Loop interface {
	reactor.Scheduler
	// Call runs f on the loop, and waits for it.
	Call(f func())
}

// A Simulation replaces the engine's threads, adapters and randomness. Its disks have no Loop, so only
// a simulated driver can export them.
type Simulation struct {
	Loop   Loop
	Dialer transport.Dialer
	Seed   uint64
	Uptime func() time.Duration
}

// An Engine is an initiator and its loop.
type Engine struct {
	opts   Options
	loop   Loop
	fronts *fronts
	asking sync.WaitGroup // Calls of InUse.
	latest latest

	// Owned by the loop.
	initiator *initiator.Initiator
	sessions  map[SessionID]*initiator.Session
	labels    map[*initiator.Session]label
	disks     map[initiator.DiskID]*Disk // Filled on demand, by disk.
}

// A label is what the engine's caller calls a session.
type label struct {
	id   SessionID
	name string
}

// Start makes an engine with no sessions.
func Start(opts Options) (*Engine, error) {
	e := &Engine{
		opts: opts, fronts: &fronts{}, sessions: map[SessionID]*initiator.Session{},
		labels: map[*initiator.Session]label{}, disks: map[initiator.DiskID]*Disk{},
	}
	own := initiator.Options{
		PoolBytes: opts.PoolBytes, Log: e.logEvent, SessionChanged: e.sessionChanged, DiskChanged: e.diskChanged, Shared: opts.Shared,
		Twins: opts.Twins, InUse: e.askInUse, Registrations: opts.Registrations, Record: opts.Record,
	}
	if sim := opts.Simulation; sim != nil {
		e.loop, own.Seed, own.Uptime = sim.Loop, sim.Seed, sim.Uptime
		e.loop.Call(func() { e.initiator = initiator.New(sim.Loop, sim.Dialer, own) })
		return e, nil
	}
	var err error
	if e.fronts, err = startLoops(min(opts.Threads, maxThreads)); err != nil {
		return nil, err
	}
	loop := e.fronts.loops[0]
	e.loop, own.Seed, own.Uptime, own.MemoryIsShort = loop, rand.Uint64(), opts.Uptime, process.MemoryIsShort
	e.initiator = initiator.New(loop, opts.NewDialer(loop), own)
	return e, nil
}

func (e *Engine) wrap(d *initiator.Disk) *Disk {
	loop, _ := e.loop.(*reactor.Loop)
	return &Disk{loop: loop, fronts: e.fronts, disk: d}
}

// Ping returns when every loop has made a turn.
func (e *Engine) Ping() {
	for _, loop := range e.fronts.loops {
		loop.Call(func() {})
	}
}

// Close aborts every frontend, and ends every disk and session without a flush. It hands what
// is left of each disk to save before it waits for the connections to end, which may be slow.
func (e *Engine) Close(save func(map[initiator.DiskID]Remains)) {
	remains := map[initiator.DiskID]Remains{}
	closed := make(chan struct{})
	// One turn, so that no write is acknowledged after its disk's leftovers were taken.
	e.loop.Call(func() {
		// Frontends go first, or the kernel would hear of the requests that are about to fail.
		for _, d := range e.disks {
			if d.frontend != nil {
				d.frontend.Abort()
			}
		}
		for _, d := range e.initiator.Disks() {
			st := d.Status()
			remains[st.ID] = Remains{d.Leftovers(), st.Lost, st.Loss.Reason}
		}
		e.initiator.Close(func() { close(closed) })
	})
	save(remains)
	<-closed
	e.asking.Wait()
	e.fronts.close()
}

// disk finds an open disk, or gives nil.
func (e *Engine) disk(id initiator.DiskID) *Disk {
	if e.disks[id] == nil {
		for _, d := range e.initiator.Disks() {
			if found := d.Info().ID; e.disks[found] == nil {
				e.disks[found] = e.wrap(d)
			}
		}
	}
	return e.disks[id]
}

func (e *Engine) logEvent(event initiator.Event) {
	level := zap.InfoLevel
	if event.Level == initiator.LevelWarn {
		level = zap.WarnLevel
	}
	subject := ""
	if l, ok := e.labels[event.Session]; ok {
		subject = l.name + ": "
	}
	if event.Disk != nil {
		id := event.Disk.Info().ID
		if d := e.disks[id]; d != nil && d.disk == event.Disk && d.frontend != nil {
			subject += d.frontend.Path() + e.aliasOf(id) + ": "
		} else if event.Session == nil {
			subject += string(id) + e.aliasOf(id) + ": "
		}
	}
	e.opts.Log.Log(level, text.Clean(subject+event.Message))
}

func (e *Engine) aliasOf(id initiator.DiskID) string {
	if e.opts.Alias == nil || e.opts.Alias(id) == "" {
		return ""
	}
	return " (" + e.opts.Alias(id) + ")"
}
