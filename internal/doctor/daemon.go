package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"srpd/initiator"
	"srpd/internal/control"
)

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
		e.device(d)
	}
	for _, l := range e.Status.AbsentLosses {
		e.device(control.Device{ID: l.ID, State: control.DeviceUp, Lost: true, LossReason: l.Reason})
	}
	if e.Status.StateError != "" {
		e.add(Fail, "state", e.Status.StateError, "make room in the state folder, or repair its filesystem; srpd keeps trying")
	}
	if e.Status.MetricsError != "" {
		e.add(Warn, "metrics", e.Status.MetricsError, "free the port, or change metrics_listen and restart; srpd keeps trying")
	}
	for _, p := range e.Status.Discovery {
		if p.LastError != "" {
			e.add(Warn, "discovery", p.Port+": "+p.LastError, `"srpd discover" shows what the subnet answers`)
		}
	}
}

func (e *exam) device(d control.Device) {
	name := d.Label()
	if preempted := e.reservation(d); !preempted && d.State != control.DeviceUp {
		// A lost path has already failed its target's check, unless it was taken down on purpose.
		e.add(failIf(d.State != control.DeviceDegraded), "device", strings.TrimSuffix(fmt.Sprintf("%s is %s: %s", name, d.State, d.Reason), ": "),
			`"srpd list" shows the state of each of its paths`)
	}
	if d.Lost {
		e.add(Fail, "device", fmt.Sprintf("%s may have lost writes, so its flushes fail: %s", name, d.LossReason),
			fmt.Sprintf(`check what is on it, then "srpd acknowledge %s"`, d.ID))
	}
	if d.Twin != "" {
		e.add(Warn, "device", name+" has the same name as another disk", d.Twin)
	}
	if d.Conflicts != "" {
		e.add(Warn, "device", fmt.Sprintf("the targets of %s disagree, so the safer settings hold: %s", name, d.Conflicts),
			"give them the same settings, or list their paths under one target")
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
		case control.PathUnused:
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
		detail := strings.TrimSuffix(fmt.Sprintf("LUN %d on %s is %s: %s", l.LUN, p.Name, l.State, l.Reason), ": ")
		switch initiator.PathState(l.State) {
		case initiator.PathRefused, initiator.PathMissing:
			e.add(Fail, "path", detail, `restore the target's LUN mapping; if the change is meant, "srpd detach" the old device and "srpd rescan"`)
		case initiator.PathUnconfirmed:
			e.add(Warn, "path", fmt.Sprintf("LUN %d on %s is unconfirmed, and has no device", l.LUN, p.Name), l.Reason)
		case initiator.PathResting:
			e.add(Warn, "path", detail, "check that controller's backend; srpd uses the path again when it works")
		default:
		}
	}
}
