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
	count := func(n int) func(*initiator.Target) { return func(t *initiator.Target) { t.Channels = n } }
	for name, c := range map[string]struct {
		kind                   sim.Kind
		luns, uncached, cached int
		spec                   func(*initiator.Target)
	}{
		"one LUN":          {sim.LIO, 1, 1, 2, nil},
		"two":              {sim.LIO, 2, 2, 4, nil},
		"many":             {sim.LIO, 9, 4, 8, nil},
		"ch_count=7":       {sim.LIO, 9, 7, 7, count(7)},
		"ch_count=1":       {sim.LIO, 9, 1, 1, count(1)},
		"queue_size alone": {sim.LIO, 9, 1, 1, func(t *initiator.Target) { t.QueueSize = 8 }},
		"SCST":             {sim.SCST, 9, 1, 1, count(8)},
		"illumos":          {sim.Illumos, 9, 1, 1, nil},
	} {
		t.Run(name, func(t *testing.T) {
			for cache, want := range map[bool]int{false: c.uncached, true: c.cached} {
				b := withLUNs(t, c.luns, setup{target: sim.TargetConfig{Kind: c.kind}, lun: sim.LUNConfig{WriteCache: cache}, spec: c.spec})
				b.Run(10 * time.Second)
				equal(t, "logins", b.port(0).Logins, want)
				b.port(0).Cut()
				b.Run(10 * time.Second)
				equal(t, "channels after a new login", b.port(0).Channels(), want)
			}
		})
	}
}

// Linux's target runs nothing else of a channel while it flushes a file.
func TestNothingQueuesBehindASlowFlush(t *testing.T) {
	b := withLUNs(t, 9, setup{lun: cached})
	// The first is known to be slow only once it has taken long, and the second at once.
	for _, headStart := range []time.Duration{10 * ms, 0} {
		b.seen = nil
		b.failNext(1, is(sim.OpSyncCache), sim.Fault{Backend: 5 * time.Second})
		slow := b.write(0, 4*kib, 1)
		b.within(time.Second, "the flush is sent", func() bool { return b.count(sim.OpSyncCache) > 0 })
		b.Run(headStart)
		blocked := b.sent(is(sim.OpSyncCache))[0].Channel
		b.seen = nil
		all := []*io{b.read(mib, 4*kib)}
		for _, d := range b.in.Disks()[1:] {
			all = append(all, start(d, initiator.OpWrite, 0, 4*kib, 1, false), start(d, initiator.OpRead, mib, 4*kib, 0, false))
		}
		b.ok(all...)
		equal(t, "other flushes", b.count(sim.OpSyncCache), 8)
		b.succeed(6*time.Second, slow)
		for _, c := range b.seen {
			if c.Channel == blocked {
				t.Errorf("%v of LUN %v was sent behind the flush", c.Op, c.LUN)
			}
		}
	}
}

// A newer command on another channel can reach the LUN first, and take the notice that its cache is lost.
func TestAFlushWaitsForCommandsThatMayHaveOvertakenIt(t *testing.T) {
	b := withLUNs(t, 1, setup{lun: cached})
	b.failNext(1, is(sim.OpSyncCache), sim.Fault{Reply: 10 * ms})
	w := b.write(0, 4*kib, 1)
	b.Run(ms)
	b.failNext(1, sim.Op.IsRead, sim.Fault{Reply: 100 * ms})
	r := b.read(mib, 4*kib)
	b.held(50*ms, w)
	b.ok(w, r)
}

// A target may keep unit attentions for each channel, and a new one then has none from before its login.
func TestAChannelIsUsedOnlyAfterAnAnswerThatIsYoungerThanIt(t *testing.T) {
	b := newBed(t, setup{lun: cached})
	b.target.AddLUN(1, sim.LUNConfig{SizeBytes: 4 * mib, WriteCache: true})
	b.scan(b.connect(0))
	first := b.seen[0].Channel
	equal(t, "channels at the end of the scan", b.port(0).Channels(), 1)
	b.seen = nil
	b.failNext(1, sim.Op.IsWrite, sim.Fault{Reply: 200 * ms})
	b.ok(start(b.in.Disks()[1], initiator.OpWrite, 2*mib, 4*kib, 1, false))
	equal(t, "channels", b.port(0).Channels(), 4)
	equal(t, "the first flush's channel", b.sent(is(sim.OpSyncCache))[0].Channel, first)
	b.Run(time.Second)
	b.seen = nil
	b.ok(start(b.in.Disks()[1], initiator.OpWrite, 2*mib, 4*kib, 2, false))
	if write, flush := b.sent(sim.Op.IsWrite)[0], b.sent(is(sim.OpSyncCache))[0]; write.Channel == first || flush.Channel == first {
		t.Errorf("the LUN still uses the first channel: %+v, %+v", write, flush)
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

func TestUnmapsShrinkOnceOneHasBeenSlow(t *testing.T) {
	const gib = 1 << 30
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 8 * gib, Thin: true, MaxUnmap: 1 << 31}})
	for _, step := range []struct {
		takes    time.Duration
		commands int
	}{{2 * time.Second, 1}, {15 * time.Second, 1}, {2 * time.Second, 16}} {
		b.seen, b.fault = nil, nil
		b.failNext(always, is(sim.OpUnmap), sim.Fault{Backend: step.takes})
		b.succeed(time.Minute, b.do(initiator.OpTrim, 0, 4*gib))
		equal(t, "commands", b.count(sim.OpUnmap), step.commands)
	}
}

func TestALongTrimKeepsSeveralUnmapsInFlight(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 1 << 30, Thin: true}})
	b.failNext(always, is(sim.OpUnmap), sim.Fault{Backend: 10 * ms})
	b.succeed(200*ms, b.do(initiator.OpTrim, 0, 512*mib))
	equal(t, "commands", b.count(sim.OpUnmap), 128)
}

func TestWriteThatTheTargetHasYetToReadNeverLandsOnANewerOne(t *testing.T) {
	b := withLUNs(t, 5, setup{lun: cached})
	b.failNext(1, sim.Op.IsRead, sim.Fault{Stuck: true, HoldsChannel: true})
	neighbour := start(b.in.Disks()[4], initiator.OpRead, 2*mib, 512, 0, false) // It shares the channel of LUN 0.
	old := b.write(0, 512, 1)
	b.held(10*ms, old)
	b.port(0).Cut()
	b.ok(old, neighbour)
	b.ok(b.write(0, 512, 2))
	b.target.Unstick()
	b.wantRead(0, 512, 2)
}
