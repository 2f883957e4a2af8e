//go:build lab

package lab

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const outDir = "/run/out"

// A Layout says where the target is.
type Layout int

const (
	// Bare has no target and no RDMA device.
	Bare Layout = iota
	// Local has the target in this guest, where packets skip the network.
	Local
	// LocalPair is Local with two ports.
	LocalPair
	// Remote has the target in the peer, with a port on each of two wires.
	Remote
	// Serving has the target in this guest, with a port on each wire, for an initiator in the peer.
	Serving
	// Subnet has the target in this guest, behind an InfiniBand switch. Each end has two ports.
	// Such a test's name starts with TestSubnet.
	Subnet
)

// Tests run one at a time and share a guest, and a layout while they can.
var (
	layout        Layout
	spoiled       bool // A test has failed in this guest.
	startBeating  sync.Once
	targetMachine Machine = Here
)

// A Lab is one test's hold on the guests. Its methods fail the test when they cannot do their job.
type Lab struct {
	*testing.T
	daemon *daemon
	// Config is the text of the config file for the next start of the daemon.
	Config string
	// HoldsLong says that I/O waits for minutes on purpose, which the kernel reports as hung tasks.
	HoldsLong bool
}

// Start gives a test a target with no LUNs, and undoes its logins and LUNs when it ends.
func Start(t *testing.T, want Layout) *Lab {
	t.Helper()
	if spoiled {
		os.Exit(3) // The host boots a new guest for this test.
	}
	startBeating.Do(func() {
		go func() {
			for ; ; time.Sleep(10 * time.Second) {
				_ = os.WriteFile(outDir+"/heartbeat", nil, 0o644)
			}
		}()
	})
	l := &Lab{T: t}
	begun, err := os.OpenFile(outDir+"/begun", os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	l.Must(err)
	fmt.Fprintln(begun, t.Name())
	l.Must(begun.Close())

	watchdog := time.AfterFunc(Pick(10*time.Minute, time.Hour), func() {
		fmt.Printf("--- FAIL: %s (hung)\n%s\n", t.Name(), evidence())
		time.Sleep(time.Second)
		// A process that waits on a device cannot exit.
		_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	})
	t.Cleanup(func() {
		defer watchdog.Stop()
		if t.Failed() {
			spoiled = true
			t.Log(evidence())
			releaseDevices()
		}
	})
	t.Cleanup(func() {
		if !t.Failed() {
			l.finish()
		}
	})
	if l.arrange(want); overUblk() {
		l.Sh("[[ -d /sys/module/ublk_drv ]] || modprobe ublk_drv")
	}
	_, _ = unix.Klogctl(unix.SYSLOG_ACTION_CLEAR, nil)
	return l
}

func (l *Lab) arrange(want Layout) {
	l.Helper()
	if want == layout {
		return
	}
	l.Sh("target down")
	layout, targetMachine = want, Here
	switch want {
	case Bare:
		l.KillPeer()
	case Local:
		l.KillPeer()
		l.Sh("target up")
	case LocalPair:
		l.KillPeer()
		l.Sh("modprobe dummy; for n in lab0 lab1; do [[ -d /sys/class/net/$n ]] || ip link add $n type dummy; done; target up lab0 lab1")
	case Subnet:
		l.Sh("fabric up defer=1")
	case Serving:
		l.Sh("target up eth0 eth1")
	case Remote:
		targetMachine = Peer
		l.askHost("new-disk")
		l.BootTarget()
		l.Sh(`modprobe -a crc32_generic rdma_rxe rdma_ucm nbd
			ip -batch - <<-END
			link set lo up
			link set eth0 address 02:00:00:00:00:02 mtu 9000 up
			link set eth1 address 02:00:00:00:01:02 mtu 9000 up
			address replace 192.0.2.2/24 dev eth0
			address replace 198.51.100.2/24 dev eth1
			address replace 2001:db8::2/64 dev eth0 nodad
			END
			rdma link add rxe0 type rxe netdev eth0
			rdma link add rxe1 type rxe netdev eth1`)
	}
}

// BootTarget boots the peer of a Remote layout. Its /dev/vda outlives it.
func (l *Lab) BootTarget() {
	l.Helper()
	l.BootPeer("boot 1G")
	l.On(Peer, "target up eth0 eth1")
}

func (l *Lab) finish() {
	l.Helper()
	l.LogOutAndStop()
	if layout != Bare {
		l.Target("target unlun '*'; rm -f /dev/shm/lun*")
	}
	complaints := []string{"BUG:", "Oops", "ublk_drv.c"} // The last is in any of its warnings.
	if !l.HoldsLong {
		complaints = append(complaints, "blocked for more than")
	}
	if oops := Grep(KernelLog(), complaints...); oops != "" {
		l.Errorf("the kernel complained:\n%s", oops)
	}
	l.Must(os.RemoveAll(daemonLog))
}

// releaseDevices fails whatever a failed test has left waiting on a device, so that it can exit.
func releaseDevices() {
	for _, name := range kernelDevices() {
		var index uint32
		if _, err := fmt.Sscanf(name, "nbd%d", &index); err == nil {
			go func() { _ = disconnectNBD(index) }()
		} else {
			go func() { _, _ = Here("srpd logout --force " + name + " || srpd release " + name) }()
		}
	}
	time.Sleep(time.Second)
}

func evidence() string {
	list, _ := Here("timeout 10 srpd list")
	queuePairs, _ := Here("timeout 10 rdma resource show qp")
	log, _ := os.ReadFile(daemonLog)
	peer, _ := os.ReadFile(outDir + "/peer.log")
	chatter := regexp.MustCompile(`(?m)^.*(speed is unknown|ib_srpt receiving failed|callbacks suppressed).*\n`)
	kernel := chatter.ReplaceAllString(KernelLog(), "")
	return fmt.Sprintf("srpd list:\n%s\nqueue pairs:\n%s\ndaemon log:\n%s\nkernel log:\n%s\npeer console:\n%s",
		list, tail(queuePairs, 20), tail(string(log), 40), tail(kernel, 20), tail(string(peer), 100)) // A whole oops.
}

func tail(text string, lines int) string {
	all := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(all[max(0, len(all)-lines):], "\n")
}

// Grep returns the lines that hold any of the words.
func Grep(text string, words ...string) string {
	var found strings.Builder
	for line := range strings.Lines(text) {
		for _, word := range words {
			if strings.Contains(line, word) {
				found.WriteString(line)
				break
			}
		}
	}
	return found.String()
}

// KernelLog returns what this guest's kernel has logged since the test began.
func KernelLog() string {
	buf := make([]byte, 4<<20)
	n, _ := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, buf)
	return string(buf[:max(n, 0)])
}

// Pick chooses between a test's everyday figure and its figure under -soak.
func Pick[T any](quick, long T) T {
	if *soak {
		return long
	}
	return quick
}

// Must ends the test on an error.
func (l *Lab) Must(err error) {
	l.Helper()
	if err != nil {
		l.Fatal(err)
	}
}

// On runs a script that must succeed, with args as $1, $2...
func (l *Lab) On(machine Machine, script string, args ...any) string {
	l.Helper()
	set := "set --"
	for _, arg := range args {
		set += " '" + strings.ReplaceAll(fmt.Sprint(arg), "'", `'\''`) + "'"
	}
	defer l.noteIfSlow(script, time.Now())
	out, err := machine(set + "; " + script)
	if err != nil {
		l.Fatalf("%s %v: %v\n%s", script, args, err, out)
	}
	return out
}

// noteIfSlow shows where the lab's time goes.
func (l *Lab) noteIfSlow(what string, start time.Time) {
	l.Helper()
	if took := time.Since(start); took > 10*time.Second {
		l.Logf("%v in %.50q", took.Round(time.Second), what)
	}
}

// Sh runs a script in this guest.
func (l *Lab) Sh(script string, args ...any) string {
	l.Helper()
	return l.On(Here, script, args...)
}

// Target runs a script in the target's guest.
func (l *Lab) Target(script string, args ...any) string {
	l.Helper()
	return l.On(targetMachine, script, args...)
}

// Await polls until a condition holds, and returns how long that took.
func (l *Lab) Await(what string, limit time.Duration, holds func() bool) time.Duration {
	l.Helper()
	start := time.Now()
	for !holds() {
		waited := time.Since(start)
		if waited > limit {
			l.Fatalf("waited %v for %s", limit, what)
		}
		time.Sleep(min(10*time.Millisecond+waited/20, 500*time.Millisecond))
	}
	return time.Since(start).Round(time.Millisecond)
}

// Within logs a measured time beside the promised one. Emulated CPUs shared with other work can
// stretch any time, so the promise is enforced only under -soak; otherwise the limit is 20 s,
// which still tells srpd's timers from the kernel's 30 s ones.
func (l *Lab) Within(what string, took, promise time.Duration) {
	l.Helper()
	l.Logf("%s: %v (promised: %v)", what, took.Round(time.Millisecond), promise)
	if limit := Pick(20*time.Second, promise); took > limit {
		l.Errorf("%s: %v is over %v", what, took, limit)
	}
}
