//go:build lab

package lab

import (
	"fmt"
	"os"
	"regexp"
	"syscall"
	"testing"
	"time"
)

// awaitChannels waits until the daemon has so many connections.
func (l *Lab) awaitChannels(n int) {
	l.Helper()
	ready := regexp.MustCompile("state RTS.*comm srpd")
	l.Await(fmt.Sprint(n, " channels"), Patience, func() bool { return len(ready.FindAllString(l.Sh("rdma resource show qp"), -1)) == n })
}

// Linux's target serves nothing else on a channel while a file LUN flushes. There are more LUNs here than channels for data.
func TestSlowFlushStallsNoOtherIO(t *testing.T) {
	l := Start(t, Local)
	const flush = 6 * time.Second
	m := l.AddMedium()
	l.Target("FILE=$1 target lun 0 16M; target luns 1 5 4M", m.Map("slow", m.SlowFlushes(int(flush.Milliseconds()))))
	devices := l.Login(Spec)
	l.awaitChannels(8)
	var loads []*Load
	for _, device := range devices[2:] {
		loads = append(loads, l.StartLoad(device))
	}
	slow := l.Open(devices[0], os.O_RDWR)
	defer slow.Close()
	began, written := time.Now(), make(chan error, 1)
	go func() { _, err := slow.WriteAt(Buffer(Block), 0); written <- err }()
	var stall time.Duration
	for ; len(written) == 0; time.Sleep(100 * time.Millisecond) {
		asked := time.Now()
		l.expect(slow, Buffer(Block), 1<<20)
		stall = max(stall, time.Since(asked))
	}
	l.Must(<-written)
	took := time.Since(began)
	for _, load := range loads {
		load.AwaitProgress()
		stall = max(stall, load.TakeStall())
		load.Finish()
	}
	if took < flush || stall > flush/2 {
		t.Errorf("a write that took %v stalled another request for %v", took, stall)
	}
}

// While a channel's worker is in a file LUN, its later commands lie unread, where no reset sees them.
func TestUnreadWriteNeverLandsOnANewerOne(t *testing.T) {
	l := Start(t, Local)
	m := l.AddMedium()
	stuck := m.Map("stuck", m.Sound(0, mediumSectors))
	l.Target("CACHE=false FILE=$1 target lun 0 16M; target lun 1 4M", stuck)
	devices := l.Login(Spec + ",ch_count=1")
	neighbour, front := l.Open(devices[0], os.O_RDWR), l.Open(devices[1], os.O_RDWR)
	defer neighbour.Close()
	defer front.Close()
	older, newer := Stamp(Buffer(Block), 0, 1), Stamp(Buffer(Block), 0, 2)
	l.Sh("dmsetup suspend --nolockfs --noudevsync $1", stuck)

	// After a pause srpd would first ask for the LUN's name, and get no answer.
	l.expect(front, Buffer(Block), 0)
	ahead, behind := make(chan error, 1), make(chan error, 1)
	go func() { _, err := neighbour.WriteAt(older, 0); ahead <- err }()
	time.Sleep(100 * time.Millisecond)
	go func() { _, err := front.WriteAt(older, 0); behind <- err }()
	time.Sleep(time.Second)
	l.Stop(syscall.SIGKILL)
	l.StartDaemon()
	l.Must(l.receive("the write", behind))
	l.write(front, newer, 0)
	l.Sh("dmsetup resume --noudevsync $1", stuck)
	l.Must(l.receive("the neighbour's write", ahead))
	time.Sleep(time.Second)
	l.expect(front, newer, 0)
}
