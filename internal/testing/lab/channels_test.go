//go:build lab

package lab

import (
	"os"
	"testing"
	"time"
)

// Linux's target serves nothing else on a channel while a file LUN flushes.
func TestSlowFlushStallsNoOtherLUN(t *testing.T) {
	l := Start(t, Local)
	const flush = 6 * time.Second
	m := l.AddMedium()
	l.Target("target lun 0 16M; FILE=$1 target lun 1 16M", m.Map("slow", m.SlowFlushes(int(flush.Milliseconds()))))
	devices := l.Login(Spec)
	l.Await("a second channel", Patience, func() bool { return l.Status().Targets[0].Paths[0].Credits > 128 })
	load, slow := l.StartLoad(devices[0]), l.Open(devices[1], os.O_RDWR)
	defer slow.Close()
	began := time.Now()
	l.write(slow, Buffer(Block), 0)
	took := time.Since(began)
	load.AwaitProgress()
	if stall := load.TakeStall(); took < flush || stall > flush/2 {
		t.Errorf("a write that took %v stalled the other LUN for %v", took, stall)
	}
	load.Finish()
}
