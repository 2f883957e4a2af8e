package discovery

import (
	"cmp"
	"math/bits"
	"path/filepath"
	"slices"
	"strconv"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/sysfs"
	"srpd/transport"
	"srpd/transport/ports"
)

// A KernelSession is a login that the kernel's ib_srp holds, or keeps retrying.
type KernelSession struct {
	Host           string // As in /sys/class/scsi_host: "host7".
	IDExt, IOCGUID transport.GUID
	Port           transport.PortName
	// DGID is zero for a login by IP address, whose far end sysfs does not show.
	DGID transport.GID
}

// Reaches reports whether the session is with t's target port.
func (s KernelSession) Reaches(t initiator.Target) bool {
	return s.IDExt == t.IDExt && s.IOCGUID == t.IOCGUID
}

// KernelSessions lists ib_srp's sessions.
func KernelSessions(root ports.Sysfs) []KernelSession {
	sessions, _ := kernelSessions(root)
	return sessions
}

// kernelSessions also says why the list may lack some.
func kernelSessions(root ports.Sysfs) (sessions []KernelSession, unread error) {
	class := filepath.Join(string(root), "class/scsi_host")
	hosts, unread := sysfs.List(class)
	attribute := func(dir, name string) string {
		text, err := sysfs.Read(filepath.Join(dir, name))
		unread = cmp.Or(unread, err)
		return text
	}
	for _, host := range hosts {
		dir := filepath.Join(class, host)
		s := KernelSession{Host: host}
		var err error
		if s.IDExt, err = config.ParseGUID(attribute(dir, "id_ext")); err != nil {
			continue // Another driver's host.
		}
		if s.IOCGUID, err = config.ParseGUID(attribute(dir, "ioc_guid")); err != nil {
			continue
		}
		s.Port.Device = attribute(dir, "local_ib_device")
		s.Port.Number, _ = strconv.Atoi(attribute(dir, "local_ib_port"))
		// After a redirect, dgid is no longer the address that was asked for.
		for _, name := range []string{"orig_dgid", "dgid"} {
			if gid, err := config.ParseGID(attribute(dir, name)); err == nil {
				s.DGID = gid
				break
			}
		}
		sessions = append(sessions, s)
	}
	return sessions, unread
}

// KernelHolds reports whether ib_srp is logged in under the IDs that t would use from the local
// port, so that each login would evict the other.
//
// sysfs does not show the kernel's initiator_ext. It is taken to be one that tools choose: 0, or
// the target port's GUID in either byte order. Any other value in t therefore counts as distinct.
// If sysfs cannot be read the answer is yes, which evicts nobody.
func KernelHolds(root ports.Sysfs, t initiator.Target, local transport.Endpoint) (host string, held bool) {
	ours := t.InitiatorID(local)
	sessions, err := kernelSessions(root)
	if err != nil {
		return "unknown: " + err.Error(), true
	}
	for _, s := range sessions {
		if !s.Reaches(t) {
			continue
		}
		from := local
		if s.Port != local.Port {
			// Another port can still give the same ID: Topspin's form names the whole adapter.
			port, ok := root.Find(s.Port)
			if !ok {
				continue
			}
			from = port.Endpoint
		}
		guid := s.DGID.GUID()
		if slices.ContainsFunc([]transport.GUID{0, guid, transport.GUID(bits.ReverseBytes64(uint64(guid)))}, func(ext transport.GUID) bool {
			theirs := t
			theirs.InitiatorExt = ext
			return theirs.InitiatorID(from) == ours
		}) {
			return s.Host, true
		}
	}
	return "", false
}
