package main

// The comparison by instructions. The guest has one processor, which is never idle during a round,
// and a clock that counts its instructions. So a rate gives the cost of a request, fio's and the
// target's shares included, however busy the host is. Wake-ups across processors and caches are not seen.

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"text/tabwriter"
	"time"

	"srpd/config"
)

// instructionsPerSecond is what LAB_ACCEL=icount sets.
const instructionsPerSecond = 500e6

func runCount(o options) error {
	o, err := inTheLab(o)
	if err != nil {
		return err
	}
	target, _, err := config.ParseTarget(o.spec)
	if err != nil {
		return err
	}
	daemon, ours, err := logIn(o)
	if err != nil {
		return err
	}
	defer daemon.logOutAndStop(o.spec)
	target.InitiatorExt++ // Or this login would evict srpd's.
	disk, logout, err := kernelLogin(target, o.fabric.port, 0)
	if err != nil {
		return err
	}
	logout = sync.OnceFunc(logout)
	defer logout()
	races, err := runRounds(o, workloads, append(ours, throughFio(kernelName, disk, nil)))
	if err = errors.Join(err, reportCounts(o, races)); err != nil || !o.work.MatchString("idle") {
		return err
	}
	logout() // Or it would scan the new LUNs.
	return countIdle(*daemon)
}

// countIdle is the only measure of the real daemon at rest, which outside emulation would have no LUNs.
func countIdle(d srpd) error {
	const length = 10 * time.Second
	if _, err := shell(fmt.Sprintf("for ((n = 2; n < %d; n++)); do target lun $n 16777216; done", idleLUNs)); err != nil {
		return err
	}
	if _, err := d.run("rescan"); err != nil {
		return err
	}
	if err := await(func() bool { served, _ := filepath.Glob("/sys/block/nbd*/pid"); return len(served) == idleLUNs-1 }); err != nil {
		return fmt.Errorf("%d devices: %w", idleLUNs, err)
	}
	time.Sleep(length / 2) // New devices are still being set up.
	before := d.runTime()
	time.Sleep(length)
	share := (d.runTime() - before).Seconds() / length.Seconds()
	fmt.Printf("Idle with %d LUNs: %.1f million instructions a second over %v\n", idleLUNs, share*instructionsPerSecond/1e6, length)
	return nil
}

func reportCounts(o options, races []race) error {
	fmt.Printf("\nGuest instructions: median of %d rounds of %v on the guest's clock\n", o.rounds, o.time)
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, r := range races {
		if len(r.names) == 0 {
			continue
		}
		_, _ = fmt.Fprintf(w, "%s\tthousands a request\trange\tIOPS ÷ %s's\tp99 µs\n", r.name, r.names[r.base()])
		for i, s := range r.series {
			var costs []float64
			for _, round := range s {
				costs = append(costs, instructionsPerSecond/1000/round.iops)
			}
			cost := spreadOf(len(s), func(i int) float64 { return costs[i] }).median
			_, _ = fmt.Fprintf(w, "  %s\t%.1f\t%.1f%%\t%.3f\t%.0f\n", r.names[i], cost, 100*(slices.Max(costs)-slices.Min(costs))/cost,
				r.ratio(i, r.base()).median, spreadOf(len(s), func(i int) float64 { return s[i].p99Micros }).median)
		}
	}
	return w.Flush()
}
