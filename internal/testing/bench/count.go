package main

// The comparison by instructions. The guest has one processor, which is never idle during a round,
// and a clock that counts its instructions. So a rate gives the cost of a request, fio's and the
// target's shares included, however busy the host is. Wake-ups across processors and caches are not seen.

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"

	"srpd/config"
)

// instructionsPerSecond is what LAB_ACCEL=icount sets.
const instructionsPerSecond = 500e6

func runCount(o options) error {
	spec, err := labTarget(1)
	if err != nil {
		return err
	}
	target, _, err := config.ParseTarget(spec)
	if err != nil {
		return err
	}
	daemon, err := startSrpd(o.dir)
	if err != nil {
		return err
	}
	defer daemon.stop()
	devices, err := daemon.run("login", "-q", spec)
	if err != nil {
		return err
	}
	defer func() { _, _ = daemon.run("logout", "--force", spec) }()
	if len(devices) == 0 {
		return errors.New("the target has no LUN")
	}
	target.InitiatorExt++ // Or this login would evict srpd's.
	disk, logout, err := kernelLogin(target, "rxe0:1", 0)
	if err != nil {
		return err
	}
	defer logout()
	races, err := runRounds(o, workloads, []contender{throughFio("srpd", devices[0], nil), throughFio(kernelName, disk, nil)})
	return errors.Join(err, reportCounts(o, races))
}

func reportCounts(o options, races []race) error {
	fmt.Printf("\nGuest instructions: median of %d rounds of %v on the guest's clock\n", o.rounds, o.time)
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, r := range races {
		if len(r.names) == 0 {
			continue
		}
		_, _ = fmt.Fprintf(w, "%s\tthousands a request\trange\t%s's IOPS ÷ this\tp99 µs\n", r.name, r.names[0])
		for i, s := range r.series {
			var costs []float64
			for _, round := range s {
				costs = append(costs, instructionsPerSecond/1000/round.iops)
			}
			cost := spreadOf(len(s), func(i int) float64 { return costs[i] }).median
			_, _ = fmt.Fprintf(w, "  %s\t%.1f\t%.1f%%\t%.3f\t%.0f\n", r.names[i], cost, 100*(slices.Max(costs)-slices.Min(costs))/cost,
				r.ratio(0, i).median, spreadOf(len(s), func(i int) float64 { return s[i].p99Micros }).median)
		}
	}
	return w.Flush()
}
