package nbddev

import (
	"testing"
	"time"

	"srpd/initiator"
)

func TestNextAction(t *testing.T) {
	type change func(*situation)
	state := func(st initiator.DiskState) change { return func(s *situation) { s.disk.state = st } }
	held := func(d time.Duration) change {
		return func(s *situation) { s.disk.state, s.heldFor = initiator.DiskHolding, d }
	}
	request := func(age time.Duration) change { return func(s *situation) { s.socket.oldestRequest = age } }
	socketAge := func(age time.Duration) change { return func(s *situation) { s.socket.age = age } }
	var (
		noSocket   change = func(s *situation) { s.socket = socketState{} }
		parked     change = func(s *situation) { s.kernel.parked = true }
		stopped    change = func(s *situation) { s.stopped = true }
		unreported change = func(s *situation) { s.unreported = true }
		disowned   change = func(s *situation) { s.disowned = true }
		grown      change = func(s *situation) { s.disk.info.SizeBytes *= 2 }
	)
	outage, failing := held(parkAfter), state(initiator.DiskFailing)

	for _, c := range []struct {
		name    string
		changes []change
		want    action
	}{
		{"all is well", nil, rest},
		{"the socket died", []change{noSocket}, reconnect},
		{"the socket died in an outage", []change{noSocket, outage}, reconnect},
		{"another program disconnected it", []change{noSocket, disowned}, replace},
		{"a device that is being removed is not replaced", []change{noSocket, disowned, stopped}, rest},
		{"a stopped device is not revived", []change{noSocket, stopped}, rest},
		{"a stopped device is not parked", []change{outage, request(1), stopped}, rest},
		{"a closed disk is not revived", []change{noSocket, state(initiator.DiskClosed)}, rest},

		{"a brief outage", []change{held(parkAfter - 1), request(1)}, wait},
		{"an outage with a request", []change{outage, request(1)}, park},
		{"an outage with no request", []change{outage}, wait},
		{"a failing disk answers its requests", []change{outage, request(1), failing}, rest},
		{"an unreported failure must be answered", []change{outage, request(1), unreported}, wait},
		{"an old unreported failure", []change{outage, request(1), unreported, socketAge(reparkAfter + 1)}, park},

		{"parked only once", []change{parked, outage, request(1)}, wait},
		{"parked through the outage", []change{parked, outage, noSocket}, wait},
		{"parked until the old requests end", []change{parked, request(1)}, wait},
		{"parked and grown", []change{parked, grown}, wait},
		{"unparked after the outage", []change{parked, noSocket}, reconnect},
		{"unparked to fail its requests", []change{parked, noSocket, failing}, reconnect},

		{"grew", []change{grown, request(promptWithin - 1), socketAge(resizeAfter)}, grow},
		{"grew with a slow request", []change{grown, request(promptWithin)}, wait},
		{"grew while requests may be resent", []change{grown, socketAge(resizeAfter - 1)}, wait},
		{"grew in an outage", []change{grown, outage}, wait},
		{"grew while failing", []change{grown, failing}, wait},
		{"grew with no socket", []change{grown, noSocket}, reconnect},
	} {
		s := situation{
			disk:   diskView{initiator.Info{SizeBytes: 1 << 20}, initiator.DiskServing},
			socket: socketState{connected: true, age: time.Minute},
			kernel: kernelState{sizeBytes: 1 << 20},
		}
		for _, apply := range c.changes {
			apply(&s)
		}
		if got := s.next(); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}
