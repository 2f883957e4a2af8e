package daemon

// A seed chooses a history of logins, logouts, reloads, stops and kills among outages, for one user of one
// disk. Beside it are a second host and a twin of that disk.

import (
	"bytes"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
)

var (
	seeds     = flag.Int("seeds", 30, "how many histories to run")
	firstSeed = flag.Int("first-seed", 0, "the seed of the first")
)

const (
	historySteps = 14
	blocks       = 8
	blockBytes   = 4096
	twinByte     = 0xee
)

type history struct {
	*site
	random  *rand.Rand
	steps   []string
	sharing string // A line of the config.
	port    int

	twin     *sim.LUN
	twinSpec string
	// carried is the LUN's contents from the end of one daemon to the start of the next.
	carried []byte
	away    bool // The target is, when a daemon starts.

	id, uri string
	c       user
	trace   []string // What the targets have seen. The loop writes it.
	// newest is what each block must read as.
	newest   [blocks]byte
	lastByte byte
}

// A user has the disk open.
type user interface {
	doAt(op nbd.Op, offset int64, data []byte) nbd.Errno
	Close() error
}

// These run on a fake clock, with a device that outlives each daemon as a kernel's does. Each runs twice, and
// the target must see the same commands at the same times.
func TestSeededHistories(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			var traces [2][]string
			for i := range traces {
				synctest.Test(t, func(t *testing.T) { traces[i] = runHistory(t, newFakeKernel(uint64(seed)), seed) })
			}
			if diff := cmp.Diff(traces[0], traces[1]); diff != "" || len(traces[0]) == 0 {
				t.Errorf("the replay differs:\n%.3000s", diff)
			}
		})
	}
}

// Here the user keeps to one URI, as qemu does. With real threads, a seed replays the steps but not their timing.
func TestSeededHistoriesOnASocket(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+min(*seeds, 4); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			runHistory(t, nil, seed)
		})
	}
}

func runHistory(t *testing.T, kernel *fakeKernel, seed int) (trace []string) {
	h := &history{site: newSiteOn(t, kernel, ""), random: rand.New(rand.NewPCG(uint64(seed), 0))}
	defer func() {
		if t.Failed() {
			t.Logf("%s; steps: %s", h.sharing, strings.Join(h.steps, ", "))
		}
	}()
	h.run()
	h.stop()
	return h.trace
}

func (h *history) run() {
	h.sharing = []string{"", "", "sharing = 'exclusive'", "sharing = 'shared'"}[h.random.IntN(4)]
	for i := range h.newest {
		h.newest[i] = h.nextByte()
		h.carried = append(h.carried, block(h.newest[i])...)
	}
	h.before = h.furnish
	h.loop.Call(h.furnish)
	h.reload(h.config())
	d := h.login("b").Devices[0]
	h.id, h.uri = d.ID, d.Path
	h.connect()
	for range historySteps {
		for range h.random.IntN(3) {
			h.write()
		}
		h.oneOf(map[string]func(){
			"flush": h.flush, "stop": h.restartCleanly, "kill": h.killAndRestart, "move": h.move, "twin": h.toggleTwin,
			"logout": h.logoutAndIn, "refused login": h.refusedLogin, "outage": h.outage, "power cut": h.powerCut,
			"failover": h.failover, "failing flush": h.failingFlush,
		})
		h.check()
	}
	h.flush()
}

func (h *history) oneOf(steps map[string]func()) {
	name := slices.Sorted(maps.Keys(steps))[h.random.IntN(len(steps))]
	h.steps = append(h.steps, name)
	h.settle()
	steps[name]()
	h.settle()
}

func (h *history) config() string {
	return fmt.Sprintf("[[target]]\nname = 'b'\npaths = ['PORT%d']\n%s", h.port, h.sharing)
}

// furnish runs on the loop, for each new target.
func (h *history) furnish() {
	h.fabric.Trace = func(format string, args ...any) {
		h.trace = append(h.trace, time.Now().Format("04:05.000000 ")+fmt.Sprintf(format, args...))
	}
	h.target.Map(1, nil)
	h.luns[0].Poke(h.carried, 0)
	other := h.fabric.AddTarget(sim.TargetConfig{})
	h.twin, h.twinSpec = other.AddLUN(0, h.luns[0].Config()), config.FormatTarget(other.Spec(0))
	h.twin.Poke(bytes.Repeat([]byte{twinByte}, blocks*blockBytes), 0)
	if h.away {
		h.target.Stop()
	}
}

func (h *history) carry() { h.luns[0].Peek(h.carried, 0) }

func (h *history) nextByte() byte {
	h.lastByte = h.lastByte%200 + 1
	return h.lastByte
}

func (h *history) device() (d control.Device) {
	for _, d := range h.status().Devices {
		if d.ID == h.id {
			return d
		}
	}
	return d
}

func (h *history) awaitServing() {
	h.eventually("the device", func() bool {
		d := h.device()
		return d.Path != "" && (d.State == control.DeviceUp || d.State == control.DeviceDegraded)
	})
}

func (h *history) connect() {
	h.awaitServing()
	var err error
	if h.kernel != nil {
		h.c, err = h.kernel.open(initiator.DiskID(h.id))
	} else {
		h.c, err = h.dial(h.uri)
	}
	h.must(err)
}

func (h *history) wantFlush(want nbd.Errno, why string) {
	if got := h.c.doAt(nbd.OpFlush, 0, nil); got != want {
		h.Fatalf("%s: the flush gave errno %d, want %d", why, got, want)
	}
}

func (h *history) write() {
	i := h.random.IntN(blocks)
	h.newest[i] = h.nextByte()
	if errno := h.c.doAt(nbd.OpWrite, int64(i)*blockBytes, block(h.newest[i])); errno != nbd.OK {
		h.Fatalf("a write gave errno %d", errno)
	}
}

func (h *history) medium() (first [blocks]byte) {
	data := make([]byte, blocks*blockBytes)
	h.loop.Call(func() { h.luns[0].PeekMedium(data, 0) })
	for i := range first {
		first[i] = data[i*blockBytes]
	}
	return first
}

func (h *history) flush() {
	h.wantFlush(nbd.OK, "with no loss")
	if h.medium() != h.newest {
		h.Fatalf("after a flush the medium holds %v, want %v", h.medium(), h.newest)
	}
}

func (h *history) check() {
	data := make([]byte, blocks*blockBytes)
	errno := h.c.doAt(nbd.OpRead, 0, data)
	for i, want := range h.newest {
		if errno != nbd.OK || data[i*blockBytes] != want {
			h.Fatalf("block %d reads as %d with errno %d, want %d", i, data[i*blockBytes], errno, want)
		}
	}
	h.checkTwin()
}

func (h *history) checkTwin() {
	var writes int
	if h.loop.Call(func() { writes = h.twin.Writes }); writes > 0 {
		h.Fatal("the twin was written")
	}
}

func (h *history) stopAndCarry() {
	h.checkTwin()
	h.stop()
	h.carry()
}

func (h *history) restartCleanly() {
	h.stopAndCarry()
	if h.random.IntN(2) == 0 {
		h.port = 1 - h.port
		h.configure(h.config())
	}
	h.start()
	h.connect()
	h.awaitMove()
	if h.resets() > 0 {
		h.Fatal("a clean restart reset the LUN")
	}
}

func (h *history) killAndRestart() {
	h.checkTwin()
	h.kill(h.carry)
	h.start()
	h.connect()
}

func (h *history) move() {
	h.port = 1 - h.port
	h.reload(h.config())
	h.awaitMove()
}

func (h *history) awaitMove() {
	h.eventually("the move", func() bool {
		paths := h.device().Paths
		return len(paths) == 1 && slices.ContainsFunc(h.status().Targets, func(t control.Target) bool {
			return len(t.Paths) == 1 && t.Paths[0].Spec == h.specs[h.port]
		})
	})
}

func (h *history) toggleTwin() {
	if slices.ContainsFunc(h.status().Targets, func(t control.Target) bool { return t.Name == "twin" }) {
		h.must(h.logout("twin", true))
		return
	}
	r, err := h.Login(h.Context(), control.LoginRequest{Target: h.twinSpec, Name: "twin"})
	if h.must(err); len(r.Devices) > 0 || !mentions(r.Notes, "unconfirmed") {
		h.Fatalf("the twin's login gave %+v", r)
	}
}

func (h *history) logoutAndIn() {
	h.wantError(h.logout("b", false), control.CodeBusy, "open in")
	h.must(h.c.Close())
	h.must(h.logout("b", false))
	if h.medium() != h.newest {
		h.Fatal("logout did not flush")
	}
	h.login("b")
	h.connect()
}

func (h *history) refusedLogin() {
	targets := len(h.status().Targets)
	_, err := h.Login(h.Context(), control.LoginRequest{Target: h.specs[1-h.port], Name: "ro", ReadOnly: true})
	if h.wantError(err, control.CodeInvalid, "logged in for writing"); len(h.status().Targets) != targets {
		h.Fatalf("left %s", h.summary())
	}
}

func (h *history) outage()   { h.rideOut(h.target.Stop) }
func (h *history) powerCut() { h.rideOut(h.target.PowerOff) }

func (h *history) rideOut(begin func()) {
	h.loop.Call(begin)
	h.eventually("the outage", func() bool { return h.device().State == control.DeviceHolding })
	restarted := h.restartInOutage()
	h.loop.Call(h.target.Start)
	if h.awaitServing(); restarted {
		h.connect()
	}
}

func (h *history) restartInOutage() (restarted bool) {
	h.away = true
	for range h.random.IntN(3) {
		h.steps = append(h.steps, "stop in it")
		h.stopAndCarry()
		h.start()
		restarted = true
	}
	h.away = false
	return restarted
}

// failover has the other host take the disk while this one is cut off, and hand it back later.
func (h *history) failover() {
	if strings.Contains(h.sharing, "exclusive") {
		return
	}
	h.loop.Call(h.target.Stop)
	h.eventually("the outage", func() bool { return h.device().State == control.DeviceHolding })
	h.loop.Call(func() {
		for i := range h.newest {
			h.newest[i] = h.nextByte()
			h.luns[0].Poke(block(h.newest[i]), int64(i)*blockBytes)
		}
	})
	h.restartInOutage()
	h.loop.Call(h.target.Start)
	h.must(h.c.Close())
	h.connect()
	h.flush()
}

func (h *history) expectLoss() {
	h.wantFlush(nbd.EIO, "after a loss")
	h.awaitMarkOf(h.id, "lost")
	h.oneOf(map[string]func(){"": func() {}, "stop": h.restartCleanly, "kill": h.killAndRestart})
	h.wantFlush(nbd.EIO, "still")
	_, err := h.acknowledge(h.id)
	h.must(err)
}

func (h *history) failingFlush() {
	h.loop.Call(func() { h.intercept(sim.OpSyncCache, sim.Fault{Sense: sim.SenseHardwareError}) })
	if !strings.Contains(h.sharing, "exclusive") {
		if errno := h.c.doAt(nbd.OpWrite, 0, block(h.newest[0])); errno != nbd.EIO || h.device().Lost {
			h.Fatalf("a write that cannot be stored gave errno %d, and %+v", errno, h.device())
		}
		h.loop.Call(func() { h.target.Intercept = nil })
		return
	}
	h.write()
	h.wantFlush(nbd.EIO, "on a failing disk")
	h.loop.Call(func() { h.target.Intercept = nil })
	h.expectLoss()
	h.flush()
}
