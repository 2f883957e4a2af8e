package initiator_test

import (
	"fmt"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
	"srpd/transport"
)

func TestLoginReplacesItsOldChannelBesideASibling(t *testing.T) {
	for name, spec := range map[string]func(*sim.Target, int) initiator.Target{"native": (*sim.Target).NativeSpec, "by IP": (*sim.Target).Spec} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{target: twoPorts})
			b.port(1).Local = b.port(0).Local
			equal(t, "first", b.firstLogin(spec(b.target, 0)), nil)
			equal(t, "second", b.firstLogin(spec(b.target, 1)), nil)
			for range 3 {
				b.port(1).SetWire(sim.Unplugged)
				b.port(1).Cut()
				b.Run(5 * time.Second)
				b.port(1).SetWire(sim.Open)
				b.Run(10 * time.Second)
				equal(t, "a further channel", b.port(1).LastLogin.MultiChannel, false)
				equal(t, "channels", b.port(1).Channels(), 1)
			}
			equal(t, "logins of the sibling", b.port(0).Logins, 1)
		})
	}
}

// Some targets evict across their ports.
func TestSiblingThatWasEvictedIsSparedFromThenOn(t *testing.T) {
	b := newBed(t, setup{target: twoPorts})
	b.port(1).Local = b.port(0).Local
	b.target.Admit = func(p *sim.Port, l sim.Login) error {
		if !l.MultiChannel {
			b.port(1 - p.Index()).Disconnect()
		}
		return nil
	}
	equal(t, "first", b.firstLogin(b.target.NativeSpec(0)), nil)
	_ = b.firstLogin(b.target.NativeSpec(1))
	b.Run(10 * time.Second)
	logins := b.port(0).Logins
	b.port(1).Cut()
	b.Run(time.Minute)
	equal(t, "up", b.sessions[0].Up() && b.sessions[1].Up(), true)
	equal(t, "logins of the sibling", b.port(0).Logins, logins)
}

func TestUnusedTargetPortIsAskedRarely(t *testing.T) {
	b := newBed(t, setup{target: twoPorts})
	serving, refusals := 0, 0
	b.target.Admit = func(p *sim.Port, _ sim.Login) error {
		if p.Index() == serving {
			return nil
		}
		refusals++
		return sim.RejectNoResources.Err()
	}
	equal(t, "outcome", b.firstLogin(b.target.NativeSpec(0)), nil)
	mentions(t, fmt.Sprint(b.firstLogin(b.target.NativeSpec(1))), "not enabled")
	b.Run(10 * time.Second)
	equal(t, "unused", b.sessions[1].Status().Unused, true)
	refusals = 0
	b.Run(10 * time.Minute)
	if refusals < 9 || refusals > 10 {
		t.Errorf("%d refusals in ten minutes", refusals)
	}
	refusals = 0
	b.sessions[1].Rescan(true)
	b.Run(time.Second)
	equal(t, "refusals after a rescan", refusals, 1)

	serving = 1
	b.port(0).Disconnect()
	b.within(2*time.Second, "the other port takes over", b.sessions[1].Up)
	b.Run(time.Minute)
	equal(t, "a port that has served is unused", b.sessions[0].Status().Unused, false)
}

func TestIWARPHostsHaveIDsOfTheirOwn(t *testing.T) {
	local := transport.Endpoint{GID: transport.GID{0x02, 0x07, 0x43, 0xaa, 0xbb, 0xcc}}
	for want, target := range map[string]initiator.Target{
		"0000000000000000020743aabbcc0000": {},
		"00000000000000000000000000000000": {ZeroIDOnIWARP: true},
		"00000000000000050000000000000000": {InitiatorExt: 5},
	} {
		equal(t, "initiator", target.InitiatorID(local).String(), want)
	}
}
