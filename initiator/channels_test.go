package initiator_test

import (
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// withLUNs is a bed with LUNs 0 to n-1, each of which has been read since its channel came up.
func withLUNs(t *testing.T, n int, s setup) *bed {
	b := newBed(t, s)
	for number := 1; number < n; number++ {
		b.target.AddLUN(initiator.LUN(number), sim.LUNConfig{SizeBytes: 64 * mib, WriteCache: s.lun.WriteCache})
	}
	b.login()
	b.spread()
	return b
}

func (b *bed) spread() {
	b.Run(time.Second)
	for _, d := range b.in.Disks() {
		b.ok(start(d, initiator.OpRead, 0, 512, 0, false))
	}
}

func TestNumberOfChannels(t *testing.T) {
	for name, c := range map[string]struct {
		kind       sim.Kind
		luns, want int
		spec       func(*initiator.Target)
	}{
		"one LUN":          {sim.LIO, 1, 1, nil},
		"two":              {sim.LIO, 2, 2, nil},
		"many":             {sim.LIO, 9, 4, nil},
		"ch_count=8":       {sim.LIO, 9, 8, func(t *initiator.Target) { t.Channels = 8 }},
		"ch_count=1":       {sim.LIO, 9, 1, func(t *initiator.Target) { t.Channels = 1 }},
		"queue_size alone": {sim.LIO, 9, 1, func(t *initiator.Target) { t.QueueSize = 8 }},
		"SCST":             {sim.SCST, 9, 1, func(t *initiator.Target) { t.Channels = 8 }},
		"illumos":          {sim.Illumos, 9, 1, nil},
	} {
		t.Run(name, func(t *testing.T) {
			b := withLUNs(t, c.luns, setup{target: sim.TargetConfig{Kind: c.kind}, spec: c.spec})
			b.Run(time.Minute)
			equal(t, "logins", b.port(0).Logins, c.want)
			b.port(0).Cut()
			b.Run(10 * time.Second)
			equal(t, "channels after a new login", b.port(0).Channels(), c.want)
		})
	}
}

func TestSlowLUNsHaveCreditsOfTheirOwn(t *testing.T) {
	b := withLUNs(t, 4, setup{})
	b.failNext(always, sim.Op.IsRead, sim.Fault{Backend: 50 * ms})
	var all []*io
	for _, d := range b.in.Disks() {
		for i := range int64(60) {
			all = append(all, start(d, initiator.OpRead, i*512, 512, 0, false))
		}
	}
	b.succeed(60*ms, all...)
}

func TestSessionDoesWithoutChannelsThatAreRefused(t *testing.T) {
	b := newBed(t, setup{})
	b.target.AddLUN(1, sim.LUNConfig{SizeBytes: mib})
	refusals := 0
	b.target.Admit = func(_ *sim.Port, l sim.Login) error {
		if !l.MultiChannel {
			return nil
		}
		refusals++
		return sim.RejectMultiChannel.Err()
	}
	b.login()
	b.Run(time.Minute)
	b.spread()
	equal(t, "refusals", refusals, 1)
	equal(t, "error", b.sessions[0].Status().Err, nil)
}

func TestWriteStuckOnOneChannelWhileAnotherDies(t *testing.T) {
	for dying := range 2 {
		b := withLUNs(t, 2, setup{})
		b.failNext(1, sim.Op.IsWrite, sim.Fault{Stuck: true})
		stuck := b.in.Disks()[1-dying]
		old := start(stuck, initiator.OpWrite, 0, 512, 1, false)
		b.Run(10 * ms)
		b.port(0).CutChannel(dying)
		b.succeed(5*time.Second, start(b.in.Disks()[dying], initiator.OpWrite, 0, 512, 3, false))
		equal(t, "reconnects", b.sessions[0].Status().Reconnects, 1)
		newer := start(stuck, initiator.OpWrite, 0, 512, 2, false)
		b.held(5*time.Second, newer)
		b.target.Unstick()
		b.succeed(5*time.Second, old, newer)
		read := start(stuck, initiator.OpRead, 0, 512, 0, false)
		b.ok(read)
		b.wantFill("read", read.data, 2)
	}
}

func TestLargeReadsFitTheTargetsSendQueue(t *testing.T) {
	b := withLUNs(t, 2, setup{lun: sim.LUNConfig{SizeBytes: 64 * mib}, spec: func(t *initiator.Target) { t.Channels = 1 }})
	b.seen = nil
	b.failNext(always, sim.Op.IsRead, sim.Fault{Stuck: true})
	var all []*io
	for i := range int64(64) {
		all = append(all, b.read(i*mib, mib))
	}
	b.Run(100 * ms)
	bytes := 0
	for _, c := range b.sent(sim.Op.IsRead) {
		bytes += c.Bytes
	}
	equal(t, "MiB in flight", bytes/mib, 24)
	b.fault = nil
	b.ok(start(b.in.Disks()[1], initiator.OpRead, 0, mib, 0, false))
	b.target.Unstick()
	b.ok(all...)
}

func TestSmallWriteOvertakesLargeOnesThatWaitForMemory(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 64 * mib}})
	// Their clients are slow to fill them.
	var slow []*initiator.Request
	for waiting := 0; waiting < 2; {
		r := b.disk.NewRequest(&io{})
		if ready, _ := r.Begin(initiator.OpWrite, 0, 32*mib, false); !ready {
			waiting++
		}
		slow = append(slow, r)
	}
	b.ok(b.write(40*mib, 4*kib, 1))
	for _, r := range slow {
		r.Release()
	}
}

func TestUnmapsGrowOnlyWhileTheLUNIsQuick(t *testing.T) {
	const gib = 1 << 30
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 8 * gib, Thin: true, MaxUnmap: 1 << 31}})
	for _, step := range []struct {
		takes    time.Duration
		commands int
	}{{2 * time.Second, 16}, {50 * ms, 2}, {50 * ms, 1}, {15 * time.Second, 1}, {2 * time.Second, 16}} {
		b.seen, b.fault = nil, nil
		b.failNext(always, is(sim.OpUnmap), sim.Fault{Backend: step.takes})
		b.succeed(time.Minute, b.do(initiator.OpTrim, 0, 4*gib))
		equal(t, "commands", b.count(sim.OpUnmap), step.commands)
	}
}
