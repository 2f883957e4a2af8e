package seeds

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// patience is how long anything may take once the faults have stopped.
const patience = 5 * time.Minute

// A sabotage takes away one of the initiator's defences, to show that the checks can tell.
type sabotage uint8

const (
	intact sabotage = iota
	noFence
	noReplay
	noIdentity
)

type scenario struct {
	seed      uint64
	multipath bool
	sabotage  sabotage
	trace     func(format string, args ...any)
}

// A world is one seed's history.
type world struct {
	scenario
	rand   *rand.Rand
	clock  *sim.Clock
	fabric *sim.Fabric
	target *sim.Target
	config sim.TargetConfig

	options  initiator.Options
	settings initiator.Settings
	specs    []initiator.Target
	in       *initiator.Initiator // Nil during a takeover.
	sessions []*initiator.Session // By port.
	volumes  []*volume

	mix           []initiator.Op
	pause, length time.Duration
	began         time.Duration // When the faults did.
	weather       weather
	crashes       bool // srpd may crash, so the target keeps its cache.
	unfenced      bool // Old writes may land at any time, so only foreign bytes are wrong.

	turns, busy, succeeded int
	healed, recovered      bool
}

type failure string

func (w *world) failf(format string, args ...any) {
	panic(failure(fmt.Sprintf("at %v: %s", w.clock.Now(), fmt.Sprintf(format, args...))))
}

func (w *world) oneIn(n int) bool                   { return w.rand.IntN(n) == 0 }
func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.rand.Int64N(int64(d))) }
func pick[T any](w *world, from ...T) T             { return from[w.rand.IntN(len(from))] }

func newWorld(s scenario) *world {
	w := &world{scenario: s, clock: sim.NewClock()}
	stream := uint64(1)
	if s.multipath {
		stream = 2
	}
	w.rand = rand.New(rand.NewPCG(s.seed, stream))
	w.fabric = sim.NewFabric(w.clock)
	if s.trace != nil {
		w.trace = func(format string, args ...any) { s.trace("%12v "+format, append([]any{w.clock.Now()}, args...)...) }
		w.fabric.Trace = w.trace
	}
	return w
}

// run plays a scenario, and returns the first thing that went wrong.
func (s scenario) run() error { return newWorld(s).run() }

func (w *world) run() error {
	return w.guard(func() {
		w.build()
		w.start()
		w.storm()
		w.clock.RunUntil(w.length, w.broken)
		w.heal()
		w.audit()
	})
}

func (w *world) guard(play func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true)) // RDMA into memory that was unmapped.
	defer func() {
		switch p := recover().(type) {
		case nil:
		case failure:
			err = fmt.Errorf("%s", p)
		default:
			err = fmt.Errorf("at %v: panic: %v\n%s", w.clock.Now(), p, debug.Stack())
		}
	}()
	play()
	return nil
}

func (w *world) note(format string, args ...any) {
	if w.trace != nil {
		w.trace(format, args...)
	}
}

// broken makes the checks that hold at every instant. It suits RunUntil, and never returns true.
func (w *world) broken() bool {
	if w.turns++; w.turns > 100_000+int(w.clock.Now()/time.Millisecond) {
		w.failf("spin: %d turns for %d requests%s", w.turns, w.succeeded, w.describe())
	}
	if err := w.fabric.Err(); err != nil {
		w.failf("violation: %v", err)
	}
	for _, v := range w.volumes {
		if s := v.stranger; s != nil && s.Writes+s.Resets > 0 {
			w.failf("wrong data: the stranger at lun %d had %d writes and %d resets", v.number, s.Writes, s.Resets)
		}
	}
	return false
}

func (w *world) await(what string, done func() bool) {
	if !w.clock.RunUntil(patience, func() bool { return w.broken() || done() }) {
		w.failf("hang: waited %v until %s%s", patience, what, w.describe())
	}
}

func (w *world) describe() (s string) {
	for _, v := range w.volumes {
		if v.disk != nil {
			status := v.disk.Status()
			s += fmt.Sprintf("\n\tlun %d is %s: %s", v.number, status.State, status.Reason)
		}
	}
	for i, session := range w.sessions {
		status := session.Status()
		s += fmt.Sprintf("\n\tsession %d is %s with %d credits and %d in flight: %v", i, status.State, status.Credits, status.InFlight, status.Err)
		for _, p := range status.Paths {
			s += fmt.Sprintf("\n\t\tlun %d is %s %s: %s", p.LUN, p.State, p.Access, p.Reason)
		}
	}
	return s
}

func (w *world) build() {
	w.config = sim.TargetConfig{
		Kind:        pick(w, sim.LIO, sim.LIO, sim.SCST, sim.Illumos),
		Ports:       1,
		Credits:     pick(w, 4, 8, 32, 128),
		CreditsIn:   pick(w, sim.InResponse, sim.InResponse, sim.InResponse, sim.InResponse, sim.InCredReq, sim.InAERReq),
		MaxIUBytes:  pick(w, 0, 0, 0, 996),
		NoImmediate: w.oneIn(4),
	}
	if w.multipath {
		w.config.Ports, w.config.ALUA = pick(w, 2, 2, 3), w.oneIn(2)
	}
	w.target = w.fabric.AddTarget(w.config)
	w.fabric.CloseDelay = pick(w, 0, time.Millisecond, 30*time.Millisecond, 400*time.Millisecond)
	for i := range w.config.Ports {
		port, spec := w.target.Port(i), pick(w, w.target.Spec, w.target.NativeSpec)(i)
		port.Latency, port.LateAcks = time.Microsecond+w.upTo(pick(w, 50*time.Microsecond, 3*time.Millisecond)), w.oneIn(3)
		spec.QueueSize, spec.MaxPerLUN = pick(w, 0, 2, 8, 8, 16), pick(w, 0, 0, 0, 1, 3)
		spec.MaxTransferBytes = pick(w, 0, 0, 0, 8192)
		w.specs = append(w.specs, spec)
	}

	w.settings = initiator.Settings{
		Hold:           pick(w, initiator.DefaultHold, initiator.DefaultHold, initiator.Forever, time.Second+w.upTo(time.Second)),
		CommandTimeout: pick(w, 300*time.Millisecond, time.Second, 3*time.Second),
		PathTimeout:    pick(w, 400*time.Millisecond, initiator.DefaultPathTimeout),
		Unflushed:      pick(w, initiator.UnflushedReplay, initiator.UnflushedReplay, initiator.UnflushedReplay, initiator.UnflushedFUA),
		Sharing:        pick(w, "", "", initiator.SharingExclusive),
		PathPolicy:     pick(w, initiator.LeastBusy, initiator.LeastBusy, initiator.Failover),
	}
	if w.crashes = w.oneIn(4); w.crashes && w.oneIn(2) {
		w.settings.Unflushed = initiator.UnflushedTrust // No cache is lost in such a seed.
	}
	if w.unfenced = w.oneIn(20); w.unfenced {
		w.settings.Fence = initiator.FenceNone
	}
	switch w.sabotage {
	case noFence:
		w.settings.Fence = initiator.FenceNone
	case noReplay:
		w.settings.Unflushed = initiator.UnflushedTrust
	default:
	}
	w.options = initiator.Options{
		PoolBytes: pick[int64](w, 0, 1<<20, 3<<20), DiskBytes: pick[int64](w, 0, 0, 1<<20, 2<<20),
		Seed: w.seed, Log: w.hear,
	}
	w.note("target %+v\nsettings %+v\nspecs %+v\npool %d, disk %d", w.config, w.settings, w.specs, w.options.PoolBytes, w.options.DiskBytes)

	clients := 0
	for i := range pick(w, 1, 1, 2, 3) {
		clients += len(w.addVolume(i).clients)
	}
	w.length = time.Second + w.upTo(5*time.Second)
	w.pause = w.length * time.Duration(clients) / 15
	w.mix = []initiator.Op{initiator.OpRead, initiator.OpRead, initiator.OpWrite, initiator.OpWrite, initiator.OpWrite}
	for _, op := range []initiator.Op{initiator.OpWrite, initiator.OpFlush, initiator.OpTrim, initiator.OpZero} {
		if !w.oneIn(3) {
			w.mix = append(w.mix, op)
		}
	}
}

func (w *world) addVolume(i int) *volume {
	blocks, blockBytes := 8+w.rand.IntN(56), pick(w, 512, 512, 512, 1024, 4096)
	if w.oneIn(100) {
		blocks, blockBytes = 768, 4096 // Enough to exhaust a small pool.
	}
	config := sim.LUNConfig{
		SizeBytes: int64(blocks * blockBytes), BlockBytes: blockBytes,
		Serial:     fmt.Sprint("lun-", i+1),
		WriteCache: !w.oneIn(6), NoFUA: w.oneIn(4),
		NVCache: w.oneIn(2),
		Thin:    !w.oneIn(3), NoUnmap: w.oneIn(4), IgnoreDiscards: w.oneIn(4),
		MaxTransfer: pick(w, 0, 0, blocks/8, blocks/2), MaxUnmap: pick(w, 0, blocks/4), MaxWriteSame: pick(w, 0, blocks/4),
		Unsupported: pick(w, nil, nil, nil, []sim.Op{sim.OpWriteSame16}, []sim.Op{sim.OpUnmap, sim.OpReadCapacity16}),
	}
	v := &volume{model: newModel(i, blocks, blockBytes), number: initiator.LUN(i * 3), scratch: make([]byte, blockBytes)}
	v.firstNumber, v.anyOrder = v.number, w.unfenced
	v.longest = min(blocks, int(min(cmp.Or(w.options.PoolBytes, 1<<30), cmp.Or(w.options.DiskBytes, 1<<30)))/blockBytes)
	v.lun = w.target.AddLUN(v.number, config)
	if w.oneIn(2) {
		v.lun.Survives = func(int64) bool { return w.oneIn(2) }
	}
	for range 1 + w.rand.IntN(6) {
		v.clients = append(v.clients, &client{world: w, volume: v})
	}
	w.volumes = append(w.volumes, v)
	w.note("lun %d: %+v", v.number, config)
	return v
}

func (w *world) volumeAt(number initiator.LUN) *volume {
	if i := slices.IndexFunc(w.volumes, func(v *volume) bool { return v.number == number }); i >= 0 {
		return w.volumes[i]
	}
	return nil
}

// strangerFor is a LUN that differs from the volume's only in its serial: even the NAA is the same.
func (w *world) strangerFor(v *volume) *sim.LUN {
	if v.stranger == nil {
		config := v.lun.Config()
		if w.sabotage != noIdentity {
			config.Serial += "0"
		}
		v.stranger = w.fabric.NewLUN(config)
		v.stranger.Poke(bytes.Repeat([]byte{0xee}, len(v.blocks)*v.blockBytes), 0)
	}
	return v.stranger
}

func (w *world) connect() {
	w.in, w.sessions = initiator.New(w.clock, w.fabric, w.options), nil
	for _, spec := range w.specs {
		w.sessions = append(w.sessions, w.in.Connect(spec, w.settings))
	}
}

func (w *world) start() {
	w.connect()
	w.awaitPaths()
	for i, p := range w.sessions[0].Status().Paths {
		w.volumes[i].disk = p.Disk
		for _, c := range w.volumes[i].clients {
			c.nap()
		}
	}
	if n := len(w.in.Disks()); n != len(w.volumes) {
		w.failf("%d LUNs became %d disks", len(w.volumes), n)
	}
	w.began = w.clock.Now()
}

// poll is await for conditions that are costly to ask about.
func (w *world) poll(what string, done func() bool) {
	var next time.Duration
	w.await(what, func() bool {
		if w.clock.Now() < next {
			return false
		}
		next = w.clock.Now() + 20*time.Millisecond
		return done()
	})
}

func (w *world) awaitPaths() {
	w.poll("every path is up", func() bool {
		return !slices.ContainsFunc(w.sessions, func(s *initiator.Session) bool {
			paths := s.Status().Paths
			return len(paths) != len(w.volumes) ||
				slices.ContainsFunc(paths, func(p initiator.PathStatus) bool { return p.State != initiator.PathUp })
		})
	})
}

func (w *world) hear(e initiator.Event) {
	if w.trace != nil {
		w.trace("srpd: %s", e.Message)
	}
}

// noticeLoss lets reads miss the writes that a disk says it has given up, if it has had cause to.
func (w *world) noticeLoss(v *volume) {
	if v.disk == nil {
		return
	}
	loss := v.disk.Status().Loss
	if loss.Serial == v.lossSerial {
		return
	}
	if !v.hurt && w.clock.Now()-w.began < w.settings.Hold {
		w.failf("lun %d reports a loss without cause: %s", v.number, loss.Reason)
	}
	v.lossSerial, v.lost = loss.Serial, true
	v.doubt()
}

// audit follows the faults: all I/O ends, the disks read back right, and everything comes home.
func (w *world) audit() {
	operatorLeaves := w.clock.Every(time.Second, w.vouch)
	w.await("all I/O ends", func() bool { return w.busy == 0 && w.in != nil && !slices.Contains(w.weather.churning, true) })
	w.clock.RunUntil(max(0, w.weather.lingersUntil-w.clock.Now()), w.broken)
	for _, v := range w.volumes {
		w.poll("the disk serves", func() bool { return v.disk.Status().State == initiator.DiskServing })
	}
	if w.oneIn(8) {
		w.awaitPaths()
	}
	w.recovered = w.settings.Hold >= initiator.DefaultHold // A short hold can still pass over a lost response.
	for _, v := range w.volumes {
		c := v.clients[0]
		do := func(op initiator.Op, first int) {
			for tries := 0; tries == 0 || c.err != nil; tries++ {
				if tries > 1 && w.recovered || tries > 20 {
					w.failf("a %s keeps failing: %v%s", opNames[op], c.err, w.describe())
				} else if tries > 0 {
					w.clock.RunUntil(time.Second, w.broken)
				}
				c.begin(op, first, min(v.longest, len(v.blocks)-first), false)
				w.await("the last requests end", func() bool { return w.busy == 0 })
			}
		}
		for first := 0; first < len(v.blocks); first += v.longest {
			do(initiator.OpRead, first)
		}
		do(initiator.OpFlush, 0)
		w.checkWitnesses(v)
		if kept := v.disk.Status().UnflushedBytes; kept != 0 {
			w.failf("%d bytes are still kept after a flush", kept)
		}
	}

	if n := len(w.in.Disks()); n > 2*len(w.volumes) || n > len(w.volumes) && !slices.ContainsFunc(w.volumes, func(v *volume) bool { return v.stranger != nil }) {
		w.failf("%d LUNs have become %d disks", len(w.volumes), n)
	}
	operatorLeaves()
	in, closed := w.in, false
	in.Close(func() { closed = true })
	w.await("the initiator closes", func() bool { return closed && w.target.Commands() == 0 })
	for _, in := range append(w.weather.retired, in) {
		if pages, pool := in.Outstanding(); pages != 0 || pool != 0 {
			w.failf("leak: %d pages and %d bytes of the pool never came home", pages, pool)
		}
	}
	if err := w.fabric.Finish(); err != nil {
		w.failf("violation: %v", err)
	}
	for _, v := range w.volumes {
		w.checkMedium(v, "the end", 0, len(v.blocks), v.tick(), afterLoss)
	}
	w.await("every ticker stops", func() bool { return w.clock.Timers() == 0 })
}
