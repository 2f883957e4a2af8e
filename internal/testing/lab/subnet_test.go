//go:build lab

package lab

import (
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"srpd/internal/control"
)

const (
	// nativeSpec lacks the last digit of the target's port, and what may follow.
	nativeSpec = "id_ext=00c0ffee00000020,ioc_guid=00c0ffee00000020,service_id=00c0ffee00000020,dgid=fe800000000000000200c0ffee00002"
	autoLogin  = "[discovery]\nauto_login = true\n"

	onePartition     = "Default=0x7fff: ALL=full;"
	closedDefault    = "Default=0x7fff: ALL=limited, SELF=full;"
	storagePartition = "Storage=0x0001: ALL=full;"
)

// startOnSubnet starts the daemon beside a target with LUN 0, and returns the target's name once all four
// ways to it are known.
func startOnSubnet(t *testing.T, config string) (l *Lab, name string) {
	l = Start(t, Subnet)
	l.Target("target lun 0 16M")
	l.Config = config
	l.StartDaemon()
	l.Await("discovery", Patience, func() bool { return len(l.Status().Discovered) == 4 })
	return l, l.Status().Discovered[0].Name
}

func (l *Lab) paths() (all []control.Path) {
	l.Helper()
	for _, target := range l.Status().Targets {
		all = append(all, target.Paths...)
	}
	return all
}

// awaitLogins waits for exactly n paths, all logged in and each as wanted.
func (l *Lab) awaitLogins(n int, what string, wanted func(control.Path) bool) {
	l.Helper()
	l.Await(fmt.Sprintf("%d paths %s", n, what), 2*Patience, func() bool {
		paths := l.paths()
		return len(paths) == n && !slices.ContainsFunc(paths, func(p control.Path) bool { return p.State != "up" || !wanted(p) })
	})
}

func anyPath(control.Path) bool { return true }

// hangIbacm plays an ibacm that takes questions and never answers.
func (l *Lab) hangIbacm() {
	l.Helper()
	listener, err := net.Listen("unix", "/run/ibacm.sock")
	l.Must(err)
	l.Cleanup(func() { listener.Close() })
}

func TestSubnetListEqualsIbsrpdmAndEachLineIsAPath(t *testing.T) {
	l, name := startOnSubnet(t, "")
	var want []string
	for n, port := range []string{"softib0:1", "softib0:2"} {
		umad := fmt.Sprint("/dev/infiniband/umad", n)
		theirs := l.Sh("ibsrpdm -c -d $1", umad)
		if ours := l.Srpd("discover", "-c", "-d", umad); ours != theirs {
			t.Errorf("from %s srpd found\n%s\nand ibsrpdm\n%s", port, ours, theirs)
		}
		for _, line := range strings.Fields(theirs) {
			want = append(want, line+",port="+port)
		}
	}
	lines := strings.Fields(l.Srpd("discover", "-c"))
	if len(lines) != 4 || !slices.Equal(lines, want) {
		t.Fatalf("from both ports srpd found %q, want %q", lines, want)
	}
	for _, line := range lines {
		l.Login(line)
	}
	l.Login(name)
	l.awaitLogins(4, "from the ports that their lines name", func(p control.Path) bool { return strings.Contains(p.Spec, "port="+p.Port) })
}

func TestSubnetFaultsLoseNoData(t *testing.T) {
	l, name := startOnSubnet(t, "")
	l.hangIbacm()
	device := l.Login(name)[0]
	load := l.StartLoad(device)
	// outage makes a fault that takes every path, and mends it.
	outage := func(fault, cure string) func() {
		return func() {
			l.Sh(fault)
			l.AwaitState(device, control.DeviceHolding)
			l.Sh(cure)
		}
	}
	cables := func(adapter int, state string) string {
		return fmt.Sprintf("for p in 1 2; do fabric cable %d $p %s; done", adapter, state)
	}
	faults := []struct {
		name string
		make func()
	}{
		{"a kill", func() { l.Stop(syscall.SIGKILL); l.StartDaemon() }},
		{"the host's cables pulled", outage(cables(0, "down"), cables(0, "up"))},
		{"the target's cables pulled", outage(cables(1, "down"), cables(1, "up"))},
		{"a restart of the target", outage("fabric off 1; fabric off 2", "fabric on 1; fabric on 2")},
		{"silent cables, with no manager", outage("fabric sm-stop; "+cables(1, "mute"), cables(1, "up"))},
		{"a new manager, with new LIDs", func() {
			before := l.paths()
			l.Sh("fabric lid 1 1 21; fabric lid 1 2 22; fabric lid 0 1 11; fabric sm")
			l.awaitLogins(4, "at the new LIDs", func(p control.Path) bool {
				return slices.ContainsFunc(before, func(old control.Path) bool { return old.Name == p.Name && old.Reconnects < p.Reconnects })
			})
		}},
		{"the adapter's removal", outage("echo N >/sys/module/softib/parameters/revoke; fabric unplug 0", "fabric plug 0")},
		{"the removal of one that cannot revoke", outage("echo Y >/sys/module/softib/parameters/revoke; timeout 40 fabric unplug 0", "fabric plug 0")},
	}
	if overUblk() { // The rest is no different there.
		faults = faults[:Pick(2, len(faults))]
	}
	for _, fault := range faults {
		began := time.Now()
		fault.make()
		l.awaitLogins(4, "after "+fault.name, anyPath)
		load.AwaitProgress()
		t.Logf("%s: %v", fault.name, time.Since(began).Round(time.Millisecond))
	}
	load.Finish()
	load.Verify(backingFile(0))
}

func TestSubnetPartitionIsFollowed(t *testing.T) {
	configured := func(pkey string) string {
		return fmt.Sprintf("[[target]]\nname = 'array'\npaths = ['%s1,pkey=%s,initiator_ext=1']\n", nativeSpec, pkey)
	}
	l, name := startOnSubnet(t, configured("ffff"))
	device := l.Login(name)[0]
	l.awaitLogins(5, "in the default partition", anyPath)
	load := l.StartLoad(device)

	l.Sh(`fabric partitions "$1" "$2"`, closedDefault, storagePartition)
	l.Await("the discovered paths to move", 2*Patience, func() bool {
		return len(slices.DeleteFunc(l.paths(), func(p control.Path) bool { return p.State != "up" || !strings.Contains(p.Spec, "pkey=8001") })) == 4
	})
	l.Must(os.WriteFile(configFile, []byte(configured("8001")), 0o644))
	l.Srpd("reload")
	l.awaitLogins(5, "in the new partition", func(p control.Path) bool { return p.Reconnects > 0 && strings.Contains(p.Spec, "pkey=8001") })
	load.Finish()
	load.Verify(backingFile(0))
	l.LogOutAndStop()
	l.Sh(`fabric partitions "$1"; fabric sm`, onePartition)
}

func TestSubnetAdapterIsRenamed(t *testing.T) {
	l, _ := startOnSubnet(t, autoLogin)
	l.awaitLogins(4, "by automatic login", anyPath)
	renamed := func(p control.Path) bool { return strings.HasPrefix(p.Port, "ibp1s0:") }
	l.Sh("rdma dev set softib0 name ibp1s0; for p in 1 2; do fabric off $p; fabric on $p; done")
	l.Srpd("rescan")
	l.awaitLogins(4, "on the renamed adapter", renamed)
	l.Stop(syscall.SIGKILL)
	l.StartDaemon()
	l.Srpd("rescan")
	l.awaitLogins(4, "after a restart", renamed)
	l.Sh("rdma dev set ibp1s0 name softib0")
}

func TestSubnetLoginReplacesTheOldSession(t *testing.T) {
	l, _ := startOnSubnet(t, "")
	for _, port := range []string{"1", "2"} {
		l.Login(nativeSpec + port + ",port=softib0:1,initiator_ext=0")
	}
	l.Sh("fabric cable 1 2 mute")
	l.Await("the path to be lost", Patience, func() bool { return l.paths()[1].State != "up" })
	l.Sh("fabric cable 1 2 up")
	l.awaitLogins(2, "again", anyPath)
	held := regexp.MustCompile("softib1.*type RC.*state RTS")
	l.Await("the target to hold two sessions of two channels", Patience, func() bool {
		return len(held.FindAllString(l.Sh("fabric far rdma resource show qp"), -1)) == 4
	})
	if sibling := l.paths()[0]; sibling.Reconnects != 0 {
		t.Errorf("the other path was evicted: %s", sibling.LastError)
	}
}

func TestSubnetPortThatRefusesDegradesNothing(t *testing.T) {
	l, name := startOnSubnet(t, "")
	l.Sh("fabric off 2")
	device := l.Login(name)[0]
	l.Await("two unused paths", Patience, func() bool {
		return len(slices.DeleteFunc(l.paths(), func(p control.Path) bool { return p.State != control.PathUnused })) == 2
	})
	l.AwaitState(device, control.DeviceUp)
	if said := Grep(l.Sh("srpd doctor || true"), name+"/", device); said != "" {
		t.Errorf("doctor says:\n%s", said)
	}
	l.Sh("fabric on 2")
	l.Srpd("rescan")
	l.awaitLogins(4, "once the port serves", anyPath)
}

func TestSubnetFailedLoginKeepsALogout(t *testing.T) {
	l, name := startOnSubnet(t, autoLogin)
	l.awaitLogins(4, "by automatic login", anyPath)
	l.Srpd("logout", name)
	l.Refused(Here, "srpd login "+nativeSpec+"1,service_id=1", "nothing listens")
	l.Srpd("rescan")
	if paths := l.paths(); len(paths) != 0 {
		t.Fatalf("the daemon logged in by itself: %+v", paths)
	}
}

func TestSubnetManagerIsAskedByDoctor(t *testing.T) {
	l := Start(t, Subnet)
	verdicts := func() string { return Grep(l.Sh("srpd doctor || true"), " subnet manager ") }
	if said := verdicts(); !regexp.MustCompile(`^(ok .*\n){2}$`).MatchString(said) {
		t.Errorf("with a manager:\n%s", said)
	}
	l.Sh("fabric sm-stop")
	if said := verdicts(); strings.Count(said, "no subnet manager answers") != 2 || regexp.MustCompile(`(?m)^ok`).MatchString(said) {
		t.Errorf("with none:\n%s", said)
	}
	l.Sh("fabric sm")
}

func TestSubnetLoginNeedsNoUMAD(t *testing.T) {
	l := Start(t, Subnet)
	l.Target("target lun 0 16M")
	l.hangIbacm()
	l.Sh("mkdir /dev/away; mv /dev/infiniband/umad[01] /dev/away")
	l.Login(nativeSpec + "1")
	l.Sh("mv /dev/away/* /dev/infiniband; rmdir /dev/away")
}
