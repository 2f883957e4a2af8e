package initiator_test

import (
	"bytes"
	"slices"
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

func TestTwinsNeverShareAWrite(t *testing.T) {
	for name, test := range map[string]struct {
		mine, theirs byte
		apartAtLogin bool
	}{"different": {1, 2, true}, "blank": {0, 0, false}, "cloned": {1, 1, false}} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{target: scst, lun: cached})
			b.lun.Poke(fill(4*mib, test.mine), 0)
			b.login()
			other := b.fabric.AddTarget(scst) // SCST's default serials are the same everywhere.
			twin := other.AddLUN(0, sim.LUNConfig{SizeBytes: 4 * mib, WriteCache: true})
			twin.Poke(fill(4*mib, test.theirs), 0)
			b.join(other, 0)
			equal(t, "apart at login", b.path(1).Disk != b.disk, test.apartAtLogin)
			var all []*io
			for i := range int64(100) {
				all = append(all, b.write(100*kib+i*4*kib, 4*kib, 7))
			}
			b.ok(all...)
			b.wantRead(100*kib, 400*kib, 7)
			b.Run(time.Second)
			equal(t, "the twin's writes", twin.Writes, 0)
			second := b.path(1).Disk
			if second == nil || second.Info().ID == b.disk.Info().ID || !second.Status().Twin || !b.disk.Status().Twin {
				t.Fatalf("%+v", b.path(1))
			}
			equal(t, "lines", b.logged("other data", initiator.TwinCure), 1)
			b.ok(start(second, initiator.OpWrite, 0, 512, 8, false))
			equal(t, "blocks", [2]byte{firstByte(b.lun, 0), firstByte(twin, 0)}, [2]byte{test.mine, 8})
		})
	}
}

func TestTwinsKeepTheirIDsWhateverTheOrderOfLogins(t *testing.T) {
	b := loggedIn(t, setup{})
	other := b.fabric.AddTarget(twoPorts)
	other.Map(0, b.fabric.Clone(b.lun))
	b.ok(b.write(0, 512, 1))
	first := b.join(other, 0)
	ids := [2]initiator.DiskID{b.disk.Info().ID, b.path(1).Disk.Info().ID}

	// The twin moves to its other port.
	twin := b.path(1).Disk
	b.ok(start(twin, initiator.OpWrite, 0, 512, 2, false))
	b.join(other, 1)
	first.Close(func() {})
	b.Run(time.Second)
	b.ok(start(twin, initiator.OpWrite, 0, 512, 3, false))

	b.options.Twins = b.in.Twins()
	b.shutDown()
	b.in, b.sessions = initiator.New(b.Clock, b.fabric, b.options), nil
	b.join(other, 1)
	b.join(b.target, 0)
	equal(t, "IDs", [2]initiator.DiskID{b.path(1).Disk.Info().ID, b.path(0).Disk.Info().ID}, ids)
}

func TestTwinCannotStandInForADiskThatIsAway(t *testing.T) {
	for name, history := range map[string]func(*bed){
		"one write": func(b *bed) { b.ok(b.writeFUA(mib, 512, 2)) },
		"reads, and a write that is being overwritten": func(b *bed) {
			b.ok(b.read(0, 512), b.read(512, 512))
			b.ok(b.writeFUA(mib, 512, 2))
			b.ok(b.write(mib, 512, 3))
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{lun: cached})
			b.lun.Poke(fill(4*mib, 1), 0)
			b.login()
			other, twin := b.twinOf()
			history(b)
			b.target.Stop()
			b.join(other, 0)
			w, r := b.write(0, 512, 4), b.read(mib, 512)
			b.held(time.Minute, w)
			equal(t, "the read has ended", r.done, false)
			equal(t, "the twin's writes", twin.Writes, 0)
			mentions(t, b.disk.Status().Reason, "srpd accept")
			b.target.Start()
			b.succeed(2*time.Second, w, r)
		})
	}
}

func TestWitnessesOutliveTheProcess(t *testing.T) {
	b := loggedIn(t, setup{})
	other, twin := b.twinOf()
	b.ok(b.write(mib, 512, 1))
	info, evidence := b.disk.Info(), b.disk.Evidence()
	for target, serves := range map[*sim.Target]bool{b.target: true, other: false} {
		b.shutDown()
		b.in = initiator.New(b.Clock, b.fabric, b.options)
		home := initiator.Home{Session: b.in.Connect(target.Spec(0), b.settings), Unproven: true}
		b.disk, _ = b.in.Adopt(info, []initiator.Home{home}, initiator.Leftovers{})
		b.disk.RestoreEvidence(evidence)
		w := b.write(0, 512, 2)
		b.Run(5 * time.Second)
		equal(t, "served", w.done, serves)
	}
	equal(t, "the twin's writes and resets", twin.Writes+twin.Resets, 0)
}

func TestStandbyPathTakesOverOnItsWitnesses(t *testing.T) {
	b := newBed(t, setup{target: withALUA, lun: cached})
	b.port(1).SetAccess(sim.Standby)
	b.login()
	b.ok(b.writeFUA(0, 512, 1))
	// Its only witness is overwritten by a write that is never answered.
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Drop: true})
	w := b.write(0, 512, 2)
	b.Run(10 * ms)
	b.port(0).SetWire(sim.Unplugged)
	b.port(1).SetAccess(sim.Optimized)
	b.succeed(5*time.Second, w)
}

func TestStandbyPathTakesOverAfterTheWitnessesWereWiped(t *testing.T) {
	for _, wipe := range []initiator.Op{initiator.OpWrite, initiator.OpZero, initiator.OpTrim} {
		b := newBed(t, setup{target: withALUA, lun: sim.LUNConfig{WriteCache: true, Thin: true}})
		b.port(1).SetAccess(sim.Standby)
		b.login()
		b.ok(b.writeFUA(0, 4*kib, 1))
		for i := range int64(8) {
			b.ok(b.writeFUA(3*mib+i*64*kib, 4*kib, 2))
		}
		b.ok(b.do(wipe, 3*mib, mib))
		b.Run(10 * time.Second)
		b.port(0).SetAccess(sim.Standby)
		b.port(1).SetAccess(sim.Optimized)
		b.wantRead(0, 4*kib, 1)
	}
}

func TestLUNWithOtherDataCannotStandInForADiskThatWasNeverUsed(t *testing.T) {
	for name, test := range map[string]struct {
		mine    byte
		sharing initiator.Sharing
	}{"blank": {0, ""}, "with data": {1, ""}, "shared": {1, initiator.SharingShared}} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{settings: initiator.Settings{Sharing: test.sharing}})
			b.lun.Poke(fill(4*mib, test.mine), 0)
			other, twin := b.twinOf()
			twin.Poke(fill(4*mib-512, 2), 512) // Like most disks, they begin alike.
			b.login()
			b.target.Stop()
			b.join(other, 0)
			b.held(time.Minute, b.write(0, 512, 3))
			equal(t, "the twin's writes", twin.Writes, 0)
		})
	}
}

func TestAfterACrashEqualSamplesAreNotEnough(t *testing.T) {
	for name, away := range map[string]bool{"beside the disk": false, "in its absence": true} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{})
			other, twin := b.twinOf()
			b.ok(b.write(100*kib, 512, 1))
			b.takeOver(initiator.Leftovers{}, func() {
				if away {
					b.target.Stop()
				}
			})
			b.Run(time.Second)
			b.join(other, 0)
			b.target.Intercept = func(sim.Command) sim.Fault { return sim.Fault{Backend: ms} }
			reads := []*io{b.read(100*kib, 512), b.read(100*kib, 512), b.read(100*kib, 512)}
			b.Run(time.Second)
			b.target.Start()
			b.succeed(2*time.Second, reads...)
			for _, r := range reads {
				b.wantFill("read", r.data, 1)
			}
			equal(t, "the twin's resets", twin.Resets, 0)
		})
	}
}

func TestChangeIsAnnouncedAtTheFirstWitnessAndTheFirstStoredWrite(t *testing.T) {
	var b *bed
	var stored []initiator.Witness
	b = newBed(t, setup{lun: cached, options: initiator.Options{Changed: func() {
		for _, d := range b.in.Disks() {
			stored = d.Evidence().Witnesses
		}
	}}})
	b.login()
	equal(t, "samples", len(stored) > 0, true)
	b.ok(b.write(100*kib, 512, 1))
	b.ok(b.flush())
	equal(t, "the write", slices.ContainsFunc(stored, func(w initiator.Witness) bool { return w.Offset == 100*kib && w.Sure }), true)
}

func TestDisksErrorDoesNotMoveTheDeviceToAClone(t *testing.T) {
	b := loggedIn(t, setup{})
	other, twin := b.twinOf()
	b.join(other, 0)
	b.lun.Damage(mib, 512, sim.Unwritable)
	b.fail(time.Second, b.write(mib, 512, 1), nil)
	b.ok(b.write(0, 512, 2))
	equal(t, "the twin's writes", twin.Writes, 0)
}

func TestTwinsSettingsDoNotReachTheDisk(t *testing.T) {
	b := loggedIn(t, setup{})
	other, twin := b.twinOf()
	twin.Poke(fill(512, 2), 0)
	other.Port(0).Latency = ms
	b.in.Connect(other.Spec(0), initiator.Settings{ReadOnly: true})
	for range 200 {
		b.ok(b.write(mib, 512, 1))
		b.Run(ms)
	}
	equal(t, "disks", len(b.in.Disks()), 2)
}

func TestProofIsRememberedAcrossLogins(t *testing.T) {
	b := loggedIn(t, setup{target: twoPorts})
	equal(t, "proven before any write", b.path(1).Proven, false)
	b.prove()
	b.target.Restart()
	b.Run(time.Second)
	equal(t, "proven", b.path(1).Proven, true)
	equal(t, "reads", len(b.sent(sim.Op.IsRead)), 0)
}

func TestBusyPeerMakesNoTwinOfAPath(t *testing.T) {
	b := newBed(t, setup{target: twoPorts, settings: initiator.Settings{Sharing: initiator.SharingShared}})
	version := byte(0)
	b.fault = func(c sim.Command) sim.Fault {
		if c.Op.IsRead() {
			version++
			b.lun.Poke(fill(4*kib, version), 0)
		}
		return sim.Fault{}
	}
	b.login()
	b.Run(time.Minute)
	b.prove()
	equal(t, "disks", len(b.in.Disks()), 1)
}

func isPage(c sim.Command, page byte) bool {
	return c.Op == sim.OpInquiry && c.CDB[1] == 1 && c.CDB[2] == page
}

// controllerSerials makes the serial number page name the controller, as on some arrays.
func (b *bed) controllerSerials(of func(*sim.Port) byte) {
	b.fault = func(c sim.Command) (f sim.Fault) {
		if isPage(c, 0x80) {
			f.Data = func([]byte) []byte { return []byte{0, 0x80, 0, 2, 'S', of(c.Port)} }
		}
		return f
	}
}

func TestLUNWhoseControllersGiveDifferentSerialsIsOneDisk(t *testing.T) {
	b := newBed(t, setup{target: twoPorts})
	b.controllerSerials(func(p *sim.Port) byte { return '0' + byte(p.Index()) })
	b.login()
	b.prove()
	equal(t, "disks", len(b.in.Disks()), 1)
	equal(t, "aliases", len(b.disk.Evidence().Aliases), 1)
}

func TestLUNWhoseLesserNamesChangeCarriesOn(t *testing.T) {
	for name, rename := range map[string]func(*bed){
		"a new controller": func(b *bed) { b.controllerSerials(func(*sim.Port) byte { return 'n' }) },
		"a new product string": func(b *bed) {
			b.fault = func(c sim.Command) (f sim.Fault) {
				if isPage(c, 0x83) {
					f.Data = func(page []byte) []byte { return bytes.Replace(page, []byte("simulated"), []byte("rebranded"), 1) }
				}
				return f
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, setup{})
			if name == "a new controller" {
				b.controllerSerials(func(*sim.Port) byte { return 'o' })
			}
			b.login()
			b.ok(b.write(0, 512, 1))
			rename(b)
			b.target.Restart()
			b.ok(b.write(512, 512, 2))
			b.sessions[0].Rescan()
			b.Run(time.Second)
			equal(t, "disks", len(b.in.Disks()), 1)
			equal(t, "aliases", len(b.disk.Evidence().Aliases), 1)
		})
	}
}

func TestRefusalNamesTheChangeAndTheOperatorCanOverrule(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "aa"}})
	equal(t, "with nothing refused", b.disk.Accept(), initiator.ErrNothingToAccept)
	b.lun.Change(func(c *sim.LUNConfig) { c.Serial = "bb" })
	b.target.Restart()
	w := b.write(0, 512, 1)
	b.held(time.Minute, w)
	mentions(t, b.path(0).Reason, `serial "bb", was "aa"`, "srpd accept")
	equal(t, "error", b.disk.Accept(), nil)
	b.ok(w)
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
