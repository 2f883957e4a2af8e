package daemon

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/config"
)

func cpuTime() time.Duration {
	var use syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &use) // It cannot fail.
	return time.Duration(use.Utime.Nano() + use.Stime.Nano())
}

func configOfAbsent(targets, paths int) string {
	var toml strings.Builder
	for t := range targets {
		fmt.Fprintf(&toml, "[[target]]\nname = 't%d'\npaths = [", t)
		for p := range paths {
			fmt.Fprintf(&toml, "'id_ext=%x,ioc_guid=1,dest=192.0.2.%d:9', ", t+1, p+100)
		}
		toml.WriteString("]\n")
	}
	return toml.String()
}

// BenchmarkDownPaths times a reload of a config whose targets are all away, and gives the idle cost.
func BenchmarkDownPaths(b *testing.B) {
	for _, targets := range []int{config.MaxTargets / 8, config.MaxTargets} {
		b.Run(fmt.Sprint(targets*config.MaxPaths), func(b *testing.B) {
			s := newSite(b, configOfAbsent(targets, config.MaxPaths))
			for b.Loop() {
				_, err := s.Reload(b.Context())
				s.must(err)
			}
			time.Sleep(20 * time.Second) // For the retries to slow down.
			const idle = 10 * time.Second
			cpu, dials := cpuTime(), s.dials()
			time.Sleep(idle)
			b.ReportMetric(100*(cpuTime()-cpu).Seconds()/idle.Seconds(), "idle-CPU-%")
			b.ReportMetric(float64(s.dials()-dials)/idle.Seconds(), "dials/s")
		})
	}
}
