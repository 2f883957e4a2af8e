package path

// A target with explicit ALUA leaves it to its hosts to make a port group active. That may make another
// group standby, for every host. So a host does it only if it has no active path, and never to take a
// LUN back: two hosts that each reach one port would pull it to and fro.

import (
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/inspect"
	"srpd/initiator/internal/scsi"
)

const (
	// A target that also fails over by itself gets failoverWait to do so. At a cold start, the session
	// of the active port gets coldStartWait to log in.
	failoverWait  = 2 * time.Second
	coldStartWait = 5 * time.Second
)

type activation struct {
	// neededSince is zero unless the path could be made active, and should be.
	neededSince time.Duration
	// yielded says that its port group has been made standby under this host, or has been asked once to
	// become active. That lasts until a path is up, a new login, or a rescan.
	yielded bool
}

const reasonYielded = "; another host may need it so, and 'srpd rescan' makes it active if no other path is"

func (p *Path) activatable() bool {
	return p.state == NotReady && p.info.Access == inspect.Standby && p.info.Inquiry.ExplicitALUA && p.info.Designators.HasPortGroup
}

func (p *Path) needsActivating() bool {
	g := p.group
	switch {
	case !p.activatable() || p.activation.yielded || p.standing == Unknown || p.Session.Stopping():
		return false
	case g == nil:
		return !p.table.registry.HasNamesake(p)
	}
	return (!g.served || g.owner.InDemand()) &&
		!g.Any(func(o *Path) bool {
			return o.Live() || o.activation.yielded || o.state == NotReady && o.info.Access == inspect.Transitioning
		})
}

func (p *Path) tickActivation(now time.Duration) {
	a, wait := &p.activation, coldStartWait
	if g := p.group; g != nil && g.served {
		wait = failoverWait
		a.yielded = a.yielded && !g.Any(func(o *Path) bool { return o.state == Up })
	}
	switch {
	case !p.needsActivating():
		a.neededSince = 0
	case a.neededSince == 0:
		a.neededSince = now
	case now-a.neededSince >= wait:
		p.activate()
	}
}

func (p *Path) activate() {
	p.activation = activation{yielded: true}
	p.Logf(env.Warn, "no path to LUN %v is active, so this one's port group is made so", p.LUN)
	cdb, data := scsi.ActivatePortGroup(p.info.Designators.PortGroup)
	p.Tell(cdb, data, p.activatable, func(r scsi.Result) {
		if r.Action() != scsi.Done {
			p.Logf(env.Warn, "SET TARGET PORT GROUPS failed for LUN %v: %v", p.LUN, r)
			p.activation.yielded = r.Definite()
		}
		p.inspect(inspect.Thorough)
	})
}
