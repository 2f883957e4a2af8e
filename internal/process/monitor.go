package process

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"
)

const (
	monitorSlack = 10 * time.Millisecond
	usualSlack   = 50 * time.Microsecond
	sweepPeriod  = 5 * time.Second
)

// CalmMonitor gives the Go runtime's monitor thread a long timer slack. While C calls keep coming,
// that thread otherwise wakes as often as every 20 µs. On two emulated processors that costs a sixth
// of the IOPS at depth 1; where system calls are fast, it costs little.
//
// No other thread may have that slack: the scheduler naps for 3 µs with work waiting, and I/O would
// wait with it. Threads that the monitor starts inherit it, so they are set right until stop is called.
func CalmMonitor() (stop func(), err error) {
	ids := threads()
	if len(ids) < 2 {
		return func() {}, errors.New("cannot list the daemon's threads: small requests will be slower")
	}
	// Threads are listed by age, and the runtime starts its monitor first.
	if err := setSlack(ids[1], monitorSlack); err != nil {
		return func() {}, fmt.Errorf("cannot set a timer slack (%w; it takes CAP_SYS_NICE): small requests will be slower", err)
	}
	done := make(chan struct{})
	go func() {
		for tick := time.Tick(sweepPeriod); ; {
			select {
			case <-done:
				return
			case <-tick:
			}
			for _, id := range threads() {
				if id != ids[1] {
					_ = setSlack(id, usualSlack) // The thread may have ended.
				}
			}
		}
	}()
	return func() { close(done) }, nil
}

func threads() []string {
	dir, err := os.Open("/proc/self/task")
	if err != nil {
		return nil
	}
	defer func() { _ = dir.Close() }()
	ids, _ := dir.Readdirnames(0) // Unlike os.ReadDir, it keeps the kernel's order.
	return ids
}

func setSlack(thread string, slack time.Duration) error {
	return os.WriteFile("/proc/"+thread+"/timerslack_ns", []byte(strconv.FormatInt(slack.Nanoseconds(), 10)), 0)
}
