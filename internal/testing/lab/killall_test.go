//go:build lab

package lab

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
	"srpd/internal/export/ublkdev/ublk"
)

// killAll is "systemctl kill -s KILL", or the end of a container.
func (l *Lab) killAll() {
	l.Helper()
	kill := func(pids []int) {
		for _, pid := range pids {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
	kill(append(helpers("srpd-agent"), l.PID()))
	select {
	case <-l.daemon.exited:
	case <-time.After(Patience):
		l.Fatal("the daemon outlived SIGKILL")
	}
	l.daemon = nil
	kill(helpers("srpd-agent")) // One may have been starting.
}

// resizeWaits reports whether an agent is in the call that resizes an NBD device.
func resizeWaits() bool { return slices.ContainsFunc(helpers("srpd-agent"), waitsInResize) }

func waitsInResize(pid int) bool {
	stack, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stack", pid))
	return strings.Contains(string(stack), "nbd_genl_reconfigure")
}

// One LUN is always under load, and grows. The others come and go through a second port.
func TestEveryProcessIsKilledAmongLoginsResizesAndLogouts(t *testing.T) {
	l := Start(t, LocalPair)
	const visitors = 2
	l.Target(`target lun 0 8M; target luns 1 $(($1 + 1)) 4M; target hide 1 0
		for n in $(seq $1); do echo , | sfdisk -q /dev/shm/lun$n; target hide 0 $n; done`, visitors)
	resident := l.Login(Spec)[0]
	load := l.StartLoad(resident)
	random := rand.New(rand.NewPCG(5, 6))
	canGrow := !overUblk() || !strings.HasPrefix(l.Sh("uname -r"), "6.12.")
	sizeMiB, caughtResizing := int64(8), 0

	// killDuring starts a command, and kills everything soon after the moment has come.
	killDuring := func(moment func() bool, spread time.Duration, args ...string) {
		t.Helper()
		cmd := exec.Command("srpd", args...)
		l.Must(cmd.Start())
		for end := time.Now().Add(Patience); !moment(); time.Sleep(time.Millisecond) {
			if time.Now().After(end) {
				t.Fatalf("%s had no effect", cmd)
			}
		}
		time.Sleep(time.Duration(random.Float64() * random.Float64() * float64(spread)))
		l.killAll()
		if resizeWaits() {
			caughtResizing++
		}
		_ = cmd.Wait() // It may have finished first.
		l.StartDaemon()
		load.AwaitProgress()
	}
	// inKernel includes a ublk device that has not been started.
	inKernel := func() int {
		if !overUblk() {
			return len(kernelDevices())
		}
		all, err := ublk.Indexes("/sys")
		l.Must(err)
		return len(all)
	}
	checkVisitors := func() {
		t.Helper()
		devices := l.Login(Spec1)
		for i, device := range devices {
			front, back := l.Open(device, os.O_RDWR), l.Open(backingFile(i+1), os.O_RDONLY)
			data := Stamp(Buffer(Block), 2<<20, random.Uint64()>>48+1)
			l.write(front, data, 2<<20)
			l.Must(front.Sync())
			l.expect(back, data, 2<<20)
			l.Must(front.Close())
			l.Must(back.Close())
			l.Await(device+"'s partition", Patience, func() bool { _, err := os.Stat(device + "p1"); return err == nil })
		}
		if len(devices) != visitors || inKernel() != 1+visitors {
			t.Fatalf("login gave %v, and the kernel has %d devices", devices, inKernel())
		}
	}
	loggedIn := func() bool { return len(l.paths()) > 1 }

	steps := []func(){
		func() {
			if loggedIn() {
				checkVisitors()
				l.Srpd("logout", Spec1)
			}
			l.Await("the devices to go", Patience, func() bool { return inKernel() == 1 })
			n := 2 + random.IntN(visitors)
			killDuring(func() bool { return inKernel() >= n }, 300*time.Millisecond, "login", "--export", *exports, Spec1)
			checkVisitors()
		},
		func() {
			n := random.IntN(visitors) + 1
			killDuring(func() bool { return len(kernelDevices()) <= n }, 50*time.Millisecond, "logout", Spec1)
		},
	}
	if canGrow {
		steps = append(steps, func() {
			sizeMiB++
			began := l.logged("growing the device")
			grown := func() bool { return l.number(sysBlock(resident, "size")) == sizeMiB<<11 }
			l.Target("target grow 0 $1M", sizeMiB)
			killDuring(func() bool {
				return grown() || l.logged("growing the device") > began && (resizeWaits() || random.IntN(200) == 0)
			}, 5*time.Millisecond, "rescan")
			l.Await("the device to grow", Patience, grown)
		})
	}
	kills := Pick(len(steps), 200)
	for i := range kills {
		steps[i%len(steps)]()
	}
	t.Logf("%d kills, %d of them while a resize waited for requests", kills, caughtResizing)

	checkVisitors()
	load.Finish()
	l.AwaitState(resident, control.DeviceUp)
	l.Await("the agents to end", Patience, func() bool { return len(helpers("srpd-agent")) == 0 })
	if errors := Grep(KernelLog(), "I/O error, dev "+strings.TrimPrefix(resident, "/dev/")+","); errors != "" {
		t.Errorf("the kernel saw errors:\n%s", errors)
	}
}
