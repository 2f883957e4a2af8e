//go:build lab

package lab

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
)

// A rival is ib_srp with sg_persist, as another host on LUN 0. Its key is 0xb2.
type rival struct {
	*Lab
	disk *os.File
}

// startRival dials the IPv6 address, which has an ACL of its own, and so is a registrant of its own.
func (l *Lab) startRival() rival {
	l.Helper()
	l.Sh(`mkdir -p "$(</sys/kernel/config/target/dbroot)/pr"; modprobe -a ib_srp sd_mod
		echo -n "$1,dest=[2001:db8::1]:5555,initiator_ext=5,ch_count=1" >/sys/class/infiniband_srp/srp-rxe0-1/add_target`, targetID)
	l.Await("the other host's disk", Patience, func() bool {
		disk, err := os.Open("/dev/sda") // The node is there before it can be opened.
		return err == nil && disk.Close() == nil
	})
	r := rival{l, l.Open("/dev/sda", os.O_RDWR)}
	l.Cleanup(func() {
		if !l.Failed() {
			l.Must(r.disk.Close())
			l.Sh("for port in /sys/class/srp_remote_ports/*; do echo 1 >$port/delete; done; while [[ -b /dev/sda ]]; do sleep 0.1; done")
		}
	})
	r.persist("--register --param-sark=b2")
	return r
}

// persist first takes any unit attention.
func (r rival) persist(flags string) {
	r.Helper()
	r.Sh("sg_turs -n 3 /dev/sda || true; sg_persist -n --out " + flags + " /dev/sda")
}

// wantKeys asks LIO itself.
func (l *Lab) wantKeys(key string, ports int) {
	l.Helper()
	list := l.Sh("cat /sys/kernel/config/target/core/*/lun0/pr/res_pr_registered_i_pts")
	if strings.Count(list, "Key: 0x00000000000000"+key) != ports {
		l.Fatalf("key %s should be registered by %d ports:\n%s", key, ports, list)
	}
}

func (l *Lab) wantKeptOut(f *os.File) {
	l.Helper()
	if _, err := f.WriteAt(Stamp(Buffer(Block), 0, 99), 0); err == nil {
		l.Fatalf("WRONG BYTES: %s took a write", f.Name())
	}
}

func (l *Lab) wantExit(code int, command, words string) {
	l.Helper()
	if out := l.Sh(command + " 2>&1 && echo exit 0 || echo exit $?"); !strings.HasSuffix(out, fmt.Sprint("exit ", code)) || !strings.Contains(out, words) {
		l.Fatalf("%s should exit %d and say %q:\n%s", command, code, words, out)
	}
}

func TestReservationsBetweenTwoHosts(t *testing.T) {
	l := Start(t, LocalPair)
	l.Config = "[defaults]\nsharing = \"exclusive\"\nreservation_key = \"0xa1\"\n"
	l.Target("target lun 0 16M")
	peer, device := l.startRival(), l.Login(Spec)[0]
	front, ours, theirs := l.Open(device, os.O_RDWR), Stamp(Buffer(Block), 0, 1), Stamp(Buffer(Block), 0, 2)
	defer front.Close()
	l.wantKeys("a1", 1)

	// Each side keeps the other out.
	peer.persist("--reserve --param-rk=b2 --prout-type=3")
	l.wantKeptOut(front)
	l.wantExit(7, "srpd reservation reserve "+device, "key 0xb2 holds it as exclusive-access")
	l.wantExit(0, "srpd list", "which keeps this host from writing")
	l.write(peer.disk, theirs, 0)
	peer.persist("--release --param-rk=b2 --prout-type=3")
	l.Srpd("reservation", "reserve", "--type", "write-exclusive", device)
	l.wantKeptOut(peer.disk)
	l.write(front, Buffer(Block), 0) // Zeroes, which the load expects.
	l.Srpd("reservation", "release", device)

	// A registration holds over a new path, the loss of the old one, and a kill.
	l.Srpd("reservation", "reserve", device)
	l.Login(Spec1)
	load := l.StartLoad(device)
	l.Await("both paths to carry writes", Patience, func() bool {
		return !slices.ContainsFunc(l.Device(device).Paths, func(p control.PathLUN) bool { return p.State != "up" })
	})
	l.wantKeys("a1", 2)
	l.Target("target off 1")
	load.AwaitProgress()
	l.Target("target on 1")
	l.Stop(syscall.SIGKILL)
	l.StartDaemon()
	l.AwaitState(device, control.DeviceUp)
	l.Srpd("path", "down", l.Device(device).Paths[0].Path)
	load.AwaitProgress()
	load.Finish()
	load.Verify(backingFile(0))
	l.wantKeys("a1", 2)
	l.Srpd("path", "up", l.Device(device).Paths[0].Path)
	l.AwaitState(device, control.DeviceUp)

	described := l.Srpd("inspect", device)
	for _, field := range []string{"vendor: LIO-ORG", "serial: lab-lun-0", "last block: 32767", "group 0: optimized, port",
		"unit NAA: " + l.Sh("sg_vpd -p di_lu /dev/sda | grep -om1 '0x6[0-9a-f]*'")} {
		if strings.Count(described, field) != 2 {
			t.Errorf("each path should show %q:\n%s", field, described)
		}
	}

	// It is preempted while it is dead, so the next daemon would fence if it did not look first.
	const countResets = "cat /sys/kernel/config/target/core/*/lun0/statistics/scsi_tgt_dev/resets"
	l.Stop(syscall.SIGKILL)
	resets, waiting := l.Sh(countResets), make(chan error, 1)
	go func() { _, err := front.WriteAt(ours, 0); waiting <- err }()
	peer.persist("--preempt --param-rk=b2 --param-sark=a1 --prout-type=5")
	l.write(peer.disk, theirs, 0)
	peer.persist("--release --param-rk=b2 --prout-type=5") // Now only srpd can stop srpd.
	l.StartDaemon()
	if l.receive("the waiting write", waiting) == nil {
		t.Fatal("WRONG BYTES: a preempted host wrote")
	}
	l.Stop(syscall.SIGKILL)
	l.StartDaemon()
	l.AwaitState(device, control.DevicePreempted)
	l.wantKeptOut(front)
	l.expect(front, theirs, 0)
	l.wantExit(1, "srpd doctor", "is preempted")
	l.wantKeys("a1", 0)
	if now := l.Sh(countResets); now != resets {
		t.Fatalf("a preempted host took the count of resets from %s to %s", resets, now)
	}

	l.wantExit(6, "srpd reservation register "+device, "this host was fenced")
	l.wantKeys("a1", 0)
	l.Must(front.Close())
	l.Srpd("reservation", "register", device)
	front = l.Open(device, os.O_RDWR)
	defer front.Close()
	l.write(front, ours, 0)
	l.wantKeys("a1", 2)
	l.Srpd("reservation", "unregister", device)
	l.wantKeys("a1", 0)
	l.Srpd("reservation", "register", device)
	l.Srpd("reservation", "clear", device)
	l.wantKeys("b2", 0)
}

func TestFenceAgentOutwaitsAStuckWrite(t *testing.T) {
	l := Start(t, LocalPair)
	backend := l.AddBackend(0)
	device := l.Login(Spec)[0]
	front, stale, fresh := l.Open(device, os.O_RDWR), Stamp(Buffer(Block), 0, 1), Stamp(Buffer(Block), 0, 2)
	defer front.Close()

	peer := l.startRival()
	l.Sh("ln -sf $(command -v srpd) /run/fence_srpd")
	agent := func(action, key string) string {
		return fmt.Sprintf("printf 'action=%s\\nplug=%s\\ndevices=%s\\nnodename=n\\n' | /run/fence_srpd", action, key, device)
	}
	peer.persist("--reserve --param-rk=b2 --prout-type=5")
	l.Sh(agent("on", "a1"))
	l.wantExit(0, agent("status", "b2"), "ON")

	l.write(peer.disk, stale, 0)
	backend.HoldNextWrite()
	stuck, tookOver := make(chan error, 1), make(chan error, 1)
	go func() { _, err := peer.disk.WriteAt(stale, 0); stuck <- err }()
	l.Await("the write to reach the backend", Patience, backend.Holding)
	go func() {
		out, err := Here(agent("off", "b2"))
		if err != nil {
			err = fmt.Errorf("%w: %s", err, out)
		} else if _, err = front.WriteAt(fresh, 0); err == nil {
			err = front.Sync()
		}
		tookOver <- err
	}()
	l.Await("the key to go", Patience, func() bool { r := l.Device(device).Reservation; return r.Holder == "0xa1" })
	time.Sleep(2 * time.Second) // Time for an agent that does not wait to go wrong.
	backend.Release()
	l.Must(l.receive("the takeover", tookOver))
	t.Logf("the stuck write ended with %v", l.receive("the stuck write", stuck))
	l.wantKeptOut(peer.disk)
	if l.Must(front.Sync()); !bytes.Equal(backend.Durable(0), fresh) {
		t.Fatal("WRONG BYTES: the fenced host's write landed on its successor's")
	}
	l.wantExit(2, agent("status", "b2"), "OFF")
	l.Sh(agent("monitor", ""))
}

func TestReservationOutlivesItsPathAndTheTargetsKeys(t *testing.T) {
	l := Start(t, LocalPair)
	l.Target("target lun 0 16M")
	l.Sh(`rm -rf "$(</sys/kernel/config/target/dbroot)/pr"`) // So LIO refuses APTPL.
	device := l.Login(Spec)[0]
	front := l.Open(device, os.O_RDWR)
	defer front.Close()
	l.Srpd("reservation", "register", "--key", "a1", device)
	l.Srpd("reservation", "reserve", "--type", "write-exclusive", device)
	l.wantExit(0, "srpd events", "the target cannot store keys")

	holder := l.Device(device).Paths[0].Path
	l.Login(Spec1)
	l.Srpd("logout", "--force", holder)
	l.Srpd("reservation", "reserve", "--type", "write-exclusive", device)
	l.write(front, Stamp(Buffer(Block), 0, 1), 0)
	l.wantKeys("a1", 1)
	l.Srpd("reservation", "release", device)
	l.wantExit(0, "srpd reservation show "+device, "not reserved")

	l.Target("target unlun 0; target lun 0 16M")
	l.write(front, Stamp(Buffer(Block), 0, 2), 0)
	l.Await("the key to be registered again", Patience, func() bool { return strings.Contains(l.Srpd("events"), "lost its keys in a restart") })
	l.write(front, Stamp(Buffer(Block), 0, 3), 0)
	l.wantKeys("a1", 1)
}
