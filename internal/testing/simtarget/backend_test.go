package simtarget

import (
	"testing"
	"time"
)

// ask runs one command, and returns its sense.
func (b *bench) ask(h *host, op Op) Sense {
	h.do(op)
	b.Run(time.Millisecond)
	if len(h.last) < 54 {
		return Sense{}
	}
	return Sense{Key: h.last[38], ASC: h.last[48], ASCQ: h.last[49]}
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestFailedWriteBackIsReportedOnceAndNeverStored(t *testing.T) {
	b, h := newBench(TargetConfig{})
	b.lun.Damage(0, 512, Unwritable)
	h.data[0] = 1
	expect(t, "write", b.ask(h, OpWrite10), Sense{})
	expect(t, "first flush", b.ask(h, OpSyncCache), SenseBackendFailed)
	b.lun.Mend()
	expect(t, "second flush", b.ask(h, OpSyncCache), Sense{})
	expect(t, "cache", b.firstByte(b.lun.Peek), 1)
	expect(t, "medium", b.firstByte(b.lun.PeekMedium), 0)
	b.ask(h, OpWrite10)
	b.ask(h, OpSyncCache)
	expect(t, "medium, once written again", b.firstByte(b.lun.PeekMedium), 1)
}

func TestEachTargetWordsItsBackendsErrors(t *testing.T) {
	for kind, want := range map[Kind][3]Sense{
		LIO:  {SenseBackendFailed, SenseBackendFailed, SenseBackendFailed},
		SCST: {SenseReadError, SenseNoSpace, SenseHardwareError},
	} {
		b, h := newBench(TargetConfig{Kind: kind})
		b.ask(h, OpTestUnitReady)
		b.lun.Damage(0, 512, Unreadable)
		b.lun.Fill()
		expect(t, "bad block", b.ask(h, OpRead10), want[0])
		expect(t, "full pool", b.ask(h, OpWrite10), want[1])
		b.target.Port(0).SetBackendDead(true)
		expect(t, "dead head", b.ask(h, OpSyncCache), want[2])
		expect(t, "a dead head's probe", b.ask(h, OpTestUnitReady), Sense{})
	}
}

func TestSCSTsResetHoldsTheLUNAndTurnsItsCacheOn(t *testing.T) {
	b, h := newBench(TargetConfig{Kind: SCST})
	b.ask(h, OpTestUnitReady)
	b.lun.Change(func(c *LUNConfig) { c.WriteCache = false })
	b.lun.Stall()
	b.ask(h, OpWrite10)
	answers := h.answers
	b.ask(h, OpLUNReset)
	b.ask(h, OpTestUnitReady)
	expect(t, "answers while a write is stuck", h.answers, answers)
	b.target.Unstick()
	b.Run(time.Millisecond)
	expect(t, "answers afterwards", h.answers, answers+2)
	expect(t, "write cache", b.lun.Config().WriteCache, true)
}

func TestSCSTsResetMissesALUNThatWasUnmapped(t *testing.T) {
	for kind, answers := range map[Kind]int{LIO: 0, SCST: 1} {
		b, h := newBench(TargetConfig{Kind: kind})
		b.ask(h, OpTestUnitReady)
		b.lun.Stall()
		b.ask(h, OpWrite10)
		b.target.Map(0, nil)
		b.target.Map(0, b.lun)
		h.answers = 0
		b.ask(h, OpLUNReset)
		expect(t, "answers", h.answers, answers)
	}
}
