package initiator_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

const (
	kib  = 1 << 10
	mib  = 1 << 20
	ms   = time.Millisecond
	tick = 50 * ms
)

// A setup is what a test changes about its bed.
type setup struct {
	target   sim.TargetConfig
	lun      sim.LUNConfig
	settings initiator.Settings
	options  initiator.Options
	spec     func(*initiator.Target)
}

var (
	cached    = sim.LUNConfig{WriteCache: true}
	exclusive = initiator.Settings{Sharing: initiator.SharingExclusive}
	// keeping answers writes early.
	keeping = setup{lun: cached, settings: exclusive}
	scst    = sim.TargetConfig{Kind: sim.SCST}
)

// A bed is an initiator and one simulated target with LUN 0, on a fake clock. When the test ends it
// checks that no rule was broken and that everything came back.
type bed struct {
	*sim.Clock
	setup
	t        testing.TB
	fabric   *sim.Fabric
	target   *sim.Target
	lun      *sim.LUN
	in       *initiator.Initiator
	sessions []*initiator.Session
	disk     *initiator.Disk

	fault func(sim.Command) sim.Fault
	seen  []sim.Command
	log   []string
	inUse bool

	records map[initiator.DiskID]*initiator.HeapRecord
}

func newBed(t testing.TB, s setup) *bed {
	b := &bed{Clock: sim.NewClock(), setup: s, t: t, inUse: true, records: map[initiator.DiskID]*initiator.HeapRecord{}}
	b.fabric = sim.NewFabric(b.Clock)
	b.target = b.fabric.AddTarget(s.target)
	if s.lun.SizeBytes == 0 {
		s.lun.SizeBytes = 4 * mib
	}
	b.lun = b.target.AddLUN(0, s.lun)
	b.target.Intercept = func(c sim.Command) sim.Fault {
		if b.seen = append(b.seen, c); b.fault == nil {
			return sim.Fault{}
		}
		return b.fault(c)
	}
	b.options.Log = func(e initiator.Event) { b.log = append(b.log, fmt.Sprint(b.Now(), " ", e.Message)) }
	b.options.InUse = func(_ *initiator.Disk, answer func(bool)) { b.After(ms, func() { answer(b.inUse) }) }
	b.options.Record = func(id initiator.DiskID) initiator.RecordFile {
		if b.records[id] == nil {
			b.records[id] = &initiator.HeapRecord{}
		}
		return b.records[id]
	}
	b.in = initiator.New(b.Clock, b.fabric, b.options)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("the initiator's log:\n" + strings.Join(b.log[max(0, len(b.log)-30):], "\n"))
			return
		}
		b.shutDown()
		if err := b.fabric.Finish(); err != nil {
			t.Error(err)
		}
	})
	return b
}

// loggedIn is a bed whose disk is up on every port.
func loggedIn(t testing.TB, s setup) *bed {
	b := newBed(t, s)
	b.login()
	return b
}

func (b *bed) shutDown() {
	closed := false
	b.in.Close(func() { closed = true })
	b.within(time.Minute, "the initiator closes", func() bool { return closed })
	b.Run(time.Second)
	if pages, pool := b.in.Outstanding(); pages != 0 || pool != 0 {
		b.t.Errorf("%d pages and %d bytes of the pool never came back", pages, pool)
	}
}

func (b *bed) connect(port int) *initiator.Session {
	spec := b.target.Spec(port)
	if b.spec != nil {
		b.spec(&spec)
	}
	s := b.in.Connect(spec, b.settings)
	b.sessions = append(b.sessions, s)
	return s
}

func (b *bed) scan(s *initiator.Session) []initiator.PathStatus {
	b.t.Helper()
	b.within(10*time.Second, "the session has scanned", func() bool { return s.Status().Scanned })
	return s.Status().Paths
}

func (b *bed) login() {
	b.t.Helper()
	for port := range max(b.setup.target.Ports, 1) {
		b.scan(b.connect(port))
	}
	if b.disk = b.path(0).Disk; b.disk == nil {
		b.t.Fatalf("no disk: %+v", b.path(0))
	}
	b.Run(2 * tick) // The disk takes its samples.
	b.seen, b.lun.Reads = nil, 0
}

// restart kills the initiator, runs between, and has a new one adopt the disk and its record.
func (b *bed) restart(between func()) { b.t.Helper(); b.adopt(initiator.Leftovers{}, between) }

// takeOver is restart where the record is gone, as after a reboot or a released daemon.
func (b *bed) takeOver(left initiator.Leftovers, between func()) {
	b.t.Helper()
	b.adopt(left, func() { clear(b.records); between() })
}

func (b *bed) adopt(left initiator.Leftovers, between func()) {
	b.t.Helper()
	status := b.disk.Status()
	b.options.Twins, b.options.Registrations = b.in.Twins(), b.in.Registrations()
	b.shutDown()
	between()
	b.in, b.sessions = initiator.New(b.Clock, b.fabric, b.options), nil
	var locations []initiator.Location
	for port := range max(b.setup.target.Ports, 1) {
		locations = append(locations, initiator.Location{Session: b.connect(port)})
	}
	var err error
	if b.disk, err = b.in.Adopt(status.Info, status.Aliases, locations, left); err != nil {
		b.t.Fatal(err)
	}
}

func nothing() {}

func (b *bed) port(i int) *sim.Port { return b.target.Port(i) }

// path is the first LUN of a session.
func (b *bed) path(session int) initiator.PathStatus {
	if paths := b.sessions[session].Status().Paths; len(paths) > 0 {
		return paths[0]
	}
	return initiator.PathStatus{}
}

// addDisk maps another LUN and waits for its disk.
func (b *bed) addDisk(number initiator.LUN, config sim.LUNConfig) (lun *sim.LUN, disk *initiator.Disk) {
	b.t.Helper()
	lun = b.target.AddLUN(number, config)
	b.within(time.Minute, "the new LUN appears", func() bool {
		for _, p := range b.sessions[0].Status().Paths {
			if p.LUN == number && p.State == initiator.PathUp {
				disk = p.Disk
			}
		}
		return disk != nil
	})
	return lun, disk
}

func (b *bed) within(limit time.Duration, what string, done func() bool) {
	b.t.Helper()
	if !b.RunUntil(limit, done) {
		b.t.Fatalf("waited %v until %s", limit, what)
	}
}

func (b *bed) awaitPath(session int, state initiator.PathState, limit time.Duration) {
	b.t.Helper()
	b.within(limit, fmt.Sprint("path ", session, " is ", state), func() bool { return b.path(session).State == state })
}

// failNext gives the next n commands that match, and that the target would have run, a fault.
func (b *bed) failNext(n int, match func(sim.Op) bool, f sim.Fault) {
	earlier := b.fault
	b.fault = func(c sim.Command) sim.Fault {
		if n > 0 && match(c.Op) && c.Refusal == (sim.Sense{}) {
			n--
			return f
		}
		if earlier != nil {
			return earlier(c)
		}
		return sim.Fault{}
	}
}

const always = 1 << 30

func is(op sim.Op) func(sim.Op) bool { return func(o sim.Op) bool { return o == op } }

func (b *bed) sent(match func(sim.Op) bool) []sim.Command {
	return slices.DeleteFunc(slices.Clone(b.seen), func(c sim.Command) bool { return !match(c.Op) })
}

func (b *bed) count(op sim.Op) int { return len(b.sent(is(op))) }

// logged counts the lines of the log that have all the words.
func (b *bed) logged(words ...string) (n int) {
	for _, line := range b.log {
		if !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) }) {
			n++
		}
	}
	return n
}

func fill(length int, with byte) []byte { return bytes.Repeat([]byte{with}, length) }

func firstByte(lun *sim.LUN, offset int64) byte {
	var p [1]byte
	lun.Peek(p[:], offset)
	return p[0]
}

// An io is one request. A write fills its range with one byte.
type io struct {
	request *initiator.Request
	op      initiator.Op
	fill    byte
	done    bool
	err     error
	data    []byte
}

func (r *io) Ready() {
	if r.op == initiator.OpWrite {
		for _, p := range r.request.Buffers() {
			copy(p, bytes.Repeat([]byte{r.fill}, len(p)))
		}
	}
	r.request.Start()
}

func (r *io) Done(err error) {
	if r.done, r.err = true, err; err == nil && r.op == initiator.OpRead {
		r.data = bytes.Join(r.request.Buffers(), nil)
	}
	r.request.Release()
}

func start(d *initiator.Disk, op initiator.Op, offset, length int64, fill byte, fua bool) *io {
	r := &io{op: op, fill: fill}
	r.request = d.NewRequest(r)
	if ready, err := r.request.Begin(op, offset, length, fua); err != nil {
		r.done, r.err = true, err
	} else if ready {
		r.Ready()
	}
	return r
}

func (b *bed) read(offset, length int64) *io { return b.do(initiator.OpRead, offset, length) }
func (b *bed) flush() *io                    { return b.do(initiator.OpFlush, 0, 0) }

func (b *bed) do(op initiator.Op, offset, length int64) *io {
	return start(b.disk, op, offset, length, 0, false)
}

func (b *bed) write(offset, length int64, fill byte) *io {
	return start(b.disk, initiator.OpWrite, offset, length, fill, false)
}

func (b *bed) writeFUA(offset, length int64, fill byte) *io {
	return start(b.disk, initiator.OpWrite, offset, length, fill, true)
}

// succeed waits for requests, which must end well within the limit.
func (b *bed) succeed(limit time.Duration, all ...*io) {
	b.t.Helper()
	b.within(limit, "the requests end", func() bool { return !slices.ContainsFunc(all, func(r *io) bool { return !r.done }) })
	for _, r := range all {
		if r.err != nil {
			b.t.Fatalf("request failed: %v", r.err)
		}
	}
}

func (b *bed) ok(all ...*io) { b.t.Helper(); b.succeed(time.Second, all...) }

// fail waits for a request to fail, with want if that is not nil.
func (b *bed) fail(limit time.Duration, r *io, want error) {
	b.t.Helper()
	b.within(limit, "the request ends", func() bool { return r.done })
	if r.err == nil || want != nil && !errors.Is(r.err, want) {
		b.t.Fatalf("got error %v, want %v", r.err, want)
	}
}

// held checks that a request neither ends nor fails for a while.
func (b *bed) held(d time.Duration, r *io) {
	b.t.Helper()
	if b.Run(d); r.done {
		b.t.Fatalf("the request was not held: it ended with %v", r.err)
	}
}

func (b *bed) wantFill(where string, p []byte, fill byte) {
	b.t.Helper()
	if i := slices.IndexFunc(p, func(c byte) bool { return c != fill }); i >= 0 || len(p) == 0 {
		b.t.Fatalf("%s: byte %d of %d is %#x, want %#x", where, i, len(p), p[i], fill)
	}
}

func (b *bed) wantRead(offset, length int64, fill byte) {
	b.t.Helper()
	r := b.read(offset, length)
	b.succeed(5*time.Second, r)
	b.wantFill("read", r.data, fill)
}

func (b *bed) wantMedium(offset, length int64, fill byte) {
	b.t.Helper()
	p := make([]byte, length)
	b.lun.PeekMedium(p, offset)
	b.wantFill("medium", p, fill)
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func mentions(t testing.TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q does not mention %q", text, word)
		}
	}
}
