//go:build lab

package lab

import (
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
	rootDevice = "/dev/nbd1000"
	rootWWID   = "36001405ab00000000000000000000000" // Of "target lun 0".

	// notAsked requires that the initrd of a host without /etc/srpd/boot has no srpd.
	notAsked = `dpkg -i srpd_*.deb; /usr/libexec/srpd/root/rebuild
		[[ $(zstd -dc /boot/initrd.img-* | cpio -t) == *modprobe* && $(zstd -dc /boot/initrd.img-* | cpio -t) != *bin/srpd* ]] || exit 1
		`

	// nodeWriter fills numbered files until it is stopped, and syncs every other one. scripts/lab/node checks them.
	nodeWriter = `mkdir -p /var/load; cd /var/load; echo 0 >/run/written
		for ((n = 1; ; n++)); do
			printf "line %s of file $n\n" {1..2000} >$n
			[[ ! -e /run/stop ]] || break
			((n % 2)) || sync $n
			echo $n >>/run/written; sleep 1
		done
		echo $n >/run/last`

	// nodeFunctions start few processes, since each costs under emulation. writes waits for a synced write.
	// pid_of takes the lowest, since a child has its parent's name until its exec.
	nodeFunctions = `writes() {
			mapfile before </run/written
			while mapfile now </run/written; ((${#now[@]} < ${#before[@]} + 2)); do kill -0 $(</run/writer.pid); sleep 0.5; done
		}
		pid_of() {
			local file name pid lowest=''
			for file in /proc/[0-9]*/cmdline; do
				read -rd '' name <$file && [[ $name == "$1" ]] || continue
				pid=${file//[^0-9]}; ((${lowest:-$pid} < pid)) || lowest=$pid
			done 2>/dev/null
			echo ${lowest:?there is no $1}
		}
		refused() { status=0; "$@" || status=$?; ((status == 6)); }
		`
)

func TestRootByInitramfsTools(t *testing.T) { testRoot(t, "initramfs-tools") }

func TestSoakRootByDracut(t *testing.T) { testRoot(t, "dracut") }

func TestSoakRootUpgradesWithInitramfsTools(t *testing.T) { testRootUpgrade(t, "initramfs-tools") }

func TestSoakRootUpgradesWithDracut(t *testing.T) { testRootUpgrade(t, "dracut") }

// A diskless is a test's node and the peer that is its target.
type diskless struct {
	*Lab
	parameters string
	began      time.Time
}

// startNode follows the manual, with this target's GUID and a second path.
func startNode(t *testing.T, tool string) *diskless {
	page, err := os.ReadFile("docs/root.md")
	n := &diskless{Lab: Start(t, Bare), began: time.Now()}
	n.Must(err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("the node's console:\n" + tail(nodeConsole(), 60))
		}
	})
	ours := strings.ReplaceAll(string(page), "0200c0ffee000010", "000000fffe000001")
	n.parameters = regexp.MustCompile("```text\n(.*)\n").FindStringSubmatch(ours)[1] + " srpd.root=" + Spec1 + ",wwid=" + rootWWID
	n.Must(os.WriteFile(outDir+"/node-commands", []byte(Pick("", notAsked)+shellBlocks(ours)), 0o644))
	n.KillPeer()
	n.askHost("new-disk")
	n.askHost("boot-node-target") // It reads the disk only once it is a target.
	n.askHost("make-node " + tool + " " + n.deb("1.0.0") + " " + n.deb("1.0.1"))
	n.done("made the node's disk")
	n.boot("")
	n.startTarget()
	n.Sh("ip address replace 203.0.113.129/25 dev eth0; ip link set eth0 up")
	t.Cleanup(func() { n.Sh("ip address delete 203.0.113.129/25 dev eth0") })
	n.awaitBoot()
	return n
}

// testRootUpgrade has the real tool run on the node, which is slow under emulation.
func testRootUpgrade(t *testing.T, tool string) {
	n := startNode(t, tool)
	const runs = `srpd --socket /run/srpd/root.sock list --json | grep "\"version\": *\"$1\""`
	n.step("upgraded", "mkdir /var/load; dpkg -i /upgrade.deb; "+runs, "1.0.0")
	n.reboot("0")
	n.askHost("boot-node-target")
	n.boot("")
	n.startTarget()
	n.awaitBoot()
	n.step("booted with the new initrd", runs, "1.0.1")
	n.askHost("kill-node")
	n.KillPeer()
}

func testRoot(t *testing.T, tool string) {
	n := startNode(t, tool)
	n.step("booted", `{ `+nodeWriter+`; } </dev/null >/dev/console 2>&1 & echo $! >/run/writer.pid
		until [[ $(srpd list) =~ `+rootDevice+`\ [^$'\n']*\ up\ +2/2\ [^$'\n']*\ /($|$'\n') ]]; do sleep 1; done`)

	n.step("served another LUN beside it", `[[ $(srpd login -q $1) == /dev/nbd1001 ]]
		until list=$(srpd list); [[ $list == *'it is the root'* && $(grep -cE '^@root/[12] .* up ' <<<"$list") == 2 ]]; do echo "$list"; sleep 2; done
		refused srpd logout --force `+rootDevice, Spec)

	// The last boot might have ended in a crash.
	n.On(Peer, "(($(</sys/kernel/config/target/core/fileio_0/lun0/statistics/scsi_tgt_dev/resets) > 0))")

	n.On(Peer, "target off 0; target off 1; sleep 2; target on 0; target on 1")
	n.step("rode out a target's restart", "writes")

	n.KillPeer()
	n.askHost("boot-node-target")
	n.startTarget()
	n.step("rode out its power cut", "writes")

	n.step("rode out a kill with nothing cached", `old=$(pid_of @srpd); sync; echo 3 >/proc/sys/vm/drop_caches; kill -KILL $old
		writes; [[ $(pid_of @srpd) != $old ]]`)

	// A stand-in takes the place of the slow tool. The same script of the package had the real one make this initrd.
	n.step("rode out an upgrade", `old=$(pid_of @srpd)
		printf '#!/bin/sh\n: >/run/rebuilt\n' >$(command -v update-initramfs || command -v dracut)
		echo 'metrics_listen = "127.0.0.1:9717"' >/etc/srpd/conf.d/metrics.toml
		said=$(dpkg -i /upgrade.deb); echo "$said"; [[ $said == *'at a reboot'* && -e /run/rebuilt ]]
		writes; [[ $(pid_of @srpd) == $old ]]
		exec 3<>/dev/tcp/127.0.0.1/9717; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
		[[ $(grep -cE '^srpd_(device_info.*`+rootDevice+`|build_info.*"1.0.1")' <&3) == 2 ]]`)

	files := n.step("stopped writing", `: >/run/stop; until [[ -s /run/last ]]; do kill -0 $(</run/writer.pid) || [[ -s /run/last ]]; sleep 0.3; done
		if dmesg | grep -E 'error.*nbd1000|EXT4-fs error'; then exit 1; fi; echo $(</run/last)`)
	n.reboot(files)
	if *soak {
		n.bootAgain(files)
	}
}

// bootAgain has the target come later than either tool would wait, and tries what must be refused.
func (n *diskless) bootAgain(files string) {
	n.boot("rd.retry=6")
	reminded := func(times int) {
		n.Await("the console to say what is missing", 3*time.Minute, func() bool {
			return strings.Count(nodeConsole(), "srpd: still waiting for the root, LUN 0 of "+Spec) >= times
		})
	}
	reminded(1)
	n.askHost("boot-node-target")
	reminded(2)
	n.startTarget()
	n.awaitBoot()
	n.step("booted again, before its target", `printf "line %s of file $1\n" {1..2000} | cmp - /var/load/$1
		srpd wait; srpd wait @root; until srpd list /dev/nbd1000 | grep @root/1; do sleep 1; done
		until srpd doctor >/run/doctor || true; grep '@root is up' /run/doctor; do sleep 1; done
		if grep -E '^(warn|fail) .*(nbd1000|@root|fstab)' /run/doctor; then exit 1; fi`, files)
	n.step("kept the root", `refused srpd --socket /run/srpd/root.sock detach --force $1; refused srpd release $1
		refused srpd reservation register $2 --key 1
		if dpkg -r srpd 2>/run/said; then exit 1; fi; grep 'the root filesystem is on it' /run/said`, rootDevice, rootWWID)
	n.step("refused swap and sleep", `[[ -e /sys/power/state && ! -w /sys/power/state ]]
		fallocate -l 1M /swap; chmod 600 /swap; mkswap -q /swap; swapon /swap; while grep -q /swap /proc/swaps; do sleep 0.5; done; rm /swap`)
	n.step("rode out a hang", `old=$(pid_of @srpd); kill -STOP $old; echo held >/var/held; sync /var/held; [[ $(pid_of @srpd) != $old ]]`)
	n.On(Peer, "target grow 1 16M")
	n.step("left another device its size", `srpd rescan >/dev/null; until [[ $(srpd list) == *'could deadlock with the root'* ]]; do sleep 1; done`)
	// As under LVM, dracut then returns to the initrd, and kills whatever uses the root.
	n.On(Node, "[[ ! -d /usr/lib/dracut/modules.d/99base ]] || : >/run/initramfs/.need_shutdown")
	n.reboot(files)
}

func (n *diskless) boot(more string) {
	n.Helper()
	n.askHost("boot-node loglevel=4 nbd.nbds_max=0 " + n.parameters + " " + more)
}

// startTarget makes the peer's page cache the LUN's write cache, which only a flush empties.
func (n *diskless) startTarget() {
	n.Helper()
	n.awaitPeer()
	n.On(Peer, `echo 0 >/proc/sys/vm/dirty_writeback_centisecs; target up eth0 eth1; FILE=/dev/vda target lun 0 512M; target lun 1 8M`)
	n.done("started the target")
}

func (n *diskless) awaitBoot() {
	n.Helper()
	gaveUp := regexp.MustCompile(`(?i)emergency|\(initramfs\)|kernel panic|cannot serve the root`)
	n.Await("the node to boot", 3*time.Minute, func() bool {
		if gaveUp.MatchString(nodeConsole()) {
			n.Fatal("the node has given up")
		}
		conn, err := net.DialTimeout("tcp", nodeAddress, time.Second)
		return err == nil && conn.Close() == nil
	})
}

// reboot also cuts the target's power, so that the check sees only what was stored.
func (n *diskless) reboot(files string) {
	n.Helper()
	_, _ = Node("systemctl --no-block reboot") // The shell may go before it can answer.
	n.askHost("await-node-shutdown")
	n.KillPeer()
	n.askHost("check-node " + files)
	n.done("shut down clean, with " + files + " files")
}

func (n *diskless) step(name, script string, args ...any) string {
	n.Helper()
	out := n.On(func(script string) (string, error) { return Node(nodeFunctions + script) }, script, args...)
	n.done(name)
	return out
}

func (n *diskless) done(what string) {
	n.Helper()
	n.Logf("%s (at %v)", what, time.Since(n.began).Round(time.Second))
}

func nodeConsole() string {
	console, _ := os.ReadFile(outDir + "/node.log")
	return string(console)
}

// The software subnet cannot leave its guest, so no node can boot over it. These functions start the root
// instance in the tests' guest instead, as an initrd would.

// startRootInstance gives the error of a start with these kernel parameters. It lists the files itself, since
// deploy/root/files takes ten seconds under emulation.
func (l *Lab) startRootInstance(parameters string) error {
	l.Helper()
	l.Sh(`echo "$1" >/run/cmdline; [[ ! -e /etc/srpd/root-files ]] || exit 0
		mkdir -p /etc/srpd; ln -s "$(command -v srpd)" /usr/bin/srpd
		{ echo /usr/bin/srpd /usr/lib/*/libibverbs/*.so /etc/libibverbs.d/*; ldd /usr/bin/srpd | grep -o '/[^ ]*'; } >/etc/srpd/root-files`, parameters)
	_, err := Here("unshare --mount sh -c 'mount --bind /run/cmdline /proc/cmdline; exec deploy/root/start'")
	return err
}

// endRootInstance does what only a reboot would.
func (l *Lab) endRootInstance() {
	l.Helper()
	l.Sh(nodeFunctions + `for name in @root-supervisor @srpd; do pid=$(pid_of $name); kill -KILL $pid; while [[ -e /proc/$pid/fd/0 ]]; do sleep 0.1; done; done
		rm -r /run/srpd/root* /usr/bin/srpd /etc/srpd/root-files`)
	l.Must(disconnectNBD(1000))
	l.Await("the root's device to go", Patience, func() bool { _, err := os.Stat("/sys/block/nbd1000/backend"); return err != nil })
}

// awaitRoot waits for the root's device with so many paths up.
func (l *Lab) awaitRoot(want int) {
	l.Helper()
	l.Await("the root's paths", 2*Patience, func() bool {
		s, err := control.NewClient("/run/srpd/root.sock").Status(l.Context())
		if err != nil || len(s.Devices) != 1 || s.Devices[0].Path != rootDevice {
			return false
		}
		paths := slices.DeleteFunc(s.Targets[0].Paths, func(p control.Path) bool { return p.State != "up" })
		return len(paths) == want
	})
}

func (l *Lab) awaitConsole(line string) {
	l.Helper()
	l.Await("the console to say "+line, Patience, func() bool { return Grep(Grep(KernelLog(), line), "<3>", "<11>") != "" })
}

func TestSubnetRootIsDiscovered(t *testing.T) {
	l := Start(t, Subnet)
	l.Target("SERIAL=c0ffee target lun 0 4M")
	l.Must(l.startRootInstance("srpd.root=ioc_guid=00c0ffee00000020,wwid=" + rootWWID))
	l.awaitConsole("asks for " + rootWWID)
	l.Sh("test -e /run/srpd/root-waiting -a ! -e /sys/block/nbd1000/backend")
	l.Target("target unlun 0; target lun 0 4M")
	l.awaitRoot(4)
	if *soak {
		l.loadRootBesideDaemon()
	}
	l.endRootInstance()
	if *soak {
		l.startRootByAddress()
	}
}

func (l *Lab) loadRootBesideDaemon() {
	l.Target("target lun 1 16M; target grow 0 16M")
	l.Await("the root to grow", Patience, func() bool {
		return l.Sh("head -c 4k /dev/nbd1000 >/dev/null; blockdev --getsize64 "+rootDevice) == "16777216"
	})
	load := l.StartLoad(rootDevice)
	l.Config = autoLogin
	l.StartDaemon()
	l.awaitLogins(8, "of both daemons", anyPath)
	l.Await("the ordinary daemon to serve the other LUN alone", Patience, func() bool {
		s := l.Status()
		return len(s.Devices) == 2 && s.Devices[0].Root && s.Devices[1].Path == "/dev/nbd1001" && s.Devices[1].WWID != rootWWID
	})
	load.AwaitProgress()
	if slices.ContainsFunc(l.paths(), func(p control.Path) bool { return p.Reconnects > 0 }) {
		l.Errorf("a path was evicted: %+v", l.paths())
	}
	load.Finish()
	load.Verify(backingFile(0))
	l.Srpd("logout", "/dev/nbd1001")
	l.Stop(syscall.SIGTERM)
	l.Must(os.RemoveAll(stateDir))
}

func (l *Lab) startRootByAddress() {
	if l.startRootInstance("srpd.root=ioc_guid=zz") == nil {
		l.Fatal("it started with a wrong parameter")
	}
	l.awaitConsole("cannot serve the root: srpd.root=ioc_guid=zz")
	l.Must(l.startRootInstance("srpd.root=" + nativeSpec + "1,lun=1 srpd.root=" + nativeSpec + "2"))
	l.awaitRoot(2)
	load := l.StartLoad(rootDevice)
	load.AwaitProgress()
	load.Finish()
	load.Verify(backingFile(1))
	l.endRootInstance()
}
