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
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/step"
	"srpd/reactor"
	"srpd/transport"
)

const (
	// MaxLUNs is the most LUNs that a session uses.
	MaxLUNs = 4096

	// tickEvery is the resolution of every deadline.
	tickEvery = 50 * time.Millisecond
)

// A Level says how much an Event matters.
type Level uint8

// The levels.
const (
	LevelInfo Level = iota
	LevelWarn
)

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
	// Changed is called, once a turn at most, when a session, a path or a disk has changed state.
	Changed func()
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
	sched  reactor.Scheduler
	dialer transport.Dialer
	opts   Options
	random *rand.Rand
	pool   *buffers.Pool
	// poolWanted says that, at the last tick, some disk's requests waited because the pool was out.
	poolWanted bool
	keptBytes  int64         // The memory of all disks' logs.
	epoch      time.Duration // The uptime at which the scheduler's clock was zero.

	sessions []*Session
	disks    []*Disk
	byID     map[DiskID]*Disk
	byName   map[string][]*Disk
	twins    twinRecords
	// unfenced holds disks that were closed with a write of unknown outcome.
	unfenced map[DiskID]*Disk
	// registrations holds the keys of the disks that are not open.
	registrations map[DiskID]Registration

	lastTag  descriptors.Tag
	stopTick func()
	changed  step.Step
}

// New returns an initiator with no sessions. It may be called from any goroutine.
func New(sched reactor.Scheduler, dialer transport.Dialer, opts Options) *Initiator {
	opts.PoolBytes = cmp.Or(opts.PoolBytes, 1<<30)
	opts.DiskBytes = min(cmp.Or(opts.DiskBytes, 96<<20), opts.PoolBytes)
	in := &Initiator{
		sched: sched, dialer: dialer, opts: opts,
		random:   rand.New(rand.NewPCG(opts.Seed, 0)),
		pool:     buffers.NewPool(sched.Now, opts.PoolBytes, opts.DiskBytes),
		byID:     map[DiskID]*Disk{},
		byName:   map[string][]*Disk{},
		twins:    newTwinRecords(opts.Twins),
		unfenced: map[DiskID]*Disk{},

		registrations: map[DiskID]Registration{},
	}
	in.pool.MemoryIsShort = opts.MemoryIsShort
	maps.Copy(in.registrations, opts.Registrations)
	in.changed.Bind(sched, func() {
		if opts.Changed != nil {
			opts.Changed()
		}
	})
	return in
}

// Connect starts a session, which logs in and reconnects until it is closed. Disks appear as its
// LUNs are found.
func (in *Initiator) Connect(t Target, settings Settings) *Session {
	s := &Session{in: in, target: t, settings: settings.withDefaults()}
	s.lun0 = channel.NewUnit(0, lun0Events{s})
	in.sessions = append(in.sessions, s)
	in.keepTicking()
	// Deferred, so that the caller can first disable the session or adopt disks into it.
	in.sched.Defer(s.tick)
	return s
}

// Disks lists the open disks, oldest first.
func (in *Initiator) Disks() []*Disk { return slices.Clone(in.disks) }

// Close ends every session and disk at once, without a flush. Requests fail with ErrClosed. The
// disks' records stay as a kill would leave them.
func (in *Initiator) Close(done func()) {
	for _, d := range in.Disks() {
		d.closeRecord(false)
		d.Close()
	}
	left := len(in.sessions) + 1
	one := func() {
		if left--; left == 0 {
			in.sched.Defer(done)
		}
	}
	for _, s := range slices.Clone(in.sessions) {
		s.Close(one)
		if s.ch != nil {
			s.ch.Fail(nil)
		}
	}
	one()
}

// Outstanding counts what has not come home: buffer pages in use, and bytes borrowed from the pool.
func (in *Initiator) Outstanding() (pages int, poolBytes int64) {
	return in.pool.Outstanding()
}

func (in *Initiator) keepTicking() {
	if in.stopTick == nil {
		in.stopTick = in.sched.Every(tickEvery, in.tick)
		if in.opts.Uptime != nil {
			in.epoch = in.opts.Uptime() - in.now()
		}
	}
}

// tick ranges over slices that are replaced, never edited, when something leaves them.
func (in *Initiator) tick() {
	for _, s := range in.sessions {
		s.tick()
	}
	if in.pool.RanShort() {
		for _, d := range in.disks {
			d.memory.Shrink(0)
		}
		// Whoever asks first gets what was freed, so take turns.
		for i, first := 0, in.random.IntN(max(len(in.disks), 1)); i < len(in.disks); i++ {
			in.disks[(first+i)%len(in.disks)].work.Soon()
		}
	}
	in.poolWanted = slices.ContainsFunc(in.disks, func(d *Disk) bool { return d.memory.Short() && d.starving() })
	for _, d := range in.disks {
		d.tick()
	}
	if len(in.sessions)+len(in.disks) == 0 {
		in.stopTick()
		in.stopTick = nil
	}
}

func (in *Initiator) now() time.Duration { return in.sched.Now() }

func (in *Initiator) uptime() time.Duration { return in.epoch + in.now() }

func (in *Initiator) logf(level Level, s *Session, d *Disk, format string, args ...any) {
	if in.opts.Log != nil {
		in.opts.Log(Event{level, s, d, fmt.Sprintf(format, args...)})
	}
}

// without copies, because a caller further up may be ranging over the original.
func without[T comparable](all []T, one T) []T {
	return slices.DeleteFunc(slices.Clone(all), func(t T) bool { return t == one })
}
