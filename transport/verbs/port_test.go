package verbs

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"srpd/transport"
)

func TestNativeLoginChoosesItsPort(t *testing.T) {
	sysfs := sysfsWith(t, "InfiniBand", "4: ACTIVE")
	addPort(t, sysfs, "hca1", "InfiniBand", "1: DOWN")
	addPort(t, sysfs, "hca2", "Ethernet", "4: ACTIVE")
	addPort(t, sysfs, "hca3", "InfiniBand", "4: ACTIVE")
	addPort(t, sysfs, "hca4", "InfiniBand", "4: ACTIVE")
	anyPort := native
	anyPort.Port = transport.PortName{}
	other := anyPort
	other.DGID[15]++
	noRoute, silent, refused := transport.ErrNoRoute, transport.ErrTimeout, &transport.RejectError{}

	type failures = map[string]error
	var chooser portChooser
	for _, step := range []struct {
		name     string
		address  transport.Address
		failures failures
		tried    string
		from     string
		err      error
	}{
		{"none works", anyPort, failures{"hca0": silent, "hca3": refused, "hca4": noRoute}, "[hca0 hca3 hca4]", "hca3", refused},
		{"the last works", anyPort, failures{"hca0": noRoute, "hca3": refused}, "[hca0 hca3 hca4]", "hca4", nil},
		{"it is kept", anyPort, nil, "[hca4]", "hca4", nil},
		{"while the target restarts", anyPort, failures{"hca4": refused}, "[hca4]", "hca4", refused},
		{"and while it is silent", anyPort, failures{"hca4": silent}, "[hca4]", "hca4", silent},
		{"another target starts afresh", other, nil, "[hca0]", "hca0", nil},
		{"a named port is the only one", native, failures{"hca0": noRoute}, "[hca0]", "hca0", noRoute},
		{"the cable has moved", anyPort, failures{"hca4": noRoute, "hca0": noRoute}, "[hca4 hca0 hca3]", "hca3", nil},
		{"the new port is kept", anyPort, nil, "[hca3]", "hca3", nil},
	} {
		var tried []string
		local, err := chooser.dial(t.Context(), step.address, sysfs, func(a transport.Address) (transport.Endpoint, error) {
			tried = append(tried, a.Port.Device)
			return transport.Endpoint{Port: a.Port}, step.failures[a.Port.Device]
		})
		if fmt.Sprint(tried) != step.tried || local.Port.Device != step.from || !errors.Is(err, step.err) {
			t.Errorf("%s: tried %v, and ended on %s with %v", step.name, tried, local.Port, err)
		}
	}

	ctx, cancel := context.WithCancel(t.Context())
	tries := 0
	_, err := new(portChooser).dial(ctx, anyPort, sysfs, func(transport.Address) (transport.Endpoint, error) {
		tries++
		cancel()
		return transport.Endpoint{}, noRoute
	})
	if tries != 1 || err == nil {
		t.Errorf("a closed connection tried %d ports, and ended with %v", tries, err)
	}
}
