// Package initiator is an SRP initiator that rides out faults.
//
// A Session logs in to one Target and keeps doing so; each login makes a channel, which is thrown
// away at the first fault. Each LUN that a session finds is a path, and the paths that have
// one name, and are vouched for, form a Disk. The disk owns the requests and their buffers, so it loses nothing
// with a channel.
//
// All of it is step functions on one reactor.Scheduler, with no goroutine, lock or clock of its
// own. Every method must be called on that loop, except Initiator.Open and a disk's ReadAt,
// WriteAt, Size and Sync, which must not be.
package initiator

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/durable"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/identity"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/session"
	"srpd/reactor"
	"srpd/transport"
)

// A Level says how much an Event matters.
type Level = env.Level

// The levels.
const LevelInfo, LevelWarn = env.Info, env.Warn

// An Event is something worth a line in a log. Session and Disk may each be nil.
type Event struct {
	Level   Level
	Session *Session
	Disk    *Disk
	Message string
}

// Options are common to all sessions. The zero value works.
type Options struct {
	PoolBytes int64  // Buffer memory that all disks share; 0 means 1 GiB.
	DiskBytes int64  // The most that one disk borrows; 0 means 96 MiB.
	Seed      uint64 // Seeds the jitter of back-offs.
	// MemoryIsShort, if set, is asked on the loop before more buffer memory is taken. While it says yes,
	// disks make do with what they have, since the host may be able to free some only by writing to them.
	MemoryIsShort func() bool

	// Log must not block.
	Log func(Event)
	// SessionChanged and DiskChanged are called, once a turn at most for each, when it or one of its
	// paths has changed state.
	SessionChanged func(*Session)
	DiskChanged    func(DiskID)
	// Shared reports whether another initiator on this host may be logged in under the same port
	// IDs. The login then leaves that one's connection alone. It is called from any goroutine.
	Shared func(Target, transport.Endpoint) bool

	// InUse finds out whether anything has a disk open, and calls answer on the loop. If that is
	// unsure, something has. Nil means that something always has.
	InUse func(d *Disk, answer func(inUse bool))
	// Record returns the memory in which a disk leaves what the next process must know, or nil if there is
	// none. No write is then answered early and kept. Without Record, all that ends with this process.
	Record func(DiskID) RecordFile
	// Uptime reads a clock that those processes share. Nil means the scheduler's.
	Uptime func() time.Duration
	// Twins is what Initiator.Twins gave in the last run.
	Twins []Twin
	// Registrations is what Initiator.Registrations gave in the last run.
	Registrations map[DiskID]Registration
}

// An Initiator holds sessions and the disks that they find.
type Initiator struct {
	env      env.Env
	opts     Options
	set      session.Set
	registry *identity.Registry
	budget   durable.Budget
	// poolWanted says that, at the last tick, some disk's requests waited because the pool was out.
	poolWanted bool

	sessions map[*session.Session]*Session
	disks    []*Disk // The slice is replaced, never edited, when one leaves.
	byID     map[DiskID]*Disk
	// Of the disks that are not open: the need for a fence, and the keys.
	unfenced      map[DiskID]*durable.Fencer
	registrations map[DiskID]Registration

	stopTick func()
}

// New returns an initiator with no sessions. It may be called from any goroutine.
func New(sched reactor.Scheduler, dialer transport.Dialer, opts Options) *Initiator {
	opts.PoolBytes = cmp.Or(opts.PoolBytes, 1<<30)
	opts.DiskBytes = min(cmp.Or(opts.DiskBytes, 96<<20), opts.PoolBytes)
	if opts.Record == nil {
		opts.Record = func(DiskID) RecordFile { return &HeapRecord{} }
	}
	if opts.InUse == nil {
		opts.InUse = func(_ *Disk, answer func(bool)) { answer(true) }
	}
	in := &Initiator{
		opts: opts, budget: durable.Budget{LimitBytes: opts.PoolBytes},
		sessions: map[*session.Session]*Session{}, byID: map[DiskID]*Disk{},
		unfenced: map[DiskID]*durable.Fencer{}, registrations: map[DiskID]Registration{},
	}
	maps.Copy(in.registrations, opts.Registrations)
	in.env = env.Env{
		Sched: sched, Random: rand.New(rand.NewPCG(opts.Seed, 0)), Pool: buffers.NewPool(sched.Now, opts.PoolBytes, opts.DiskBytes),
		DiskChanged: opts.DiskChanged,
		Unpin: func() bool {
			return slices.ContainsFunc(in.disks, func(d *Disk) bool { return d.queue.Memory().Unpin() })
		},
	}
	in.env.Pool.MemoryIsShort = opts.MemoryIsShort
	in.set = session.Set{Env: &in.env, Dialer: dialer, Shared: opts.Shared, Changed: in.sessionChanged}
	in.registry = identity.NewRegistry(&in.env, opts.Twins, in.foundDisk)
	return in
}

// Disks lists the open disks, oldest first.
func (in *Initiator) Disks() []*Disk { return slices.Clone(in.disks) }

// Twins lists what Options.Twins should be in the next run.
func (in *Initiator) Twins() []Twin { return in.registry.Twins() }

// Close ends every session and disk at once, without a flush. Requests fail with ErrClosed. The
// disks' records stay as a kill would leave them.
func (in *Initiator) Close(done func()) {
	for _, d := range in.disks {
		d.closeRecord(false)
		d.Close()
	}
	left := len(in.set.All()) + 1
	one := func() {
		left--
		if left == 0 {
			in.env.Sched.Defer(done)
		}
	}
	for _, s := range in.set.All() {
		in.sessions[s].Close(one)
		if ch := s.Channels(); ch != nil {
			ch.Fail(nil)
		}
	}
	one()
}

// Outstanding counts what has not been given back: buffer pages in use, and bytes borrowed from the pool.
func (in *Initiator) Outstanding() (pages int, poolBytes int64) { return in.env.Pool.Outstanding() }

func (in *Initiator) keepTicking() {
	if in.stopTick == nil {
		in.stopTick = in.env.Sched.Every(env.TickEvery, in.tick)
		if in.opts.Uptime != nil {
			in.env.Epoch = in.opts.Uptime() - in.env.Now()
		}
	}
}

func (in *Initiator) tick() {
	for _, s := range in.set.All() {
		s.Tick()
	}
	if in.env.Pool.RanShort() {
		for _, d := range in.disks {
			d.queue.Memory().Shrink(0)
		}
		// Whoever asks first gets what was freed, so take turns.
		for i, first := 0, in.env.Random.IntN(max(len(in.disks), 1)); i < len(in.disks); i++ {
			in.disks[(first+i)%len(in.disks)].g.Wake()
		}
	}
	in.poolWanted = slices.ContainsFunc(in.disks, func(d *Disk) bool { return d.queue.Memory().Short() && d.queue.Starving() })
	for _, d := range in.disks {
		d.tick(in.env.Now())
	}
	if len(in.sessions)+len(in.disks) == 0 {
		in.stopTick()
		in.stopTick = nil
	}
}

// diskOf returns nil for a path that has none.
func (in *Initiator) diskOf(p *path.Path) *Disk {
	if g := p.Group(); g != nil {
		return in.byID[g.Info.ID]
	}
	return nil
}

func (in *Initiator) sessionChanged(conn *session.Session) {
	if s := in.sessions[conn]; s != nil && in.opts.SessionChanged != nil {
		in.opts.SessionChanged(s)
	}
}

func (in *Initiator) log(e Event) {
	if in.opts.Log != nil {
		in.opts.Log(e)
	}
}
