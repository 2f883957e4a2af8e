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
	worked map[transport.Address]transport.PortName
}

// dial calls try with each candidate port filled in, until one connects. If none does, it returns the
// most telling failure.
//
// The initiator's port ID follows the local port, and the target's ACLs and reservations follow that
// ID. So a port that has worked is left only when it has no route to the target.
func (p *portChooser) dial(ctx context.Context, a transport.Address, sysfs ports.Sysfs,
	try func(transport.Address) (transport.Endpoint, error),
) (local transport.Endpoint, err error) {
	if !a.Native() || a.Port != (transport.PortName{}) {
		return try(a)
	}
	key := transport.Address{DGID: a.DGID, PKey: a.PKey, ServiceID: a.ServiceID}
	p.mu.Lock()
	known := p.worked[key]
	p.mu.Unlock()

	names := activePorts(sysfs, known)
	if len(names) == 0 {
		return try(a) // Which says what the host lacks.
	}
	for _, a.Port = range names {
		from, failure := try(a)
		if failure == nil {
			p.remember(key, a.Port)
			return from, nil
		}
		if err == nil || progress(failure) > progress(err) {
			local, err = from, failure
		}
		if ctx.Err() != nil || a.Port == known && !errors.Is(failure, transport.ErrNoRoute) {
			break
		}
	}
	return local, err
}

func (p *portChooser) remember(key transport.Address, port transport.PortName) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.worked == nil {
		p.worked = map[transport.Address]transport.PortName{}
	}
	p.worked[key] = port
}

// activePorts lists the active InfiniBand ports, with first at the head if it is one of them.
func activePorts(sysfs ports.Sysfs, first transport.PortName) (names []transport.PortName) {
	for _, p := range sysfs.List() {
		switch {
		case !p.InfiniBand || !p.Active():
		case p.Port == first:
			names = slices.Insert(names, 0, first)
		default:
			names = append(names, p.Port)
		}
	}
	return names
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
