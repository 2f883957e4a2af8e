//go:build lab

package lab

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"
)

// deb builds a package and returns its path.
func (l *Lab) deb(version string) string {
	l.Helper()
	l.askHost("package " + version)
	return os.Getenv(workVariable) + "/dist/srpd_" + version + "_amd64.deb"
}

// bootSystemd boots the peer from its kept root and waits until it has started.
func (l *Lab) bootSystemd() {
	l.Helper()
	l.BootPeer("boot-systemd")
	// Not is-system-running, which also waits for the devices of nofail mounts.
	l.On(Peer, "timeout 80 sh -c 'until systemctl -q is-active multi-user.target; do sleep 1; done'")
}

func (l *Lab) shutDownSystemd() {
	l.Helper()
	_, _ = Peer("systemctl --no-block reboot") // The agent may go before it can answer.
	l.askHost("await-shutdown")
}

func (l *Lab) showJournalOnFailure() {
	if l.Failed() {
		journal, _ := Peer("systemctl --no-pager --failed; timeout 10 srpd list || true; journalctl -b --no-pager -n 50")
		l.Log(journal)
	}
}

// shellBlocks gives the commands of a part of the manual.
func shellBlocks(text string) string {
	var script strings.Builder
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(text, -1) {
		script.WriteString(block[1])
	}
	return script.String()
}

// migration gives the manual's commands, with this target's GUID and this pass's kind of device.
func (l *Lab) migration() (move, goBack string) {
	l.Helper()
	page, err := os.ReadFile("docs/migrating.md")
	l.Must(err)
	ours := strings.NewReplacer("0200c0ffee000010", "000000fffe000001", "\npaths = [", "\nexport = '"+*exports+"'\npaths = [")
	move, goBack, _ = strings.Cut(ours.Replace(string(page)), "### Going back")
	return shellBlocks(move), shellBlocks(goBack)
}

// kernelLogin logs ib_srp in to $1 and $2.
const kernelLogin = `echo -n $1,ch_count=1 >/sys/class/infiniband_srp/srp-rxe0-1/add_target
	echo -n $2,ch_count=1 >/sys/class/infiniband_srp/srp-rxe1-1/add_target`

func TestSystemd(t *testing.T) {
	l := Start(t, Serving)
	defer l.showJournalOnFailure()
	l.Target("target lun 0 32M; target lun 1 32M")
	older, newer := l.deb("1.0.0"), l.deb("1.0.1")
	l.askHost("new-disk ext4")
	started := time.Now()
	step := func(name, script string, args ...any) string {
		t.Helper()
		out := l.On(Peer, script, args...)
		t.Logf("%s (at %v)", name, time.Since(started).Round(time.Second))
		return out
	}

	move, goBack := l.migration()

	l.bootSystemd()
	step("set up under multipathd", `printf 'defaults {\nuser_friendly_names yes\nfind_multipaths greedy\n}\n' >/etc/multipath.conf
		modprobe -a dm_multipath dm_service_time sd_mod ib_srp; systemctl start multipathd
		`+kernelLogin+`
		until [[ -b /dev/mapper/mpathb ]]; do sleep 0.3; done; udevadm settle
		mkfs.ext4 -q /dev/mapper/mpatha; vgcreate -q --dataalignment 1m vg0 /dev/mapper/mpathb; lvcreate -q -y -L 16M -n vol vg0; mkfs.ext4 -q /dev/vg0/vol
		for link in /dev/disk/by-id/wwn-*; do [[ ! $link -ef /dev/mapper/mpatha ]] || echo "$link /srv/data ext4 _netdev,nofail,x-systemd.device-timeout=5min 0 2"; done >/etc/fstab
		echo '/dev/vg0/vol /srv/vol ext4 _netdev,nofail,x-systemd.device-timeout=5min 0 2' >>/etc/fstab
		mount --mkdir /srv/data; mount --mkdir /srv/vol; systemctl daemon-reload
		head -c 1M /dev/urandom | tee /var/old /srv/{data,vol}/old >/dev/null`, Spec, Spec1)
	step("installed", `dpkg -i $1
		systemctl is-active srpd; systemctl is-enabled srpd
		/usr/sbin/fence_srpd -o metadata >/dev/null
		grep -q go.uber.org/zap /usr/share/doc/srpd/NOTICES
		test -s /usr/share/man/man8/srpd.8.gz -a -s /usr/share/man/man5/srpd.toml.5.gz -a -s /usr/share/bash-completion/completions/srpd`, older)
	const sameOld = "cmp /var/old /srv/data/old; cmp /var/old /srv/vol/old\n"
	step("moved to srpd", move+sameOld+`[[ $(srpd list --json | grep -c '"export": "'$1) == 3 ]]`, *exports)

	l.Target("target lun 2 64M; target lun 3 64M; target lun 4 32M")
	// One filesystem by a partition's stable name, one by UUID, and one mounted by hand.
	step("mounted from fstab", `srpd rescan >/dev/null; set -- $(srpd login -q array1 | tail -n 3)
		echo 2048, | sfdisk -q $1
		udevadm settle
		mkfs.ext4 -q -L first $1p1; mkfs.ext4 -q $2; mkfs.ext4 -q $3
		udevadm settle
		link=$(find -L /dev/disk/by-id -name 'srpd1-*' -samefile $1)
		test $link-part1 -ef $1p1 -a /dev/disk/by-id/wwn-*-part1 -ef $1p1 -a /dev/disk/by-label/first -ef $1p1
		cat >>/etc/fstab <<-END
		$link-part1 /srv/a ext4 _netdev,nofail,x-systemd.device-timeout=5min 0 2
		UUID=$(blkid -o value -s UUID $2) /srv/b ext4 _netdev,nofail,x-systemd.device-timeout=5min 0 2
		END
		systemctl daemon-reload
		systemctl start srv-a.mount srv-b.mount
		mount --mkdir $3 /srv/c`)

	step("upgraded and killed under load", `names() { ls /dev/disk/by-{id,uuid,label}; findmnt -no ID,SOURCE,TARGET -t ext4; }
		names >/run/before
		a=$(findmnt -no SOURCE /srv/a) b=$(findmnt -no SOURCE /srv/b)
		fio `+FioVerify+" "+FioUntilStopped+` --rate_iops=20 --name=a --filename=/srv/a/fio --name=b --filename=/srv/b/fio &>/run/fio.log &
		until [[ -s /srv/b/fio ]]; do kill -0 $!; sleep 0.3; done
		written() { head -c 1M /dev/urandom | tee /srv/{a,b,c}/probe >/dev/null; sync /srv/{a,b,c}/probe; }
		dpkg -i $1
		written
		srpd list --json | grep '"version": *"1.0.1"'
		echo 'hlod = "1h"' >/etc/srpd/conf.d/typo.toml # The next daemon must start all the same.
		systemctl kill -s KILL --kill-who=main srpd
		udevadm trigger "${a%p1}" "$a" "$b"
		written
		udevadm settle
		monitor() { setpriv --reuid 65534 --regid 65534 --clear-groups srpd "$@"; }
		[[ $(monitor health) == 'SRPD WARNING - '*'the config is refused'* ]]
		if monitor reload; then exit 1; fi
		rm /etc/srpd/conf.d/typo.toml
		systemctl reload srpd
		kill -INT $!; wait $! || true
		cat /run/fio.log
		test $(grep -c 'err= 0' /run/fio.log) = 2
		names | diff /run/before -
		for unit in srpd srv-{a,b}.mount; do systemctl is-active $unit; done
		if journalctl -b -u srpd | grep -E 'CAP_|not permitted'; then exit 1; fi`, newer)

	if !overUblk() { // Growing one needs calls that the unit's filter must allow.
		l.Target("target grow 4 48M")
		step("grew a device", `srpd rescan >/dev/null
			timeout 60 sh -c "until [ \$(blockdev --getsize64 $(findmnt -no SOURCE /srv/c)) = $((48 << 20)) ]; do sleep 0.3; done"`)
	}
	step("ordered services after the devices", `cp /etc/fstab /run/fstab; sed -i '/srv.vol/s/_netdev,nofail,//' /etc/fstab
		[[ $(srpd doctor | grep _netdev,\ so) == 'fail '*/dev/vg0/vol* ]]; cp /run/fstab /etc/fstab
		cd /etc/systemd/system; mkdir srpd-wait{,@}.service.d
		printf '[Service]\nEnvironment=TIMEOUT=%s\n' 2s >srpd-wait.service.d/lab.conf
		printf '[Service]\nEnvironment=TIMEOUT=%s\n' 5min >srpd-wait@.service.d/lab.conf
		service() { printf '[Unit]\n%b\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=%s\n' "$2" "$3" >$1; ln -s ../$1 multi-user.target.wants; }
		service anyway.service 'Wants=srpd-wait.service\nAfter=srpd-wait.service' /bin/true
		service reader.service 'DefaultDependencies=no\nRequires=srpd-wait@array1.service\nAfter=srpd-wait@array1.service' \
			'/bin/dd if=/dev/disk/by-label/first of=/dev/null count=1'`)

	l.Refused(Peer, "dpkg -r srpd", "in use", "/srv/data|dm-")
	step("left dirty data", `systemctl is-active srpd
		modprobe loop; losetup --find --read-only $(findmnt -no SOURCE /srv/c) # No script takes this down, and systemd flushes it last of all.
		sysctl -q vm.dirty_writeback_centisecs=0
		head -c 3M /dev/urandom | tee /var/sample /srv/{a,b,c}/sample >/dev/null`)
	l.shutDownSystemd()
	l.Target(`cd /dev/shm
		for image in lun{0..4}; do
			[[ $(blkid -p -o value -s TYPE $image) == ext4 ]] || image+='?offset=1048576' # A partition, or the volume.
			e2fsck -fn "$image"
			if dumpe2fs -h "$image" | grep needs_recovery; then echo "$image was not unmounted"; exit 1; fi
		done`)

	const cameBack = `timeout 60 sh -c 'until [ $(grep -cE " /srv/(a|b|data|vol) " /proc/mounts) = 4 ]; do sleep 0.5; done'
		cmp /var/sample /srv/a/sample; cmp /var/sample /srv/b/sample
		for disk in /dev/disk/by-id/srpd1-*; do debugfs -R 'cat sample' $disk 2>/dev/null | cmp -s - /var/sample && echo whole; done | grep -c whole | grep -x 3
		` + sameOld
	if *soak {
		l.bootSystemd()
		step("came back mounted", cameBack)
		l.shutDownSystemd()
	}
	l.Target("target off 0; target off 1")
	l.bootSystemd()
	step("booted with the target off", `systemctl is-active srpd anyway; if mountpoint /srv/a; then exit 1; fi
		[[ $(systemctl show -P ExecMainStatus srpd-wait) == 9 && $(systemctl show -P ActiveState anyway reader | xargs) == 'active inactive' ]]`)
	l.Target("target on 0; target on 1")
	step("mounted unaided once the target came", cameBack)
	step("started a service after its device", "timeout 60 sh -c 'until systemctl -q is-active reader; do sleep 0.5; done'")
	step("removed", "umount /srv/a /srv/b; udevadm settle\n"+goBack+`udevadm settle
		if systemctl is-active srpd || ls /sys/block/nbd*/backend || ls /sys/class/ublk-char/* || ls /dev/disk/by-id/srpd1-*; then exit 1; fi`)
	if !*soak {
		l.KillPeer()
		return
	}
	l.Target("target unlun 2 3 4")
	step("back under multipathd", `modprobe -a dm_multipath dm_service_time sd_mod; systemctl start multipathd
		`+kernelLogin+`
		timeout 60 sh -c 'until [ -b /dev/mapper/mpatha -a -b /dev/mapper/mpathb ]; do sleep 0.3; done'
		udevadm settle; vgchange --activate y vg0
		timeout 60 systemctl start srv-data.mount srv-vol.mount
		`+sameOld+`findmnt -no SOURCE /srv/data | grep mpatha; umount /srv/{data,vol}`, Spec, Spec1)
	l.KillPeer()
}

// TestFirstLoginPage types the page's commands into one shell on a machine with nothing set up.
func TestFirstLoginPage(t *testing.T) {
	l := Start(t, Bare)
	page, err := os.ReadFile("docs/first-login.md")
	l.Must(err)
	l.askHost("new-disk")
	l.BootPeer("boot 2G")
	defer l.KillPeer()
	t.Log(l.On(Peer, `cd /root; bash -ex -c "$1"`, shellBlocks(string(page))))
	l.On(Peer, `point=$(findmnt -rno SOURCE,TARGET | sed -n 's|^/dev/nbd[0-9p]* ||p')
		echo written >"${point:?no device is mounted}/proof"
		sync "$point/proof"`)
}
