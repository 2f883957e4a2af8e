package initiator_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
	"srpd/transport"
)

// firstLogin returns what a user who asked for the login would be told.
func (b *bed) firstLogin(spec initiator.Target) (err error) {
	b.t.Helper()
	over := false
	s := b.in.Connect(spec, b.settings)
	b.sessions = append(b.sessions, s)
	s.AwaitLogin(func(outcome error) { over, err = true, outcome })
	b.within(40*time.Second, "the login has an outcome", func() bool { return over })
	return err
}

func TestLoginByIPAndByServiceID(t *testing.T) {
	b := newBed(t, setup{target: twoPorts})
	for port, spec := range []initiator.Target{b.target.Spec(0), b.target.NativeSpec(1)} {
		spec.InitiatorExt = 0x110000eeffc00002
		equal(t, "outcome", b.firstLogin(spec), nil)
		login := b.port(port).LastLogin
		equal(t, "initiator port", login.Initiator.String(), fmt.Sprint("110000eeffc000020200c0ffee00002", 1+port))
		equal(t, "request", fmt.Sprint(login.IUBytes, login.ImmediateOffset, login.MultiChannel), "276 0 false")
	}
}

func TestPortIDsOfOldTargets(t *testing.T) {
	local := transport.Endpoint{GID: transport.NewGID(0xfe80<<48, 0xa1), NodeGUID: 0xa0}
	old := initiator.Target{IDExt: 1, IOCGUID: 2, InitiatorExt: 3, OldIOClass: true}
	equal(t, "target", old.TargetID().String(), "00000000000000020000000000000001")
	equal(t, "initiator", old.InitiatorID(local).String(), "00000000000000a10000000000000003")
	topspin := initiator.Target{IOCGUID: 0x0005ad0000000001, InitiatorExt: 3}
	equal(t, "initiator", topspin.InitiatorID(local).String(), "000000000000000000000000000000a0")
}

func TestIUSizeFitsEveryTarget(t *testing.T) {
	for name, test := range map[string]struct {
		setup
		iuBytes int
	}{
		"LIO":        {setup{}, 276},
		"illumos":    {setup{target: sim.TargetConfig{Kind: sim.Illumos}}, 276},
		"tiny":       {setup{target: sim.TargetConfig{MaxIUBytes: 300}}, 276},
		"the user's": {setup{spec: func(t *initiator.Target) { t.MaxIUBytes = 64 }}, 64},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, test.setup)
			equal(t, "IU", b.port(0).LastLogin.IUBytes, test.iuBytes)
			b.ok(b.write(0, 512, 1))
			b.wantMedium(0, 512, 1)
		})
	}
}

func TestEveryRefusalIsPutIntoWords(t *testing.T) {
	cm := func(reason transport.RejectReason) error { return &transport.RejectError{Reason: reason} }
	for words, refusal := range map[string]error{
		"see the target's log":                   sim.RejectNoReason.Err(),
		"enable the target port":                 sim.RejectNoResources.Err(),
		"max_it_iu_size":                         sim.RejectIUTooLarge.Err(),
		"id_ext and ioc_guid":                    sim.RejectWrongTarget.Err(),
		"data descriptors":                       sim.RejectDescriptorFormat.Err(),
		"initiator_ext":                          sim.RejectMultiChannel.Err(),
		"add the name 0x00000000000000000200c0f": sim.RejectNoACL.Err(),
		"0x7777":                                 sim.LoginReject(0x7777).Err(),
		"rdma_cm_port":                           cm(transport.RejectNoListener),
		"earlier connection":                     cm(transport.RejectStale),
		"redirects":                              cm(transport.RejectRedirectPort),
		"CM reason 28":                           cm(transport.RejectByConsumer),
		"CM reason 3":                            cm(3),
	} {
		t.Run(words, func(t *testing.T) {
			b := newBed(t, setup{})
			b.target.Admit = func(*sim.Port, sim.Login) error { return refusal }
			err := b.firstLogin(b.target.Spec(0))
			login := b.port(0).LastLogin
			mentions(t, fmt.Sprint(err), words, login.Initiator.String(), login.Target.String())
			equal(t, "wraps the reject", errors.Is(err, refusal), true)
			equal(t, "at once", b.Now() < 2*time.Second, words != "earlier connection")
		})
	}
}

func TestLoginFailuresKeepTheirCause(t *testing.T) {
	for cause, arrange := range map[error]func(*bed){
		transport.ErrNoDevice: func(b *bed) { b.fabric.NoDevice = true },
		transport.ErrNoRoute:  func(b *bed) { b.port(0).SetWire(sim.Unplugged) },
		transport.ErrTimeout:  func(b *bed) { b.port(0).SetWire(sim.Silent) },
		transport.ErrMemlock:  func(b *bed) { b.fabric.MemlockBytes = 64 * kib },
	} {
		b := newBed(t, setup{})
		arrange(b)
		if err := b.firstLogin(b.target.Spec(0)); !errors.Is(err, cause) {
			t.Errorf("got %v, want %v", err, cause)
		}
	}
}

func TestSharedIdentityEvictsNobody(t *testing.T) {
	b := loggedIn(t, setup{})
	other := initiator.New(b.Clock, b.fabric, initiator.Options{Shared: func(initiator.Target, transport.Endpoint) bool { return true }})
	s := other.Connect(b.target.Spec(0), initiator.Settings{})
	b.Run(time.Minute)
	equal(t, "reconnects", b.sessions[0].Status().Reconnects+s.Status().Reconnects, 0)
	equal(t, "channels", b.port(0).Channels(), 2)
	other.Close(func() {})
}

func TestFirstLoginSitsOutStaleRejectsAndMissingRoutes(t *testing.T) {
	b := newBed(t, setup{})
	b.port(0).SetWire(sim.Unplugged)
	b.After(15*time.Second, func() { b.port(0).SetWire(sim.Open) })
	stale := 3
	b.target.Admit = func(*sim.Port, sim.Login) error {
		if stale--; stale >= 0 {
			return &transport.RejectError{Reason: transport.RejectStale}
		}
		return nil
	}
	equal(t, "outcome", b.firstLogin(b.target.Spec(0)), nil)
}

func TestReconnectSitsOutEveryRefusal(t *testing.T) {
	b := loggedIn(t, setup{})
	refusals := []error{sim.RejectNoResources.Err(), transport.ErrTimeout, &transport.RejectError{Reason: transport.RejectNoListener}, sim.RejectNoACL.Err()}
	tries := 0
	b.target.Admit = func(*sim.Port, sim.Login) error {
		if tries++; tries < 12 {
			return refusals[tries%len(refusals)]
		}
		return nil
	}
	b.port(0).Disconnect()
	b.succeed(12*time.Second, b.write(0, 512, 1))
	equal(t, "reconnects", b.sessions[0].Status().Reconnects, 1)
}

func TestAdapterThatAppearsLater(t *testing.T) {
	b := newBed(t, setup{})
	b.fabric.NoDevice = true
	s := b.connect(0)
	b.Run(time.Minute)
	b.fabric.NoDevice = false
	equal(t, "state", b.scan(s)[0].State, initiator.PathUp)
}

func TestNoLUNsIsNoError(t *testing.T) {
	b := newBed(t, setup{})
	b.target.Map(0, nil)
	equal(t, "outcome", b.firstLogin(b.target.Spec(0)), nil)
	equal(t, "paths", len(b.sessions[0].Status().Paths), 0)
	b.addDisk(3, sim.LUNConfig{SizeBytes: mib})
}

func TestLogoutByTheTargetIsRiddenOut(t *testing.T) {
	b := loggedIn(t, setup{})
	b.port(0).Logout(4)
	b.ok(b.write(0, 512, 1))
	mentions(t, b.sessions[0].Status().Err.Error(), "another login")
}

func TestSessionsBetweenTheSamePortsDoNotEvictEachOther(t *testing.T) {
	b := newBed(t, setup{})
	b.in.Connect(b.target.Spec(0), b.settings)
	b.in.Connect(b.target.NativeSpec(0), b.settings)
	for range 3 {
		b.Run(5 * time.Second)
		logins := b.port(0).Logins
		b.Run(time.Minute)
		equal(t, "channels", b.port(0).Channels(), 2)
		equal(t, "logins", b.port(0).Logins, logins)
		b.target.Restart()
	}
}

// burst keeps the target busy, and returns the most commands that it had at once.
func (b *bed) burst() (most int) {
	b.t.Helper()
	b.fault = func(sim.Command) sim.Fault {
		most = max(most, b.target.Commands())
		return sim.Fault{Backend: ms}
	}
	var all []*io
	for i := range int64(500) {
		all = append(all, b.write(i*512, 512, 1))
	}
	b.succeed(2*time.Second, all...)
	return most
}

// The simulator itself checks that the last credit is kept.
func TestCreditsInAnyNumberAndAnyCarrier(t *testing.T) {
	for _, carrier := range []sim.CreditCarrier{sim.InResponse, sim.InCredReq} {
		for _, credits := range []int{2, 3, 16, 128, 5000} {
			b := loggedIn(t, setup{target: sim.TargetConfig{Credits: credits, CreditsIn: carrier}})
			if most := b.burst(); most < min(credits, 128)/2 || b.port(0).Logins != 1 {
				t.Errorf("%d credits: %d commands at once, %d logins", credits, most, b.port(0).Logins)
			}
		}
	}
}

func TestTheUsersQueueLimits(t *testing.T) {
	equal(t, "queue size", loggedIn(t, setup{spec: func(t *initiator.Target) { t.QueueSize = 5 }}).burst(), 5)
	equal(t, "per LUN", loggedIn(t, setup{spec: func(t *initiator.Target) { t.MaxPerLUN = 3 }}).burst(), 3)
}

func TestCreditStarvation(t *testing.T) {
	for lasts, logins := range map[time.Duration]int{10 * time.Second: 1, 40 * time.Second: 2} {
		b := loggedIn(t, setup{target: sim.TargetConfig{Credits: 8}})
		b.target.WithholdCredits(true)
		var all []*io
		for range 20 {
			all = append(all, b.read(0, 512))
		}
		b.held(lasts, all[19])
		b.target.WithholdCredits(false)
		b.ok(all...)
		equal(t, "logins", b.port(0).Logins, logins)
	}
}

func TestCreditsOfUnmatchedResponsesCount(t *testing.T) {
	b := loggedIn(t, setup{})
	before := b.sessions[0].Status().Credits
	b.port(0).Inject(append([]byte{0xc1, 0, 0, 0, 0, 0, 0, 3, 0xff}, make([]byte, 27)...))
	b.Run(ms)
	equal(t, "credits", b.sessions[0].Status().Credits, before+3)
}

func TestAsynchronousEventIsActedOn(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Change(func(c *sim.LUNConfig) { c.SizeBytes *= 2 })
	b.port(0).Notify(0, sim.SenseCapacityChanged)
	b.Run(100 * ms)
	equal(t, "size", b.disk.Info().SizeBytes, 8*mib)
}

func TestMalformedMessageCostsOnlyTheConnection(t *testing.T) {
	for name, mangle := range map[string]func([]byte) []byte{
		"empty":          func([]byte) []byte { return nil },
		"cut short":      func(iu []byte) []byte { return iu[:20] },
		"unknown opcode": func(iu []byte) []byte { iu[0] = 0xee; return iu },
		"sense overruns": func(iu []byte) []byte { iu[18], iu[28] = 2, 0xff; return iu },
		"oversized":      func(iu []byte) []byte { return append(iu, make([]byte, 4096)...) },
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{})
			b.failNext(1, sim.Op.IsWrite, sim.Fault{Response: mangle})
			b.ok(b.write(0, 512, 1))
			equal(t, "logins", b.port(0).Logins, 2)
			equal(t, "resets", b.lun.Resets, 1)
		})
	}
}

func TestCreditsCarriedByAsynchronousEvents(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Credits: 16, CreditsIn: sim.InAERReq}})
	equal(t, "commands at once", b.burst() >= 8, true)
}

func TestEndlessAsynchronousEventsDoNotMakeAnInspectionSpin(t *testing.T) {
	b := loggedIn(t, setup{})
	b.port(0).Latency = 100 * time.Microsecond
	b.fault = func(sim.Command) sim.Fault { b.port(0).Notify(0, sim.SenseModeChanged); return sim.Fault{} }
	b.Run(10 * time.Second)
	equal(t, "it backs off", len(b.seen) < 1000, true)
	b.fault = nil
	b.succeed(2*time.Second, b.read(0, 512))
}

func TestSiblingStaysOutWhereOnlyOneChannelIsAllowed(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Kind: sim.Illumos}})
	mentions(t, fmt.Sprint(b.firstLogin(b.target.NativeSpec(0))), "initiator_ext")
	b.Run(time.Minute)
	equal(t, "logins", b.port(0).Logins, 1)
	b.sessions[0].SetEnabled(false)
	b.succeed(5*time.Second, b.read(0, 512))
}

func TestEvictionsAreCountedUntilAConnectionLasts(t *testing.T) {
	b := loggedIn(t, setup{})
	for range 3 {
		b.port(0).Disconnect()
		b.Run(2 * time.Second)
	}
	equal(t, "evictions", b.sessions[0].Status().Evictions, 3)
	b.Run(time.Minute)
	equal(t, "evictions", b.sessions[0].Status().Evictions, 0)
}
