package doctor

import (
	"fmt"
	"slices"
	"strings"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/discovery"
)

// A login is one of srpd's paths, and its local port if that is known.
type login struct {
	target initiator.Target
	port   string
}

// logins lists the daemon's paths or, if it cannot be asked, those it would start with.
func (e *exam) logins() (all []login) {
	for _, t := range e.Status.Targets {
		for _, p := range t.Paths {
			if target, _, err := config.ParseTarget(p.Spec); err == nil {
				all = append(all, login{target, p.Port})
			}
		}
	}
	if e.StatusErr != nil && e.ConfigErr == nil {
		for _, t := range e.Config.Targets {
			for _, target := range t.Paths {
				all = append(all, login{target: target})
			}
		}
	}
	return all
}

func (e *exam) clashes() {
	sessions := discovery.KernelSessions(e.Sysfs)
	if len(sessions) == 0 {
		e.ok("ib_srp", "the kernel's initiator has no sessions")
		return
	}
	var clashing []string
	for _, l := range e.logins() {
		if !slices.ContainsFunc(sessions, func(s discovery.KernelSession) bool { return s.Reaches(l.target) }) {
			continue
		}
		for _, p := range e.ports {
			if a := l.target.Address; l.port != "" && l.port != p.Port.String() || !a.AnyPort() && !a.From(p.Endpoint) {
				continue
			}
			if host, held := discovery.KernelHolds(e.Sysfs, l.target, p.Endpoint); held {
				clashing = append(clashing, host)
			}
		}
	}
	for _, s := range sessions {
		level, risk := Warn, "; srpd must not use the same LUNs meanwhile"
		if slices.Contains(clashing, s.Host) {
			level, risk = Fail, " under the same IDs as srpd; each login would evict the other"
		}
		e.add(level, "ib_srp", fmt.Sprintf("the kernel's %s is logged in to %s from %s%s", s.Host, s.IOCGUID, s.Port, risk),
			fmt.Sprintf(`to move it to srpd, unmount its disks, stop srp_daemon, then "echo 1 >/sys/class/srp_remote_ports/port-%s:1/delete"`,
				strings.TrimPrefix(s.Host, "host")))
	}
}

// evictions looks for a clash with another host. A target that restarts ends one connection, or two.
func (e *exam) evictions() {
	const telling = 3
	for _, t := range e.Status.Targets {
		for _, p := range t.Paths {
			if p.InitiatorID == (initiator.PortID{}).String() {
				e.add(Warn, "identity", p.Name+" logs in with the initiator port ID zero, as earlier versions did on iWARP; hosts that share it evict each other",
					fmt.Sprintf(`admit the ID that "srpd identity %s" prints on the target; then unmount, "srpd logout %s", and log in again`, p.Name, t.Name))
			}
			if p.Evictions >= telling {
				e.add(Warn, "identity", fmt.Sprintf("the target has ended the last %d connections of %s soon after their login; "+
					"another host may be logging in as %s", p.Evictions, p.Name, p.InitiatorID),
					`look for a clone of this host, or an adapter with the same GUID; give each host its own, or its own initiator_ext`)
			}
		}
	}
}
