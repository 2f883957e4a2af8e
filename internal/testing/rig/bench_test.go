//go:build rig

package rig_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"srpd/internal/testing/rig"
)

const replyTime = 2 * time.Millisecond

// timed runs a whole command, start-up included, and checks that it found every target.
func (s subnet) timed(targets int, name string, args ...string) time.Duration {
	began := time.Now()
	out := s.output(name, args...)
	took := time.Since(began)
	if n := strings.Count(out, "\n"); n != targets {
		s.Fatalf("%s found %d of %d targets", name, n, targets)
	}
	return took
}

// BenchmarkAgainstIbsrpdm runs the two programs in turn on one subnet.
func BenchmarkAgainstIbsrpdm(b *testing.B) {
	const targets = 500
	s := start(b, rig.Options{Targets: many(targets, rig.Target{Delay: replyTime})})
	var ours, theirs time.Duration
	for b.Loop() {
		theirs += s.timed(targets, "ibsrpdm", "-c")
		ours += s.timed(targets, srpd, "discover", "-c")
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(theirs.Seconds()/float64(b.N), "ibsrpdm-s")
	b.ReportMetric(ours.Seconds()/float64(b.N), "srpd-s")
	b.ReportMetric(float64(theirs)/float64(ours), "times-faster")
}

// BenchmarkGrowth shows how time, requests and memory follow the size of the subnet.
func BenchmarkGrowth(b *testing.B) {
	for _, targets := range []int{1, 500, 1000, 2000, 3000} {
		b.Run(fmt.Sprint(targets), func(b *testing.B) {
			s := start(b, rig.Options{Targets: many(targets, rig.Target{Delay: replyTime})})
			var took time.Duration
			for b.Loop() {
				took += s.timed(targets, srpd, "discover", "-c")
			}
			b.ReportMetric(float64(took.Microseconds())/float64(b.N*targets), "µs/target")
			b.ReportMetric(float64(s.Requests())/float64(b.N*targets), "requests/target")
			b.ReportMetric(s.peakMiB(), "peak-MiB")
		})
	}
}

// peakMiB samples /proc, because a child's rusage starts from the memory of its parent.
func (s subnet) peakMiB() float64 {
	cmd := s.command(srpd, "discover", "-c")
	s.must(cmd.Start())
	kiB := 0.0
	for ; ; time.Sleep(200 * time.Microsecond) {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
		_, peak, running := strings.Cut(string(status), "VmHWM:")
		if !running {
			break
		}
		_, err := fmt.Sscan(peak, &kiB)
		s.must(err)
	}
	s.must(cmd.Wait())
	return kiB / 1024
}
