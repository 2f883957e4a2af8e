package daemon

// A native path follows the subnet without changing its name or its disks: it learns the GUID of its
// local port, and takes another partition when its own no longer leads to the target.

import (
	"fmt"
	"slices"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/transport"
	"srpd/transport/ports"
)

// withPortGUID adds the GUID of the local port that spec names, if that port is there.
func withPortGUID(spec initiator.Target, local []ports.Port) initiator.Target {
	for _, p := range local {
		if spec.Address.PortGUID == 0 && p.InfiniBand && p.Port == spec.Address.Port {
			spec.Address.PortGUID = p.GID.GUID()
		}
	}
	return spec
}

// followSubnet runs inside the gate.
func (r *reconciler) followSubnet() {
	local, found := r.subnet.LocalPorts(), r.subnet.Found()
	var news []string
	r.model.update(func(e *edit) { news = e.follow(local, found) })
	for _, line := range news {
		r.log.Info(line)
	}
}

func (e *edit) follow(local []ports.Port, found []discovery.Found) (news []string) {
	for _, p := range e.bySession {
		e.retune(p, withPortGUID(p.spec, local))
	}
	ways := map[*path][]discovery.Found{}
	for _, f := range found {
		if p := e.pathTo(f.Target); p != nil {
			ways[p] = append(ways[p], f)
		} else if p, spec := e.pathOfReplacedAdapter(f.Target, local); p != nil {
			e.retune(p, spec)
			news = append(news, fmt.Sprintf("%s: its adapter has been replaced, so it now leaves by %s", p.name, spec.Address.LocalPort()))
		}
	}
	for p, all := range ways {
		// A configured path has the partition that the file gives it.
		if p.stage != accepted || p.target.origin == control.OriginConfig {
			continue
		}
		if key, moved := newPartition(p.spec.Address.PKey, all, e.index.rules); moved {
			news = append(news, fmt.Sprintf("%s: P_Key %v no longer leads to the target, so it now uses %v", p.name, p.spec.Address.PKey, key))
			spec := p.spec
			spec.Address.PKey = key
			e.retune(p, spec)
		}
	}
	return news
}

// pathOfReplacedAdapter finds a path like the discovered one, from a port of the same name whose GUID has
// left this host. It also gives the spec with the new GUID.
func (m *model) pathOfReplacedAdapter(found initiator.Target, local []ports.Port) (*path, initiator.Target) {
	for _, p := range m.byFarEnd[farEndOf(found)] {
		spec := p.spec
		spec.Address.PortGUID = found.Address.PortGUID
		present := slices.ContainsFunc(local, func(l ports.Port) bool { return p.spec.Address.From(l.Endpoint) })
		if !present && spec.Address.Port == found.Address.Port && config.SamePath(spec, found) &&
			(p.target.origin != control.OriginConfig || m.configured(spec)) {
			return p, spec
		}
	}
	return nil, found
}

// newPartition gives one that the rules allow, if none of the ways to a target is in the current one.
func newPartition(current transport.PKey, ways []discovery.Found, rules discovery.Rules) (key transport.PKey, moved bool) {
	same := func(k transport.PKey) bool { return k.Partition() == current.Partition() }
	if slices.ContainsFunc(ways, func(f discovery.Found) bool {
		return same(f.Target.Address.PKey) || slices.ContainsFunc(f.OtherPKeys, same)
	}) {
		return current, false
	}
	for _, f := range ways {
		if spec, allowed := f.Allowed(rules); allowed {
			return spec.Address.PKey, true
		}
	}
	return current, false
}

// unused reports whether a path leads to a port on which its target does not serve this host. That is
// no fault, unless the config lists the path.
func (v view) unused(p *path) bool {
	return p.target.origin != control.OriginConfig && v.snapshot.Session(p.session).Unused
}
