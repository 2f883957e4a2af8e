package seeds

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sim "srpd/internal/testing/simtarget"
)

var (
	seeds     = flag.Uint64("seeds", 300, "how many seeds to run in each mode")
	firstSeed = flag.Uint64("from", 1, "the first of those seeds")
	onlySeed  = flag.Uint64("seed", 0, "run only this seed, and print its history")
	until     = flag.String("until", "", "stop at the first failure that has this text, and pass over others")
)

func inModes(t *testing.T, test func(*testing.T, mode), modes ...mode) {
	for _, m := range modes {
		t.Run(m.String(), func(t *testing.T) { test(t, m) })
	}
}

func inEachMode(t *testing.T, test func(*testing.T, mode)) {
	inModes(t, test, singlePath, multipath, twoHosts, fencing)
}

func TestSeeds(t *testing.T) {
	inEachMode(t, func(t *testing.T, m mode) {
		if *onlySeed != 0 {
			say := func(format string, args ...any) { fmt.Printf(format+"\n", args...) }
			if err := (scenario{seed: *onlySeed, mode: m, trace: say}).run(); err != nil {
				t.Fatal(err)
			}
			return
		}
		defer debug.SetGCPercent(debug.SetGCPercent(1000)) // The heap is tiny, and turns over with each seed.
		enoughFailures := uint64(10)
		if *until != "" {
			enoughFailures = 1
		}
		var taken, failed atomic.Uint64
		var workers sync.WaitGroup
		for range runtime.GOMAXPROCS(0) {
			workers.Go(func() {
				for n := taken.Add(1); n <= *seeds && failed.Load() < enoughFailures; n = taken.Add(1) {
					seed := *firstSeed + n - 1
					if err := (scenario{seed: seed, mode: m}).run(); err != nil && strings.Contains(err.Error(), *until) {
						failed.Add(1)
						t.Errorf("%v\nreplay: go test ./internal/testing/seeds -run %s -seed %d", err, t.Name(), seed)
					}
				}
			})
		}
		workers.Wait()
	})
}

func TestASeedReplaysExactly(t *testing.T) {
	inEachMode(t, func(t *testing.T, m mode) {
		seen := map[string]bool{}
		for seed := range uint64(20) {
			history := func() string {
				h := sha256.New()
				record := func(format string, args ...any) { fmt.Fprintf(h, format, args...) }
				record("%v", scenario{seed: seed, mode: m, trace: record}.run())
				return string(h.Sum(nil))
			}
			first := history()
			if history() != first || seen[first] {
				t.Fatalf("seed %d gave two histories, or that of another seed", seed)
			}
			seen[first] = true
		}
	})
}

func TestAThousandFlapsLeakNothing(t *testing.T) {
	w := newWorld(scenario{seed: 1, mode: multipath})
	heap := func() int64 {
		for _, v := range w.volumes {
			oldest := v.now
			for _, c := range v.clients {
				if c.busy {
					oldest = min(oldest, c.since)
				}
			}
			v.forget(oldest)
		}
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	flap := func(times int) {
		for range times {
			p := pick(w, w.routes...).port
			w.await("the path returns", func() bool { return p.Channels() > 0 })
			w.clock.RunUntil(w.upTo(300*time.Millisecond), w.broken)
			w.stir()
			w.clock.RunUntil(w.upTo(time.Millisecond), w.broken)
			p.SetWire(pick(w, sim.Silent, sim.Unplugged))
			pick(w, p.Cut, p.Disconnect)()
			w.clock.RunUntil(w.upTo(time.Second), w.broken)
			p.SetWire(sim.Open)
		}
	}
	err := w.guard(func() {
		w.build()
		w.settings.Hold = time.Hour
		w.start()
		flap(100)
		before := heap()
		flap(900)
		if grown := heap() - before; grown > 256<<10 {
			w.failf("the heap grew by %d bytes", grown)
		}
		w.heal()
		w.awaitPaths()
		const mostChannels = 8
		if w.fabric.Conns() > mostChannels*len(w.routes) || w.fabric.Dials() < 1000 || w.succeeded < 1000 {
			w.failf("%d connections are open after %d dials and %d requests", w.fabric.Conns(), w.fabric.Dials(), w.succeeded)
		}
		w.audit()
	})
	if err != nil {
		t.Fatal(err)
	}
}

func BenchmarkSeed(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(1000))
	requests := 0
	for seed := uint64(1); b.Loop(); seed++ {
		w := newWorld(scenario{seed: seed, mode: singlePath + mode(seed%3)})
		if err := w.run(); err != nil {
			b.Fatal(err)
		}
		requests += w.succeeded
	}
	b.ReportMetric(float64(requests)/float64(b.N), "requests/op")
}
