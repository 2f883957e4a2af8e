package ublkdev

// sysfs says nothing of whose a ublk device is. The kernel keeps eight bytes for its maker: two mark
// it as srpd's, and six are a digest of its disk's ID. Devices outlive a daemon, so this must not change.

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"srpd/initiator"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/ublkdev/ublk"
)

const (
	digestBits = 48
	labelMark  = 0x5352 // "SR"
)

func labelOf(id initiator.DiskID) ublk.Label {
	sum := sha256.Sum256([]byte(id))
	return ublk.Label(labelMark<<digestBits | binary.BigEndian.Uint64(sum[:])>>(64-digestBits))
}

func isOurs(l ublk.Label) bool { return l>>digestBits == labelMark }

// labels finds a label's disk among those that the caller knows, or else those that have names for udev.
type labels struct {
	known []initiator.DiskID
	names blockdev.NamesDir
	ids   map[ublk.Label]initiator.DiskID
}

func (l *labels) disk(label ublk.Label) (id initiator.DiskID, err error) {
	if l.ids == nil {
		l.ids = map[ublk.Label]initiator.DiskID{}
		l.learn(l.known)
	}
	if l.ids[label] == "" && l.names != "" {
		var named []initiator.DiskID
		named, err = l.names.Disks()
		l.learn(named)
		l.names = ""
	}
	if l.ids[label] == "" {
		return initiator.DiskID(fmt.Sprintf("unknown-%x", uint64(label))), err
	}
	return l.ids[label], nil
}

func (l *labels) learn(ids []initiator.DiskID) {
	for _, id := range ids {
		l.ids[labelOf(id)] = id
	}
}

// A Description is what udev needs to know of a device of srpd's.
type Description struct {
	Disk initiator.DiskID
	// Started is false for one that must get no I/O yet.
	Started bool
	Scan    blockdev.Scan
}

// Owner takes the name of a block device, such as "ublkb0". It fails for a stranger's, and needs no daemon.
func Owner(name string, names blockdev.NamesDir) (d Description, err error) {
	err = withDevice(name, func(_ *ublk.Control, info ublk.Info) error {
		d.Started, d.Scan = info.Started(), scanOf(info)
		d.Disk, err = (&labels{names: names}).disk(info.Label)
		return err
	})
	return d, err
}

// Release deletes a device of srpd's that has no daemon, and so fails the I/O that waits for one.
func Release(name string) error {
	return withDevice(name, func(c *ublk.Control, info ublk.Info) error {
		// The kernel takes a moment to see a daemon go.
		for end := time.Now().Add(time.Second); ; time.Sleep(releaseGap) {
			err := deleteUnserved(c, info.Index, func(now ublk.Info) bool { return now.Label == info.Label })
			if !errors.Is(err, errServed) || time.Now().After(end) {
				return err
			}
		}
	})
}

func withDevice(name string, use func(*ublk.Control, ublk.Info) error) error {
	var index ublk.Index
	if _, err := fmt.Sscanf(name, "ublkb%d", &index); err != nil || index.Name() != name {
		return fmt.Errorf("%.40q is not the name of a whole ublk device, such as ublkb0", name)
	}
	return withControl(func(c *ublk.Control) error {
		info, err := c.Info(index)
		if err != nil {
			return fmt.Errorf("/dev/%s: %w", name, err)
		}
		if !isOurs(info.Label) {
			return fmt.Errorf("/dev/%s is not srpd's", name)
		}
		return use(c, info)
	})
}
