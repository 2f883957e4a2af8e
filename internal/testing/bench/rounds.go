package main

import (
	"fmt"
	"os"
	"slices"
	"text/tabwriter"
	"time"
)

// spanBytes is how much of each LUN is used.
const spanBytes = 256 << 20

// A workload is random I/O of one size.
type workload struct {
	name         string
	write        bool
	bytes, depth int
}

var (
	smallRead  = workload{"4 KiB read, depth 32", false, 4096, 32}
	smallWrite = workload{"4 KiB write, depth 32", true, 4096, 32}
	workloads  = []workload{
		{"4 KiB read, depth 1", false, 4096, 1}, smallRead, smallWrite,
		{"1 MiB read, depth 8", false, 1 << 20, 8}, {"1 MiB write, depth 8", true, 1 << 20, 8},
	}
)

// A sample is one round of one contender. What was not measured is zero.
type sample struct {
	iops, p99Micros, cpuMicros, frontMicros float64
}

type contender struct {
	name    string
	measure func(workload, time.Duration) (sample, error)
}

// A series is the rounds of one contender at one workload.
type series []sample

// A race is one workload's series, by contender.
type race struct {
	workload
	names  []string
	series []series
}

// runRounds turns the order round each time, so that drift favours nobody. The first round warms up.
func runRounds(o options, work []workload, all []contender) (races []race, err error) {
	all = slices.DeleteFunc(slices.Clone(all), func(c contender) bool { return !o.who.MatchString(c.name) })
	for _, w := range work {
		if !o.work.MatchString(w.name) {
			continue
		}
		r := race{workload: w, series: make([]series, len(all))}
		for _, c := range all {
			r.names = append(r.names, c.name)
		}
		for round := -1; round < o.rounds; round++ {
			for i := range all {
				if round%2 != 0 {
					i = len(all) - 1 - i
				}
				s, err := all[i].measure(w, o.time)
				if err != nil {
					return nil, fmt.Errorf("%s, %s: %w", all[i].name, w.name, err)
				}
				if round >= 0 {
					r.series[i] = append(r.series[i], s)
				}
			}
		}
		races = append(races, r)
	}
	return races, nil
}

// A spread is a median with its quartiles.
type spread struct{ low, median, high float64 }

func spreadOf(n int, value func(int) float64) spread {
	values := make([]float64, n)
	for i := range values {
		values[i] = value(i)
	}
	slices.Sort(values)
	return spread{values[n/4], (values[(n-1)/2] + values[n/2]) / 2, values[n-1-n/4]}
}

func (s spread) format(digits int) string {
	if s.median == 0 {
		return "-"
	}
	return fmt.Sprintf("%.*f (%.*f-%.*f)", digits, s.median, digits, s.low, digits, s.high)
}

// ratio compares two contenders round by round.
func (r race) ratio(a, b int) spread {
	return spreadOf(len(r.series[a]), func(i int) float64 { return r.series[a][i].iops / r.series[b][i].iops })
}

// base is the contender that the others are compared with: the kernel's initiator, or else the last.
func (r race) base() int {
	if i := slices.Index(r.names, kernelName); i >= 0 {
		return i
	}
	return len(r.names) - 1
}

// report prints every contender, with its IOPS as a multiple of the base's.
func report(title string, o options, races []race) error {
	fmt.Printf("\n%s: median (quartiles) of %d rounds of %v\n", title, o.rounds, o.time)
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, r := range races {
		if len(r.names) == 0 {
			continue
		}
		_, _ = fmt.Fprintf(w, "%s\tIOPS\t÷ %s\tp99 µs\tserver CPU µs a request\n", r.name, r.names[r.base()])
		for i, s := range r.series {
			_, _ = fmt.Fprintf(w, "  %s\t%s\t%s\t%s\t%s\n", r.names[i],
				spreadOf(len(s), func(i int) float64 { return s[i].iops }).format(0), r.ratio(i, r.base()).format(2),
				spreadOf(len(s), func(i int) float64 { return s[i].p99Micros }).format(0),
				spreadOf(len(s), func(i int) float64 { return s[i].cpuMicros }).format(2))
		}
	}
	return w.Flush()
}
