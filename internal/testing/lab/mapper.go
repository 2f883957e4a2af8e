//go:build lab

package lab

import (
	"fmt"
	"strings"
)

// A Medium is a file on a loop device, for device-mapper to put faults in front of.
type Medium struct {
	l    *Lab
	loop string
}

const (
	mediumFile    = "/dev/shm/medium"
	mediumSectors = 16 << 20 / 512
)

// AddMedium makes one of 16 MiB. The test's LUNs go before it does.
func (l *Lab) AddMedium() Medium {
	l.Helper()
	m := Medium{l, l.Sh("modprobe -a dm_mod dm_delay loop; truncate -s $2 $1; losetup -f --show $1", mediumFile, mediumSectors*512)}
	l.Undo("dmsetup remove_all --noudevsync; losetup -d $1; rm $2", m.loop, mediumFile)
	return m
}

// Undo runs a script when the test has passed, after its logins and LUNs have gone.
func (l *Lab) Undo(script string, args ...any) {
	l.Cleanup(func() {
		if !l.Failed() {
			l.LogOutAndStop()
			l.Target("target unlun '*'")
			l.Sh(script, args...)
		}
	})
}

// Map makes or changes a mapping of the medium, and returns its node.
func (m Medium) Map(name string, table ...string) string {
	m.l.Helper()
	m.l.Sh(`if dmsetup info $1 &>/dev/null; then dmsetup load $1 <<<"$2"; dmsetup resume --noudevsync $1
		else dmsetup create $1 --noudevsync <<<"$2"; dmsetup mknodes; fi`, name, strings.Join(table, "\n"))
	return "/dev/mapper/" + name
}

// Sound is the table line for a range of sectors that work.
func (m Medium) Sound(from, to int) string {
	return fmt.Sprintf("%d %d linear %s %[1]d", from, to-from, m.loop)
}

// Broken is that for a range which fails all I/O.
func (Medium) Broken(from, to int) string { return fmt.Sprintf("%d %d error", from, to-from) }

// SlowFlushes is a whole table.
func (m Medium) SlowFlushes(milliseconds int) string {
	return fmt.Sprintf("0 %d delay %s 0 0 %[2]s 0 0 %[2]s 0 %d", mediumSectors, m.loop, milliseconds)
}
