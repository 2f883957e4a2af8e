package verbs

// Given no local port, the kernel takes the first that has the target's subnet prefix, and tries no
// other. Separate fabrics usually share the prefix fe80::, so the choice is made here.

import (
	"context"
	"errors"
	"slices"
	"sync"

	"srpd/transport"
	"srpd/transport/ports"
)

// A portChooser remembers the local port by which each native address last let us in.
type portChooser struct {
	mu     sync.Mutex
	worked map[transport.Address]transport.GUID
}

// dial calls try with each candidate port filled in, until one connects. If none does, it returns the
// most telling failure.
//
// The initiator's port ID follows the local port, and the target's ACLs and reservations follow that
// ID. So a port that has worked is left only when it has no route to the target.
func (p *portChooser) dial(ctx context.Context, a transport.Address, sysfs ports.Sysfs,
	try func(transport.Address) (transport.Endpoint, error),
) (local transport.Endpoint, err error) {
	if !a.Native() || !a.AnyPort() {
		return try(a)
	}
	key := transport.Address{DGID: a.DGID, ServiceID: a.ServiceID}
	p.mu.Lock()
	known := p.worked[key]
	p.mu.Unlock()

	candidates := activePorts(sysfs, known)
	if len(candidates) == 0 {
		return try(a) // Which says what the host lacks.
	}
	for _, port := range candidates {
		a.Port, a.PortGUID = port.Port, port.GID.GUID()
		from, failure := try(a)
		if failure == nil {
			p.remember(key, a.PortGUID)
			return from, nil
		}
		if err == nil || progress(failure) > progress(err) {
			local, err = from, failure
		}
		if ctx.Err() != nil || a.PortGUID == known && !errors.Is(failure, transport.ErrNoRoute) {
			break
		}
	}
	return local, err
}

func (p *portChooser) remember(key transport.Address, port transport.GUID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.worked == nil {
		p.worked = map[transport.Address]transport.GUID{}
	}
	p.worked[key] = port
}

// activePorts lists the active InfiniBand ports, with first at the head if it is one of them.
func activePorts(sysfs ports.Sysfs, first transport.GUID) (active []ports.Port) {
	for _, p := range sysfs.List() {
		switch {
		case !p.InfiniBand || !p.Active():
		case p.GID.GUID() == first:
			active = slices.Insert(active, 0, p)
		default:
			active = append(active, p)
		}
	}
	return active
}

// progress ranks failures by how far the attempt came.
func progress(err error) int {
	var reject *transport.RejectError
	switch {
	case errors.As(err, &reject):
		return 2
	case errors.Is(err, transport.ErrNoRoute):
		return 0
	}
	return 1
}
