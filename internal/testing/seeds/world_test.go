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

type mode uint8

const (
	singlePath mode = iota + 1
	multipath
	twoHosts
	fencing // twoHosts, with the guard byFencing.
)

func (m mode) String() string {
	return [...]string{singlePath: "single-path", multipath: "multipath", twoHosts: "two-hosts", fencing: "reservations"}[m]
}

type scenario struct {
	seed  uint64
	mode  mode
	trace func(format string, args ...any)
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
	hosts    []*host
	active   *host    // Nil during a failover.
	routes   []*route // By port.
	pair     pair
	twins    *sim.Target // Nil in most seeds.
	volumes  []*volume

	mix           []initiator.Op
	pause, length time.Duration
	began         time.Duration // When the faults did.
	weather       weather
	trusting      bool // Writes are answered on trust, so the target keeps its cache.
	impostors     bool // A stranger has the name of the LUN that it replaces.
	unfenced      bool // Old writes may land at any time, so only foreign bytes are wrong.

	turns, busy, succeeded     int
	crashed, healed, recovered bool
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
	w.rand = rand.New(rand.NewPCG(s.seed, uint64(s.mode)))
	if s.mode == fencing {
		w.mode, w.pair.guard = twoHosts, byFencing
	}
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
	if w.turns%checkReportedEvery == 0 {
		for _, h := range w.hosts {
			w.checkReported(h)
		}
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
	for _, h := range w.hosts {
		if h.in == nil {
			continue
		}
		for i, d := range h.disks {
			status := d.Status()
			s += fmt.Sprintf("\n\t%s: lun %d is %s: %s", h.name, w.volumes[i].number, status.State, status.Reason)
		}
		for i, r := range h.allRoutes() {
			status := r.session.Status()
			s += fmt.Sprintf("\n\tsession %d is %s with %d credits and %d in flight: %v", i, status.State, status.Credits, status.InFlight, status.Err)
			for _, p := range status.Paths {
				s += fmt.Sprintf("\n\t\tlun %d is %s %s: %s", p.LUN, p.State, p.Access, p.Reason)
			}
		}
	}
	return s
}

func (w *world) build() {
	w.config = sim.TargetConfig{
		Kind:       pick(w, sim.LIO, sim.LIO, sim.SCST, sim.Illumos),
		Ports:      1,
		Credits:    pick(w, 4, 8, 32, 128),
		CreditsIn:  pick(w, sim.InResponse, sim.InResponse, sim.InResponse, sim.InResponse, sim.InCredReq, sim.InAERReq),
		MaxIUBytes: pick(w, 0, 0, 0, 996),
	}
	w.hosts = []*host{{name: "srpd"}}
	switch w.mode {
	case singlePath:
	case multipath:
		w.config.Ports, w.config.ALUA = pick(w, 2, 2, 3), w.oneIn(2)
	case twoHosts:
		w.config.Ports, w.hosts = pick(w, 2, 2, 3, 4), []*host{{name: "host A"}, {name: "host B"}}
	}
	w.active = w.hosts[0]
	w.target = w.fabric.AddTarget(w.config)
	w.fabric.CloseDelay = pick(w, 0, time.Millisecond, 30*time.Millisecond, 400*time.Millisecond)
	for i := range w.config.Ports {
		port, spec := w.target.Port(i), pick(w, w.target.Spec, w.target.NativeSpec)(i)
		port.Latency, port.LateAcks = time.Microsecond+w.upTo(pick(w, 50*time.Microsecond, 3*time.Millisecond)), w.oneIn(3)
		spec.QueueSize, spec.MaxPerLUN = pick(w, 0, 2, 8, 8, 16), pick(w, 0, 0, 0, 1, 3)
		spec.MaxTransferBytes, spec.Channels = pick(w, 0, 0, 0, 8192), pick(w, 0, 2, 4, 4)
		r := &route{host: w.hosts[i%len(w.hosts)], port: port, spec: spec}
		w.routes, r.host.routes = append(w.routes, r), append(r.host.routes, r)
		w.note("port %d: %+v", i, spec)
	}
	w.chooseSettings()
	w.chooseWorkload()
	if w.mode == twoHosts && w.oneIn(3) {
		w.buildTwins()
	}
}

func (w *world) chooseSettings() {
	w.settings = initiator.Settings{
		Hold:           pick(w, initiator.DefaultHold, initiator.DefaultHold, initiator.Forever, time.Second+w.upTo(time.Second)),
		CommandTimeout: pick(w, 300*time.Millisecond, time.Second, 3*time.Second),
		PathTimeout:    pick(w, 400*time.Millisecond, initiator.DefaultPathTimeout),
		Sharing:        pick(w, "", "", initiator.SharingExclusive),
		PathPolicy:     pick(w, initiator.LeastBusy, initiator.LeastBusy, initiator.Failover),
	}
	if w.trusting = w.mode != twoHosts && w.oneIn(10); w.trusting {
		w.settings.Unflushed = initiator.UnflushedTrust
	}
	if w.unfenced = w.oneIn(20); w.unfenced {
		w.settings.Fence = initiator.FenceNone
	}
	if w.mode == twoHosts {
		w.buildPair()
	}
	w.impostors = w.pair.guard != byFencing && w.oneIn(4)
	w.options = initiator.Options{
		PoolBytes: pick[int64](w, 0, 1<<20, 3<<20), DiskBytes: pick[int64](w, 0, 0, 1<<20, 2<<20),
		Seed: w.seed,
	}
	w.note("target %+v", w.config)
	w.note("settings %+v", w.settings)
	w.note("pool %d, disk %d, guard %d", w.options.PoolBytes, w.options.DiskBytes, w.pair.guard)
}

func (w *world) chooseWorkload() {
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
	size := blocks * blockBytes
	if w.impostors {
		size *= 4
	}
	config := sim.LUNConfig{
		SizeBytes: int64(size), BlockBytes: blockBytes,
		Serial:     fmt.Sprint("lun-", i+1),
		WriteCache: !w.oneIn(6),
		NVCache:    w.oneIn(2),
		Thin:       !w.oneIn(3), NoUnmap: w.oneIn(4), IgnoreDiscards: w.oneIn(4),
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
	if rest := size - blocks*blockBytes; rest > 0 { // Data that no client changes, for the veto to go by.
		v.lun.Poke(bytes.Repeat([]byte{0x5a}, rest), int64(size-rest))
	}
	if v.cached = config.WriteCache; w.trusting {
		v.lun.ErrorLost = v.excuseAll
	}
	for range 1 + w.rand.IntN(6) {
		c := &client{world: w, volume: v}
		if w.pair.guard == bySharing {
			c.host = pick(w, w.hosts...)
		}
		v.clients = append(v.clients, c)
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

// strangerFor is a LUN that has other data, and differs otherwise only in its serial, if at all.
func (w *world) strangerFor(v *volume) *sim.LUN {
	if v.stranger == nil {
		config := v.lun.Config()
		if !w.impostors {
			config.Serial += "0"
		}
		v.stranger = w.fabric.NewLUN(config)
		v.fillStranger()
	}
	return v.stranger
}

func (v *volume) fillStranger() {
	v.stranger.Poke(bytes.Repeat([]byte{0xee}, int(v.stranger.Config().SizeBytes)), 0)
}

func (w *world) start() {
	for _, h := range w.hosts {
		w.connect(h, nil)
	}
	w.awaitPaths()
	for _, h := range w.hosts {
		for _, p := range h.routes[0].session.Status().Paths {
			h.disks, h.lossSerial = append(h.disks, p.Disk), append(h.lossSerial, 0)
			h.lossStands = append(h.lossStands, false)
		}
		if n := len(h.in.Disks()); n != len(w.volumes) {
			w.failf("%d LUNs became %d disks", len(w.volumes), n)
		}
	}
	if w.twins != nil {
		for _, h := range w.hosts {
			if w.oneIn(2) {
				w.meetTwins(h)
				w.await("the twins are scanned", func() bool { return h.twinRoute.session.Status().Scanned })
			}
		}
	}
	if w.impostors {
		w.clock.RunUntil(500*time.Millisecond, w.broken) // The disks take their samples.
	}
	if w.pair.guard == byFencing {
		w.startFencing()
	}
	for _, v := range w.volumes {
		for _, c := range v.clients {
			c.nap()
		}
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
		return !slices.ContainsFunc(w.routes, func(r *route) bool {
			paths := r.session.Status().Paths
			return len(paths) != len(w.volumes) ||
				slices.ContainsFunc(paths, func(p initiator.PathStatus) bool { return p.State != initiator.PathUp })
		})
	})
}
