package initiator_test

// Which LUNs of one name are one disk.

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// twinOf makes another target, whose LUN 0 has the same names and bytes as the bed's.
func (b *bed) twinOf() (*sim.Target, *sim.LUN) {
	target, twin := b.fabric.AddTarget(b.setup.target), b.fabric.Clone(b.lun)
	target.Map(0, twin)
	return target, twin
}

func (b *bed) join(target *sim.Target, port int) *initiator.Session {
	s := b.in.Connect(target.Spec(port), b.settings)
	b.sessions = append(b.sessions, s)
	b.scan(s)
	return s
}

func withData(t *testing.T, s setup) *bed {
	b := newBed(t, s)
	b.lun.Poke(fill(4*mib, 1), 0)
	b.login()
	return b
}

func isPage(c sim.Command, page byte) bool {
	return c.Op == sim.OpInquiry && c.CDB[1] == 1 && c.CDB[2] == page
}

// asAnArray gives a target's LUNs a maker's name and NAA, and the serial of the controller.
func asAnArray(target *sim.Target, serial byte) {
	target.Intercept = func(c sim.Command) (f sim.Fault) {
		if isPage(c, 0x80) {
			f.Data = func([]byte) []byte { return []byte{0, 0x80, 0, 2, 'S', serial} }
		} else if c.Op == sim.OpInquiry {
			f.Data = func(data []byte) []byte {
				return bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("LIO-ORG"), []byte("ARRAYCO")), []byte{0x60, 0x01, 0x40}, []byte{0x60, 0x0a, 0x09})
			}
		}
		return f
	}
}

func TestSecondHeadJoinsOnlyIfSomethingVouches(t *testing.T) {
	for name, test := range map[string]struct {
		before, after func(*bed, *sim.Target)
		joins         bool
	}{
		"nothing":        {},
		"a target name":  {before: func(b *bed, _ *sim.Target) { b.settings.TargetName = "pair" }, joins: true},
		"a vendor's NAA": {before: func(b *bed, head *sim.Target) { asAnArray(b.target, 'a'); asAnArray(head, 'b') }, joins: true},
		"the operator":   {after: func(b *bed, _ *sim.Target) { equal(b.t, "error", b.disk.Accept(nil, 0), nil) }, joins: true},
		"equal data":     {after: func(b *bed, _ *sim.Target) { b.ok(b.write(0, 4*kib, 5)); b.sessions[1].Rescan(true) }},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{lun: cached})
			head := b.fabric.AddTarget(twoPorts)
			head.Map(3, b.lun)
			if test.before != nil {
				test.before(b, head)
			}
			b.login()
			b.join(head, 0)
			b.join(head, 1)
			if test.after != nil {
				test.after(b, head)
			}
			b.Run(10 * time.Second)
			equal(t, "disks", len(b.in.Disks()), 1)
			b.target.Stop()
			w := b.write(0, 512, 2)
			b.Run(10 * time.Second)
			equal(t, "written by the other head", w.done && w.err == nil, test.joins)
			for _, p := range []initiator.PathStatus{b.path(1), b.path(2)} {
				equal(t, "unconfirmed", p.State == initiator.PathUnconfirmed && p.Namesakes[0] == b.disk.Info().ID, !test.joins)
			}
		})
	}
}

func TestCloneIsNeverTouched(t *testing.T) {
	for name, history := range map[string]func(*bed){
		"the disk is away":      func(b *bed) { b.target.Stop() },
		"the disk is unmapped":  func(b *bed) { b.target.Map(0, nil) },
		"the disk fails writes": func(b *bed) { b.lun.Damage(0, 512, sim.Unwritable) },
		"nobody has it open":    func(b *bed) { b.inUse = false; b.target.Map(0, nil) },
		"it is closed":          func(b *bed) { b.disk.Close(); b.sessions[0].Close(nothing) },
	} {
		for _, where := range []string{"another target", "another number"} {
			t.Run(name+"/"+where, func(t *testing.T) {
				b := withData(t, setup{settings: initiator.Settings{TargetName: "mine"}})
				other, twin := b.twinOf()
				if where == "another target" {
					b.settings = initiator.Settings{ReadOnly: true}
					b.join(other, 0)
				} else {
					b.target.Map(1, twin)
				}
				b.Run(10 * time.Second)
				b.ok(b.write(mib, 512, 2))
				history(b)
				b.write(0, 512, 2)
				b.Run(time.Minute)
				for _, s := range b.sessions {
					s.Rescan(true)
				}
				b.Run(time.Minute)
				untouched(t, twin)
			})
		}
	}
}

func TestOperatorNamesTheLUNIfSeveralWait(t *testing.T) {
	b := loggedIn(t, setup{})
	other, twin := b.twinOf()
	other.Map(1, b.lun)
	s := b.join(other, 0)
	equal(t, "with no name", b.disk.Accept(nil, 0), initiator.ErrSeveralWait)
	equal(t, "error", b.disk.Accept(s, 1), nil)
	b.Run(time.Second)
	mentions(t, b.disk.Accept(s, 0).Error(), "never merged")
	b.target.Stop()
	b.succeed(5*time.Second, b.write(0, 512, 1))
	untouched(t, twin)
}

func TestTwinsKeepTheirIDsWhateverTheOrderOfLogins(t *testing.T) {
	b := loggedIn(t, setup{})
	other := b.fabric.AddTarget(twoPorts)
	lun := b.fabric.Clone(b.lun)
	other.Map(0, lun)
	first := b.join(other, 0)
	_, err := b.sessions[0].Separate(0)
	equal(t, "of a LUN that has a disk", err, initiator.ErrNotUnconfirmed)
	twin, err := first.Separate(0)
	equal(t, "error", err, nil)
	ids := [2]initiator.DiskID{b.disk.Info().ID, twin.Info().ID}

	b.join(other, 1) // The twin moves to its other port.
	first.Close(nothing)
	b.Run(time.Second)
	b.ok(start(twin, initiator.OpWrite, 0, 512, 3, false))
	equal(t, "blocks", [2]byte{firstByte(b.lun, 0), firstByte(lun, 0)}, [2]byte{0, 3})

	b.options.Twins = b.in.Twins()
	b.shutDown()
	b.in, b.sessions = initiator.New(b.Clock, b.fabric, b.options), nil
	b.join(other, 1)
	b.join(b.target, 0)
	equal(t, "IDs", [2]initiator.DiskID{b.path(1).Disk.Info().ID, b.path(0).Disk.Info().ID}, ids)
}

func TestUnconfirmedLUNStaysSoAcrossARestart(t *testing.T) {
	b := loggedIn(t, setup{})
	twin := b.fabric.Clone(b.lun)
	b.target.Map(1, twin)
	b.Run(10 * time.Second)
	b.inUse = false
	b.restart(func() { b.target.Map(0, nil) })
	b.Run(time.Minute)
	untouched(t, twin)
}

func TestMovedLUNIsFollowedOnlyIfNobodyHasItOpen(t *testing.T) {
	for _, open := range []bool{false, true} {
		b := withData(t, setup{target: twoPorts})
		b.inUse = open
		rolledBack := b.fabric.Clone(b.lun)
		rolledBack.Poke(fill(4*mib, 2), 0)
		b.target.Map(0, nil)
		b.target.Map(1, rolledBack)
		b.Run(15 * time.Second)
		equal(t, "disks", len(b.in.Disks()), 1)
		if open {
			r := b.read(0, 512)
			b.held(time.Minute, r)
			equal(t, "error", b.disk.Accept(nil, 0), nil)
			b.ok(r)
		}
		b.wantRead(0, 512, 2)
		for _, p := range b.disk.Status().Paths {
			equal(t, "the path is up at the new number", p.LUN == 1 && p.State == initiator.PathUp, true)
		}
	}
}

func TestUnmappedLUNFailsAtOnceOnlyIfNobodyHadItOpen(t *testing.T) {
	for _, open := range []bool{false, true} {
		b := loggedIn(t, setup{})
		b.inUse = open
		b.target.Map(0, nil)
		b.Run(6 * time.Second)
		b.inUse = true
		r := b.read(0, 512)
		b.Run(time.Minute)
		equal(t, "the read has failed", errors.Is(r.err, initiator.ErrGone), !open)
		b.target.Map(0, b.lun)
		b.Run(2 * time.Second)
		b.ok(b.read(0, 512))
	}
}

func TestOtherDataUnderTheDisksNameIsVetoed(t *testing.T) {
	for name, test := range map[string]struct {
		lun  sim.LUNConfig
		swap func(*bed, func())
	}{
		"in an outage":       {swap: func(b *bed, swap func()) { b.target.Restart(); swap() }},
		"during a kill":      {swap: (*bed).restart},
		"a LUN with no name": {lun: sim.LUNConfig{NoIdentity: true}, swap: func(b *bed, swap func()) { b.target.Restart(); swap() }},
		"after an unmapping": {swap: func(b *bed, swap func()) { b.target.Map(0, nil); b.Run(6 * time.Second); swap() }},
	} {
		for _, written := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				test.lun.WriteCache = true
				b := newBed(t, setup{lun: test.lun, settings: exclusive})
				if !written {
					b.lun.Poke(fill(4*mib, 1), 0)
				}
				if b.login(); written {
					for i := range int64(4) {
						b.ok(b.write(i*mib+300*kib, 4*kib, 1))
					}
					b.Run(3 * time.Second)
				}
				other := b.fabric.NewLUN(b.lun.Config())
				other.Poke(fill(4*mib, 2), 0)
				b.ok(b.write(8*kib, 512, 3))
				test.swap(b, func() { b.target.Map(0, other) })
				w := b.write(0, 512, 3)
				b.held(time.Minute, w)
				equal(t, "writes and resets", other.Writes+other.Resets, 0)
				mentions(t, b.disk.Status().Reason, "srpd accept")
				if written {
					b.target.Map(0, b.lun)
				} else {
					equal(t, "error", b.disk.Accept(nil, 0), nil)
				}
				b.succeed(2*time.Second, w)
			})
		}
	}
}

func TestHonestFailoverIsNeverVetoed(t *testing.T) {
	rewrite := func(b *bed, op initiator.Op) { b.ok(start(b.disk, op, 0, 4*mib, 7, false)) }
	for name, history := range map[string]func(*bed){
		"a peer's write":                (*bed).peerWrites,
		"a peer that replaced it all":   func(b *bed) { b.lun.Poke(fill(4*mib, 9), 0); b.Run(time.Minute) },
		"this host's write of it all":   func(b *bed) { rewrite(b, initiator.OpWrite) },
		"the same, and a kill":          func(b *bed) { rewrite(b, initiator.OpWrite); b.restart(nothing) },
		"a trim":                        func(b *bed) { rewrite(b, initiator.OpTrim) },
		"a reboot":                      func(b *bed) { b.takeOver(initiator.Leftovers{}, func() { b.lun.Poke(fill(4*mib, 9), 0) }) },
		"a device that nobody has open": func(b *bed) { b.inUse = false; b.lun.Poke(fill(4*mib, 9), 0) },
		"a block that cannot be read":   func(b *bed) { b.lun.Poke(fill(4*mib, 9), 0); b.lun.Damage(2*mib, 512, sim.Unreadable) },
		"kept writes that the cache loses": func(b *bed) {
			b.sessions[0].Configure(exclusive)
			b.sessions[1].Configure(exclusive)
			rewrite(b, initiator.OpWrite)
			b.target.Restart()
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := withData(t, setup{target: withALUA, lun: thin})
			b.port(1).SetAccess(sim.Standby)
			b.Run(time.Minute)
			history(b)
			b.port(0).SetAccess(sim.Standby)
			b.port(1).SetAccess(sim.Optimized)
			b.succeed(5*time.Second, b.read(mib, 512))
		})
	}
}

func TestBusyPeerSplitsNoLUN(t *testing.T) {
	b := newBed(t, setup{target: twoPorts})
	b.lun.Poke(fill(4*mib, 1), 0)
	version := byte(0)
	b.fault = func(c sim.Command) sim.Fault {
		if c.Op.IsRead() {
			version++
			b.lun.Poke(fill(4*kib, version), 0)
		}
		return sim.Fault{}
	}
	b.login()
	for range 20 {
		b.port(1).Disconnect()
		b.Run(5 * time.Second)
		equal(t, "path", b.path(1).State == initiator.PathUp && b.path(1).Disk == b.disk, true)
	}
}

func TestNewProductStringIsNoNewName(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Change(func(c *sim.LUNConfig) { c.Model = "rebranded" })
	b.target.Restart()
	b.ok(b.write(512, 512, 2))
	b.sessions[0].Rescan(true)
	b.Run(time.Second)
	equal(t, "disks", len(b.in.Disks()), 1)
}

func TestRefusalNamesTheChangeAndTheOperatorCanOverrule(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "aa"}})
	equal(t, "with nothing refused", b.disk.Accept(nil, 0), initiator.ErrNothingToAccept)
	b.lun.Change(func(c *sim.LUNConfig) { c.Serial = "bb" })
	b.target.Restart()
	w := b.write(0, 512, 1)
	b.Run(time.Second)
	b.sessions[0].Rescan(false)
	b.held(time.Minute, w)
	equal(t, "disks", len(b.in.Disks()), 1)
	mentions(t, b.path(0).Reason, `serial "bb", was "aa"`, "srpd accept")
	equal(t, "error", b.disk.Accept(nil, 0), nil)
	b.ok(w)
	b.restart(nothing)
	b.ok(b.write(0, 512, 1))
}

func TestNamesOfTwoLUNsAreNeverMixed(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "lun-1"}, settings: initiator.Settings{CommandTimeout: time.Second}})
	dropped := false
	b.fault = func(c sim.Command) (f sim.Fault) {
		f.Drop = isPage(c, 0x83) && !dropped
		dropped = dropped || f.Drop
		return f
	}
	b.port(0).Cut()
	w := b.write(0, 512, 1)
	b.within(time.Second, "the serial has been read", func() bool { return dropped })
	stranger := b.target.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib, Serial: "lun-10"})
	b.held(time.Minute, w)
	untouched(t, stranger)
}

func TestAWriteOfUnknownOutcomeIsNotSampledBeforeItIsStored(t *testing.T) {
	b := loggedIn(t, setup{lun: cached})
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Drop: true})
	b.write(0, 4*mib, 1)
	b.Run(10 * ms)
	b.fault = nil
	b.restart(nothing)
	b.Run(5 * time.Second)
	b.target.PowerOff()
	b.target.Start()
	b.succeed(10*time.Second, b.read(mib, 512))
}
