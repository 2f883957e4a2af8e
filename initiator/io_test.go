package initiator_test

import (
	"fmt"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

func TestEveryBlockSizeFromOneBlockTo32MiB(t *testing.T) {
	for _, block := range []int64{512, 1024, 2048, 4096} {
		t.Run(fmt.Sprint(block), func(t *testing.T) {
			b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 34 * mib, BlockBytes: int(block)}})
			equal(t, "block size", b.disk.Info().BlockBytes, int(block))
			equal(t, "size", b.disk.Info().SizeBytes, 34*mib)
			for i, n := range []int64{block, 8 * kib, 8*kib + block, mib + block, initiator.MaxRequestBytes} {
				b.ok(b.write(block, n, byte(i+1)))
				b.wantMedium(block, n, byte(i+1))
				b.wantRead(block, n, byte(i+1))
				b.wantMedium(0, block, 0)
				b.wantMedium(block+n, block, 0)
			}
		})
	}
}

func TestPast2TiB(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 3 << 40, Thin: true}})
	for _, offset := range []int64{2<<40 - 4*kib, 3<<40 - 8*kib} {
		b.ok(b.write(offset, 8*kib, 1))
		b.wantRead(offset, 8*kib, 1)
		b.ok(b.do(initiator.OpZero, offset, 2*kib), b.do(initiator.OpTrim, offset+6*kib, 2*kib))
		b.wantMedium(offset, 2*kib, 0)
		b.wantMedium(offset+2*kib, 4*kib, 1)
		b.wantMedium(offset+6*kib, 2*kib, 0)
	}
	b.wantMedium(0, 8*kib, 0)
	b.failNext(always, sim.Op.IsWrite, sim.Fault{Sense: sim.SenseNoSpace}) // In descriptor format, at this size.
	b.fail(time.Second, b.write(0, 512, 1), initiator.ErrNoSpace)
}

func TestRequestsAreSplitToTheLimits(t *testing.T) {
	for name, s := range map[string]setup{
		"the LUN's":  {lun: sim.LUNConfig{MaxTransfer: 24}},
		"the user's": {spec: func(t *initiator.Target) { t.MaxTransferBytes = 12 * kib }},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, s)
			b.ok(b.write(512, 100*kib, 1))
			b.wantRead(512, 100*kib, 1)
			for _, c := range b.sent(sim.Op.IsMedia) {
				equal(t, "within the limit", c.Bytes <= 12*kib, true)
			}
		})
	}
}

func TestBadRequestsNeverReachTheTarget(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 64 * mib, BlockBytes: 4096, Thin: true}})
	for _, op := range []initiator.Op{initiator.OpRead, initiator.OpWrite, initiator.OpTrim, initiator.OpZero} {
		for _, r := range [][2]int64{{512, 4096}, {0, 512}, {-4096, 4096}, {0, -4096}, {64 * mib, 4096}, {1<<63 - 4096, 8192}, {4096, 1<<63 - 4096}} {
			b.fail(0, b.do(op, r[0], r[1]), initiator.ErrInvalid)
		}
	}
	b.fail(0, b.read(0, initiator.MaxRequestBytes+4096), initiator.ErrInvalid)
	equal(t, "commands", len(b.sent(sim.Op.IsMedia)), 0)
}

func TestReadOnly(t *testing.T) {
	for name, s := range map[string]setup{
		"LUN":     {lun: sim.LUNConfig{ReadOnly: true, Thin: true}},
		"setting": {lun: sim.LUNConfig{Thin: true}, settings: initiator.Settings{ReadOnly: true}},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, s)
			equal(t, "read-only", b.disk.Info().ReadOnly, true)
			for _, op := range []initiator.Op{initiator.OpWrite, initiator.OpTrim, initiator.OpZero} {
				b.fail(time.Second, b.do(op, 0, 512), initiator.ErrReadOnly)
			}
			b.takeOver(initiator.Leftovers{}, func() {})
			b.wantRead(0, 512, 0)
			equal(t, "writes and resets", len(b.sent(sim.Op.Modifies))+b.lun.Resets, 0)
		})
	}
}

func TestFlushAndFUAReachTheMedium(t *testing.T) {
	for name, lun := range map[string]sim.LUNConfig{
		"cache": cached, "no cache": {},
		"unknown cache": {WriteCache: true, Unsupported: []sim.Op{sim.OpModeSense6}},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: lun, settings: exclusive})
			b.ok(b.write(0, 4*kib, 1))
			b.ok(b.flush())
			b.wantMedium(0, 4*kib, 1)
			b.ok(b.writeFUA(0, 64*kib, 2))
			b.wantMedium(0, 64*kib, 2)
			b.ok(start(b.disk, initiator.OpZero, 0, 4*kib, 0, true))
			b.wantMedium(0, 4*kib, 0)
		})
	}
}

func TestTrimUsesWhatTheLUNOffers(t *testing.T) {
	for name, test := range map[string]struct {
		lun sim.LUNConfig
		by  sim.Op
	}{
		"UNMAP":      {sim.LUNConfig{Thin: true, MaxUnmap: 100}, sim.OpUnmap},
		"WRITE SAME": {sim.LUNConfig{Thin: true, NoUnmap: true, MaxWriteSame: 100}, sim.OpWriteSame16},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: test.lun})
			equal(t, "can trim", b.disk.Info().CanTrim, true)
			b.ok(b.write(0, mib, 1))
			b.ok(b.do(initiator.OpTrim, 512, 500*512))
			b.wantMedium(0, 512, 1)
			b.wantMedium(512, 500*512, 0)
			b.wantMedium(501*512, 512, 1)
			equal(t, "commands", b.count(test.by), 5)
		})
	}
}

func TestTrimIsOnlyAHint(t *testing.T) {
	equal(t, "can trim", loggedIn(t, setup{}).disk.Info().CanTrim, false)
	b := loggedIn(t, setup{lun: sim.LUNConfig{Thin: true, Unsupported: []sim.Op{sim.OpUnmap, sim.OpWriteSame16}}})
	for range 5 {
		b.ok(b.do(initiator.OpTrim, 0, mib))
	}
	equal(t, "it stops asking", len(b.sent(sim.Op.Modifies)) <= 3, true)
}

func TestZeroesAreReallyWritten(t *testing.T) {
	for name, lun := range map[string]sim.LUNConfig{
		"hidden WRITE SAME limit": {},
		"tiny hidden limit":       {MaxWriteSame: 7},
		"stated limit":            {Thin: true, MaxWriteSame: 1000},
		"discards are ignored":    {Thin: true, IgnoreDiscards: true},
		"no WRITE SAME":           {Unsupported: []sim.Op{sim.OpWriteSame16}, MaxTransfer: 100},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: lun})
			b.ok(b.write(0, 4*mib, 1))
			b.ok(b.do(initiator.OpZero, 512, 4*mib-1024))
			b.wantMedium(0, 512, 1)
			b.wantMedium(512, 4*mib-1024, 0)
			b.wantMedium(4*mib-512, 512, 1)
		})
	}
}

func TestShortTransferIsNeverSuccess(t *testing.T) {
	b := loggedIn(t, setup{})
	b.failNext(1, sim.Op.IsWrite, sim.Fault{ShortBytes: 1000})
	b.failNext(1, sim.Op.IsRead, sim.Fault{ShortBytes: 1})
	b.ok(b.write(0, 16*kib, 1))
	b.wantRead(0, 16*kib, 1)
	b.failNext(always, sim.Op.IsRead, sim.Fault{ShortBytes: 512})
	b.fail(time.Minute, b.read(0, 512), nil)
}

func TestPassingErrorsAreRetried(t *testing.T) {
	for name, f := range map[string]sim.Fault{
		"busy": {Status: sim.StatusBusy}, "task set full": {Status: sim.StatusTaskSetFull},
		"task aborted": {Status: sim.StatusTaskAborted}, "aborted command": {Sense: sim.SenseAborted},
		"becoming ready": {Sense: sim.SenseBecomingReady}, "unit attention": {Sense: sim.SenseThinThreshold},
		"recovered": {Sense: sim.SenseRecovered}, "no sense data": {Status: sim.StatusCheck},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{lun: cached})
			for _, match := range []func(sim.Op) bool{sim.Op.IsWrite, is(sim.OpSyncCache), sim.Op.IsRead} {
				b.failNext(2, match, f)
			}
			b.succeed(5*time.Second, b.write(0, 4*kib, 1))
			b.succeed(5*time.Second, b.flush())
			b.wantMedium(0, 4*kib, 1)
			b.wantRead(0, 4*kib, 1)
		})
	}
}

// LIO answers BUSY to a command that it cannot parse, so no answer may be retried for ever.
func TestEndlessRefusalsAreBounded(t *testing.T) {
	for name, f := range map[string]sim.Fault{
		"busy": {Status: sim.StatusBusy}, "aborted command": {Sense: sim.SenseAborted},
		"unit attention": {Sense: sim.SenseThinThreshold}, "reset": {Sense: sim.SenseReset},
		"not ready": {Sense: sim.SenseBecomingReady}, "no LUN": {Sense: sim.SenseNoLUN},
		"bad field": {Sense: sim.SenseBadField}, "no response": {Drop: true},
	} {
		t.Run(name, func(t *testing.T) {
			b := loggedIn(t, setup{settings: initiator.Settings{Hold: time.Minute}})
			b.failNext(always, sim.Op.IsRead, f)
			b.fail(5*time.Minute, b.read(0, 512), nil)
			if n := len(b.seen); n > 20000 {
				t.Errorf("%d commands: it does not back off", n)
			}
		})
	}
}

func TestLastingErrorsFailOnlyTheirRequest(t *testing.T) {
	for words, test := range map[string]struct {
		fault sim.Fault
		want  error
	}{
		"medium error":   {sim.Fault{Sense: sim.SenseReadError}, nil},
		"hardware error": {sim.Fault{Sense: sim.SenseHardwareError}, nil},
		"reserved":       {sim.Fault{Status: sim.StatusConflict}, nil},
		"space":          {sim.Fault{Sense: sim.SenseNoSpace}, initiator.ErrNoSpace},
		"read-only":      {sim.Fault{Sense: sim.SenseWriteProtected}, initiator.ErrReadOnly},
	} {
		t.Run(words, func(t *testing.T) {
			b := loggedIn(t, setup{lun: sim.LUNConfig{MaxTransfer: 8}})
			b.failNext(always, sim.Op.IsWrite, test.fault)
			w, r := b.write(0, 64*kib, 1), b.read(mib, 512)
			b.fail(time.Second, w, test.want)
			mentions(t, w.err.Error(), words)
			b.ok(r)
			equal(t, "resets", b.lun.Resets, 0)
			equal(t, "errors counted", b.disk.Status().Ops[initiator.OpWrite].Errors, 1)
		})
	}
}

func TestResponsesOutOfOrderAndRepeated(t *testing.T) {
	b := loggedIn(t, setup{})
	var all []*io
	b.fault = func(c sim.Command) sim.Fault { return sim.Fault{Reply: time.Duration(64-c.LBA%64) * ms, Repeat: true} }
	for i := range int64(64) {
		all = append(all, b.write(i*512, 512, byte(i)))
	}
	b.ok(all...)
	for i := range all {
		all[i] = b.read(int64(i)*512, 512)
	}
	b.ok(all...)
	for i, r := range all {
		b.wantFill("read", r.data, byte(i))
	}
	equal(t, "logins", b.port(0).Logins, 1)
}

func TestRequestsWaitTheirTurnForASmallPool(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 40 * mib, WriteCache: true}, options: initiator.Options{PoolBytes: 32 * mib}})
	b.fault = func(sim.Command) sim.Fault { return sim.Fault{Backend: ms} }
	all := []*io{b.write(0, initiator.MaxRequestBytes, 1)}
	for i := range int64(64) {
		all = append(all, b.write(32*mib+i*128*kib, 128*kib, 2))
	}
	b.succeed(10*time.Second, all...)
	b.ok(b.flush())
	b.wantMedium(0, 32*mib, 1)
	b.wantMedium(32*mib, 8*mib, 2)
}

func TestIdleDiskReturnsWhatItBorrowed(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{SizeBytes: 32 * mib, WriteCache: true}})
	pinned := b.fabric.PinnedBytes()
	b.ok(b.write(0, 16*mib, 1))
	b.Run(2 * time.Minute)
	pages, _ := b.in.Outstanding()
	equal(t, "pages lent", pages, 0)
	equal(t, "memory is unpinned", b.fabric.PinnedBytes() <= pinned+mib, true)
}

func TestABusyLUNDoesNotStarveAnother(t *testing.T) {
	b := loggedIn(t, setup{target: sim.TargetConfig{Credits: 8}})
	_, quiet := b.addDisk(1, sim.LUNConfig{SizeBytes: mib})
	b.fault = func(sim.Command) sim.Fault { return sim.Fault{Backend: 10 * ms} }
	var all []*io
	for range 500 {
		all = append(all, b.read(0, 512))
	}
	b.Run(25 * ms)
	b.succeed(100*ms, start(quiet, initiator.OpRead, 0, 512, 0, false))
	b.succeed(10*time.Second, all...)
}

func TestClosingADiskEndsEveryRequest(t *testing.T) {
	b := loggedIn(t, setup{lun: thin, settings: exclusive})
	b.ok(b.write(0, 512, 1))
	b.lun.Stall()
	all := []*io{b.read(0, 512), b.write(0, 64*kib, 2), b.flush(), b.do(initiator.OpTrim, mib, mib), b.do(initiator.OpZero, 2*mib, mib)}
	b.Run(100 * ms)
	b.disk.Close()
	b.sessions[0].Close(func() {})
	for _, r := range append(all, b.read(0, 512)) {
		b.fail(6*time.Second, r, initiator.ErrClosed)
	}
	b.target.Unstick()
	b.Run(time.Second)
}

// A client that hung up can leave a long zeroing behind, which its successor's write must follow.
func TestWriteWaitsForEveryRoundOfAnOlderOneThatItOverlaps(t *testing.T) {
	b := loggedIn(t, setup{lun: sim.LUNConfig{Thin: true, MaxWriteSame: 8}})
	b.ok(start(b.disk, initiator.OpZero, 0, 64*kib, 0, false), b.write(60*kib, 512, 7))
	got := make([]byte, 512)
	b.lun.Peek(got, 60*kib)
	equal(t, "the newer write's first byte", got[0], 7)
}
