//go:build lab

package lab

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"srpd/internal/control"
)

// startStream keeps 16 writes of 1 MiB in flight. The function that it returns waits for each writer to
// end another, and gives the longest time in which none ended since its last call.
func (l *Lab) startStream(device string) (takeStall func() time.Duration, stop func()) {
	const depth, size = 16, 1 << 20
	var (
		file     = l.Open(device, os.O_WRONLY)
		writers  sync.WaitGroup
		stopping atomic.Bool
		rounds   [depth]atomic.Int64

		mu      sync.Mutex
		last    = time.Now()
		longest time.Duration
	)
	for i := range depth {
		writers.Go(func() {
			for buf := Buffer(size); !stopping.Load(); rounds[i].Add(1) {
				if _, err := file.WriteAt(buf, int64(i)*size); err != nil {
					l.Error(err)
					return
				}
				mu.Lock()
				longest, last = max(longest, time.Since(last)), time.Now()
				mu.Unlock()
			}
		})
	}
	l.Cleanup(func() { stopping.Store(true) })
	takeStall = func() (stall time.Duration) {
		var before [depth]int64
		for i := range rounds {
			before[i] = rounds[i].Load()
		}
		for i := range rounds {
			l.Await("a write to end", Patience, func() bool { return rounds[i].Load() > before[i] })
		}
		mu.Lock()
		defer mu.Unlock()
		stall, longest = longest, 0
		return stall
	}
	return takeStall, func() {
		stopping.Store(true)
		writers.Wait()
		l.Must(file.Close())
	}
}

// A LUN RESET by the healthy path waits until the target stops fetching data over the silent one.
func (l *Lab) silenceUnderAStream(device string, silence func(wire int) (restore func())) {
	takeStall, stop := l.startStream(device)
	for cut := range Pick(1, 6) {
		takeStall()
		restore := silence(cut % 2)
		l.AwaitState(device, control.DeviceDegraded)
		stall := takeStall()
		l.Within(fmt.Sprintf("stall with wire %d silent", cut%2), stall, 5*time.Second)
		if stall > 15*time.Second { // With opensm's own timeout the target gives up after 17 s.
			l.Error("the target was slow to give up")
		}
		restore()
		l.AwaitState(device, control.DeviceUp)
	}
	stop()
}

func TestSilentWireUnderLargeWrites(t *testing.T) {
	l := Start(t, Remote)
	l.Target("target lun 0 16M")
	l.silenceUnderAStream(l.twoPaths(), l.Silence)
}

func TestSubnetSilentCableUnderLargeWrites(t *testing.T) {
	l, _ := startOnSubnet(t, "")
	l.Login(nativeSpec + "1,port=softib0:1")
	l.silenceUnderAStream(l.Login(nativeSpec + "2,port=softib0:2")[0], func(wire int) func() {
		l.Sh("fabric cable 1 $1 mute-at-read", wire+1)
		return func() { l.Sh("fabric cable 1 $1 up", wire+1) }
	})
}

// Both ends send again, so a wire that loses all for a moment costs no path.
func TestSubnetLostPacketsCostNoPath(t *testing.T) {
	l, _ := startOnSubnet(t, "")
	takeStall, stop := l.startStream(l.Login(nativeSpec + "1")[0])
	for _, loss := range []string{"mute", "mute-at-read", "mute", "mute-at-read"} {
		for _, state := range []string{loss, "up"} {
			l.Must(os.WriteFile("/sys/module/softib/parameters/cable", []byte("1 1 "+state), 0))
			time.Sleep(150 * time.Millisecond)
		}
		takeStall()
	}
	stop()
	if path := l.paths()[0]; path.Reconnects != 0 {
		l.Errorf("the path was lost: %s", path.LastError)
	}
}
