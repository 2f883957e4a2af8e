package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func TestUnavailableAndOfflinePortsAreShownAsThat(t *testing.T) {
	for name, kind := range kinds {
		for access, want := range map[sim.Access]initiator.Access{sim.Unavailable: initiator.AccessUnavailable, sim.Offline: initiator.AccessOffline} {
			t.Run(name+"/"+string(want), func(t *testing.T) {
				b := loggedIn(t, setup{target: sim.TargetConfig{Kind: kind, Ports: 2, ALUA: true}})
				b.port(1).SetAccess(access)
				b.awaitPath(1, initiator.PathNotReady, 6*time.Second)
				equal(t, "disk", b.path(1).Disk, b.disk)
				equal(t, "access", b.path(1).Access, want)
			})
		}
	}
}

func TestOddVitalDataIsAccepted(t *testing.T) {
	for name, edit := range map[string]func(sim.Command, []byte) []byte{
		"padded designators": func(c sim.Command, data []byte) []byte {
			if isPage(c, 0x83) {
				data = append(data, 0, 0, 0)
				data[3] += 3
			}
			return data
		},
		"an allocation length of one byte": func(c sim.Command, data []byte) []byte { return data[:min(len(data), int(c.CDB[4]))] },
	} {
		t.Run(name, func(t *testing.T) {
			lun := sim.LUNConfig{Serial: "1"}
			b := newBed(t, setup{lun: lun})
			b.fault = func(c sim.Command) (f sim.Fault) {
				if c.Op == sim.OpInquiry {
					f.Data = func(data []byte) []byte { return edit(c, data) }
				}
				return f
			}
			b.login()
			equal(t, "ID", b.disk.Info().ID, loggedIn(t, setup{lun: lun}).disk.Info().ID)
		})
	}
}

func TestLUNWithNoLimitsPageIsNotAskedForOneAndGets512KiB(t *testing.T) {
	b := newBed(t, setup{})
	b.fault = func(c sim.Command) (f sim.Fault) {
		if isPage(c, 0x00) {
			f.Data = func([]byte) []byte { return []byte{0, 0, 0, 3, 0x00, 0x80, 0x83} }
		}
		equal(t, "an unlisted page is asked for", isPage(c, 0xb0), false)
		return f
	}
	b.login()
	b.ok(b.read(0, 2*mib))
	equal(t, "commands", len(b.sent(sim.Op.IsRead)), 4)
}

func TestTargetThatListsNoLUNsIsAskedForEach(t *testing.T) {
	b := newBed(t, setup{})
	for _, number := range []initiator.LUN{3, 7, 8, 9} {
		b.target.AddLUN(number, sim.LUNConfig{SizeBytes: mib})
	}
	b.failNext(always, is(sim.OpReportLUNs), sim.Fault{Sense: sim.SenseBadOpcode})
	b.login()
	equal(t, "disks", len(b.in.Disks()), 5)
}

func TestStuckLUN0CostsTheOthersNothing(t *testing.T) {
	for name, kind := range kinds {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{target: sim.TargetConfig{Kind: kind}})
			_, other := b.addDisk(1, sim.LUNConfig{SizeBytes: mib})
			b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
			w := b.write(0, 512, 1)
			b.Run(10 * ms)
			b.port(0).Cut() // The fence that follows waits, and on SCST so does every command to LUN 0.
			b.succeed(6*time.Second, start(other, initiator.OpRead, 0, 512, 0, false))
			for range 150 {
				b.Run(2 * time.Second)
				b.succeed(10*ms, start(other, initiator.OpWrite, 0, 512, 1, false))
			}
			b.addDisk(2, sim.LUNConfig{SizeBytes: mib})
			equal(t, "reconnects", b.sessions[0].Status().Reconnects, 1)
			b.target.Unstick()
			b.succeed(2*time.Second, w)
		})
	}
}

func TestOnlyALUNOfTheSameModelIsSparedThePageHeaders(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "1"}})
	headers := map[initiator.LUN]int{}
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.Op == sim.OpInquiry && c.Bytes == 4 && c.Refusal == (sim.Sense{}) {
			headers[c.LUN]++
		}
		return f
	}
	headersOf := func(number initiator.LUN, c sim.LUNConfig) int {
		c.SizeBytes = mib
		_, disk := b.addDisk(number, c)
		equal(t, "ID", disk.Info().ID, loggedIn(t, setup{lun: c}).disk.Info().ID)
		return headers[number]
	}
	equal(t, "headers", headersOf(1, sim.LUNConfig{Serial: "a serial that is longer"}), 0)
	equal(t, "headers", headersOf(2, sim.LUNConfig{Serial: "3"}), 0)
	equal(t, "headers of another model", headersOf(3, sim.LUNConfig{Serial: "4", Model: "old"}), 5)
}

func TestLUNThatRefusesItsNeighboursPageLengthKeepsItsID(t *testing.T) {
	short := sim.LUNConfig{SizeBytes: mib, Serial: "1"}
	b := loggedIn(t, setup{lun: sim.LUNConfig{Serial: "a serial that is longer"}})
	refusals := 0
	b.fault = func(c sim.Command) (f sim.Fault) {
		if c.LUN == 1 && isPage(c, 0x80) && c.Bytes > 16 {
			f.Sense = sim.SenseBadField
			refusals++
		}
		return f
	}
	_, disk := b.addDisk(1, short)
	equal(t, "ID", disk.Info().ID, loggedIn(t, setup{lun: short}).disk.Info().ID)
	equal(t, "refusals", refusals, 1)
}

func TestWriteCacheThatCameOnUnnoticedIsFlushed(t *testing.T) {
	b := loggedIn(t, setup{})
	b.lun.Change(func(c *sim.LUNConfig) { c.WriteCache = true })
	b.ok(b.write(0, 512, 7))
	b.Run(6 * time.Second)
	got := []byte{0}
	b.lun.PeekMedium(got, 0)
	equal(t, "the medium", got[0], 7)
}
