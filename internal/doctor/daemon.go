package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"srpd/initiator"
	"srpd/internal/control"
)

func (e *exam) configFile() {
	if e.ConfigErr == nil {
		e.ok("config", "no mistakes")
		return
	}
	first, _, _ := strings.Cut(e.ConfigErr.Error(), "\n")
	e.add(Fail, "config", first, fmt.Sprintf(`correct the file; "srpd config check %s" lists every mistake`, e.ConfigFile))
}

func (e *exam) daemon() {
	switch {
	case errors.Is(e.StatusErr, control.ErrNoDaemon):
		e.add(Warn, "daemon", "not running", `"systemctl start srpd", or "srpd daemon"`)
	case errors.Is(e.StatusErr, control.ErrNoPrivilege):
		e.add(Warn, "daemon", "only root may ask it about its targets", "run this command with sudo")
	case e.StatusErr != nil:
		e.add(Fail, "daemon", e.StatusErr.Error(), `read "journalctl -u srpd"; a restart keeps devices and mounts`)
	case e.Status.Version != e.Version:
		e.add(Warn, "daemon", fmt.Sprintf("runs version %s, but this program is %s", e.Status.Version, e.Version),
			`"systemctl restart srpd"; devices and mounts stay`)
	default:
		e.ok("daemon", "running")
	}
	for _, t := range e.Status.Targets {
		e.target(t)
	}
	for _, d := range e.Status.Devices {
		if d.State == control.DeviceUp {
			continue
		}
		detail := fmt.Sprintf("%s is %s", cmp.Or(d.Path, d.ID), d.State)
		if d.Reason != "" {
			detail += ": " + d.Reason
		}
		// A lost path has already failed its target's check, unless it was taken down on purpose.
		e.add(failIf(d.State != control.DeviceDegraded), "device", detail, `"srpd list" shows the state of each of its paths`)
	}
	for _, p := range e.Status.Discovery {
		if p.LastError != "" {
			e.add(Warn, "discovery", p.Port+": "+p.LastError, `"srpd discover" shows what the subnet answers`)
		}
	}
}

func (e *exam) target(t control.Target) {
	before := len(e.findings)
	if t.State == control.TargetNoLUNs {
		e.add(Fail, "target", t.Name+" is logged in, but offers no LUNs",
			cmp.Or(t.Hint, fmt.Sprintf(`map LUNs to a name that "srpd identity %s" prints, then "srpd rescan"`, t.Name)))
	}
	for _, p := range t.Paths {
		switch initiator.SessionState(p.State) {
		case initiator.SessionUp:
			e.luns(p)
		case initiator.SessionDisabled:
			e.add(Warn, "path", p.Name+" was taken down for maintenance", "srpd path up "+p.Name)
		default:
			e.add(Fail, "path", fmt.Sprintf("%s is %s: %s", p.Name, p.State, cmp.Or(p.LastError, "no answer yet")),
				fmt.Sprintf("check the link to %s and the target; srpd keeps trying", p.Address))
		}
	}
	if len(e.findings) == before {
		e.ok("target", "%s is %s", t.Name, t.State)
	}
}

func (e *exam) luns(p control.Path) {
	for _, l := range p.LUNs {
		if state := initiator.PathState(l.State); state == initiator.PathRefused || state == initiator.PathMissing {
			e.add(Fail, "path", strings.TrimSuffix(fmt.Sprintf("LUN %d on %s is %s: %s", l.LUN, p.Name, l.State, l.Reason), ": "),
				`restore the target's LUN mapping; if the change is meant, "srpd rescan"`)
		}
	}
}
