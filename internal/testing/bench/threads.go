package main

// What front loops take off the engine's thread, which is the one part that cannot be spread. The
// daemon runs in this process over the simulated target, whose own time on that thread is left out.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"golang.org/x/sys/unix"

	"srpd/reactor"
	"srpd/transport"
)

const (
	threadsLUNs = 4
	// settleTime lets fio start, and the daemon notice which clients are busy.
	settleTime = 1500 * time.Millisecond
)

// A targetMeter is the simulated target's scheduler, and counts the CPU time of what that defers.
// Posting work to the target is not counted, since an adapter would charge for that too.
type targetMeter struct {
	*reactor.Loop
	dialer transport.Dialer
	steps  []func()
	runAll func()
	spent  time.Duration
}

func threadCPU() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &t)
	return time.Duration(t.Nano())
}

func (m *targetMeter) Defer(step func()) {
	if m.steps = append(m.steps, step); len(m.steps) == 1 {
		m.Loop.Defer(m.runAll)
	}
}

func (m *targetMeter) run() {
	due := len(m.steps)
	m.spent -= threadCPU()
	for i := range due {
		m.steps[i]()
	}
	m.spent += threadCPU()
	if m.steps = m.steps[:copy(m.steps, m.steps[due:])]; len(m.steps) > 0 {
		m.Loop.Defer(m.runAll)
	}
}

func (m *targetMeter) Dial(r transport.DialRequest, h transport.Handler) transport.Conn {
	return m.dialer.Dial(r, meteredHandler{h, m})
}

// A meteredHandler gives the initiator's work inside a step of the target back to the initiator.
type meteredHandler struct {
	transport.Handler
	meter *targetMeter
}

func (h meteredHandler) Completed(done []transport.Completion) {
	h.meter.spent += threadCPU()
	h.Handler.Completed(done)
	h.meter.spent -= threadCPU()
}

type loadClient struct {
	name string
	run  func(w workload, length time.Duration, uris ...string) error
}

var loadClients = []loadClient{
	{"whole queues", sendQueues},
	{"fio", func(w workload, length time.Duration, uris ...string) error {
		_, err := fio(w, length, uris...)
		return err
	}},
}

type engineReading struct {
	at           time.Time
	cpu          time.Duration
	requests     uint64
	frontSeconds float64
}

func (s *simulated) readEngine(m *targetMeter) (r engineReading, err error) {
	status, err := s.Status(context.Background())
	m.Call(func() { r.at, r.cpu = time.Now(), threadCPU()-m.spent })
	for _, d := range status.Devices {
		r.requests += d.IO["read"].Requests + d.IO["write"].Requests
	}
	for _, l := range status.Loops[min(1, len(status.Loops)):] {
		r.frontSeconds += l.BusySeconds
	}
	return r, err
}

func (s *simulated) measureEngine(m *targetMeter, c loadClient, w workload, length time.Duration) (sample, error) {
	ended := make(chan error, 1)
	go func() { ended <- c.run(w, length+settleTime, s.uris...) }()
	time.Sleep(settleTime)
	before, errBefore := s.readEngine(m)
	time.Sleep(length)
	after, errAfter := s.readEngine(m)
	requests := float64(after.requests - before.requests)
	return sample{
		iops:        requests / after.at.Sub(before.at).Seconds(),
		cpuMicros:   (after.cpu - before.cpu).Seconds() * 1e6 / requests,
		frontMicros: (after.frontSeconds - before.frontSeconds) * 1e6 / requests,
	}, errors.Join(errBefore, errAfter, <-ended)
}

func runThreads(o options) error {
	all := make([][]contender, len(loadClients))
	for _, threads := range []int{3, 1} {
		dir, err := os.MkdirTemp(o.dir, "")
		if err != nil {
			return err
		}
		m := &targetMeter{}
		m.runAll = m.run
		s, err := openSimulated(dir, threadsLUNs, threads, m)
		if err != nil {
			return err
		}
		defer s.Stop()
		// A hole is cheaper to read than data.
		if _, err := fio(workload{write: true, bytes: 1 << 20, depth: 4}, 3*time.Second, s.uris...); err != nil {
			return err
		}
		for i, c := range loadClients {
			all[i] = append(all[i], contender{fmt.Sprintf("%s, io_threads = %d", c.name, threads), func(w workload, length time.Duration) (sample, error) {
				return s.measureEngine(m, c, w, length)
			}})
		}
	}
	for _, pair := range all {
		races, err := runRounds(o, workloads[1:], pair)
		if err = errors.Join(err, reportThreads(o, races)); err != nil {
			return err
		}
	}
	return nil
}

func reportThreads(o options, races []race) error {
	if len(races) == 0 || len(races[0].names) == 0 {
		return nil
	}
	fmt.Printf("\nThe engine's thread with %d busy LUNs: median (quartiles) of %d rounds of %v\n", threadsLUNs, o.rounds, o.time)
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, r := range races {
		_, _ = fmt.Fprintf(w, "%s\tIOPS\tCPU µs a request\t÷ the last's\tfront loops' busy µs a request\n", r.name)
		for i, s := range r.series {
			last := r.series[len(r.series)-1]
			_, _ = fmt.Fprintf(w, "  %s\t%s\t%s\t%s\t%s\n", r.names[i],
				spreadOf(len(s), func(i int) float64 { return s[i].iops }).format(0),
				spreadOf(len(s), func(i int) float64 { return s[i].cpuMicros }).format(2),
				spreadOf(len(s), func(i int) float64 { return s[i].cpuMicros / last[i].cpuMicros }).format(2),
				spreadOf(len(s), func(i int) float64 { return s[i].frontMicros }).format(1))
		}
	}
	return w.Flush()
}
