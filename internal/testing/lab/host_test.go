//go:build lab

package lab

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// startUdev has LVM's rule run its command directly, since this guest has no systemd.
func (l *Lab) startUdev() {
	l.Helper()
	l.Sh(`modprobe dm_mod; mkdir -p /run/udev/rules.d; cp deploy/*.rules /run/udev/rules.d
		ln -s $(command -v srpd) /usr/bin/srpd
		mv /usr/bin/systemd-run /usr/bin/systemd-run.real
		printf '#!/bin/bash\nwhile [[ $1 != */lvm ]]; do shift || exit; done; exec "$@"\n' >/usr/bin/systemd-run; chmod +x /usr/bin/systemd-run
		/usr/lib/systemd/systemd-udevd --daemon &>/dev/null`)
	l.Undo("udevadm settle; udevadm control --exit; mv /usr/bin/systemd-run.real /usr/bin/systemd-run; rm -rf /usr/bin/srpd /run/udev /dev/disk")
}

func TestNamesAndVolumesCarryOverFromTheKernelsInitiator(t *testing.T) {
	l := Start(t, Local)
	l.startUdev()
	l.Target("target lun 0 32M")
	const describe = `udevadm settle; udevadm info -q property $1 | grep -E '^ID_(WWN|WWN_WITH_EXTENSION|SERIAL|VENDOR|MODEL)=' | sort
		for link in /dev/disk/by-id/{wwn-,scsi-3}*; do [[ ! $link -ef $1 ]] || echo $link; done`
	scsiDisk := l.Sh("target kernel-login initiator_ext=5")
	want := l.Sh(describe, scsiDisk)

	l.Config = "[[lun]]\ntarget = \"a\"\nnumber = 0\nalias = \"db\"\n"
	device := l.Login("--name", "a", Spec)[0]
	if l.Sh("udevadm settle; test /dev/srpd/db -ef $1", device); l.Sh(describe, scsiDisk) != want {
		t.Error("the SCSI disk lost a link")
	}
	l.Srpd("detach", "db")
	l.Sh(`lvm vgcreate -q vg $1; lvm lvcreate -q -an -Zn -L 8M -n lv vg; udevadm settle; rm -f /run/lvm/{pvs,vgs}_online/*
		for port in /sys/class/srp_remote_ports/*; do echo 1 >$port/delete; done; while [[ -b $1 ]]; do sleep 0.1; done`, scsiDisk)

	l.Srpd("attach", "db")
	l.Await("the volume", Patience, func() bool { _, err := os.Stat("/dev/mapper/vg-lv"); return err == nil })
	if got := l.Sh(describe, l.Status().Devices[0].Path); got != want || Grep(want, "by-id/wwn-0x6001405") == "" {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
	l.Refused(Here, "srpd detach /dev/srpd/db", "held by the LVM volume vg-lv")
	l.Sh("dmsetup remove vg-lv; udevadm settle")
}

func TestThinLUNStaysThinAndIsRetiredBesideMounts(t *testing.T) {
	l := Start(t, Local)
	const luns = 22
	l.Target(`cd /dev/shm; head -c 1M /dev/urandom >lun0; ZEROES=1 target lun 0 16M
		mkfs.ext4 -q -O ^has_journal lun1 256k >/dev/null; tee $(seq -f lun%g 2 $(($1 - 1))) <lun1 >/dev/null; target luns 1 $1 256K`, luns)
	devices := l.Login(Spec)
	retired, neighbours := devices[0], strings.Join(devices[1:], " ")
	punch := "fallocate -p -l 16M " + retired
	if strings.HasPrefix(l.Sh("uname -r"), "6.1.") { // Its NBD driver can trim, but has no request for zeroing.
		l.Refused(Here, punch, "unsupported")
		punch = "blkdiscard " + retired
	}
	l.Sh(punch + "; cmp -n 16M /dev/zero /dev/shm/lun0")
	if used := l.Sh("stat -c %b /dev/shm/lun0"); used != "0" {
		t.Errorf("%s sectors are allocated after a hole was punched", used)
	}

	l.Sh("modprobe -a crc32c_generic ext4; mkdir -p ${1//\\/dev/\\/mnt}; for d in $1; do /run/busybox mount -t ext4 $d /mnt/${d#/dev/}; done", neighbours)
	l.Refused(Here, "srpd detach "+devices[1], "mounted on /mnt/")
	l.Srpd("detach", retired)
	l.Target("target unlun 0")
	l.Await("the LUN to be forgotten", Patience, func() bool { return len(l.Status().Targets[0].Paths[0].LUNs) == luns-1 })
	l.Srpd("doctor")
	l.Sh(`points=${1//\/dev/\/mnt}; for point in $points; do echo written-afterwards >$point/file; done; umount $points
		[[ $(grep -l written-afterwards /dev/shm/lun* | wc -l) == $2 ]]; srpd report /run/report.txt`, neighbours, luns-1)
	// Any command will do: a recheck of this many LUNs can push the flushes out of the trace.
	command := regexp.MustCompile(`> tag \d+, LUN \d+: [A-Z]+`)
	if report := l.Sh("cat /run/report.txt; rm /run/report.txt"); Grep(report, "removed "+retired) == "" || !command.MatchString(report) {
		t.Errorf("the report lacks the events or the trace:\n%s", report)
	}
}
