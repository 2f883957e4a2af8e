package scsi

import "testing"

var senses = map[string]Sense{
	"70 00 06 00000000 0a 00000000 29 03 00000000": {Key: UnitAttention, Code: 0x2903},
	"f0 00 e3 00001000 0a 00000000 11 00 00000000": {Key: MediumError, Code: 0x1100}, // With the valid bit and flags.
	"71 00 03 00000000 0a 00000000 0c 00 00000000": {Key: MediumError, Code: 0x0c00, Deferred: true},
	"70 00 05 00000000 00":                         {Key: IllegalRequest},
	"72 07 27 07 000000 00":                        {Key: DataProtect, Code: OutOfSpace},
	"73 04 44 00":                                  {Key: HardwareError, Code: 0x4400, Deferred: true},
	"7f 01 01 01":                                  {},
	"72 01":                                        {},
	"":                                             {},
}

func TestParseSense(t *testing.T) {
	for b, want := range senses {
		if got := ParseSense(unhex(b)); got != want {
			t.Errorf("%s: got %+v, want %+v", b, got, want)
		}
	}
}

func TestAction(t *testing.T) {
	check := func(key Key, code Code) Result { return Result{CheckCondition, Sense{Key: key, Code: code}} }
	for want, results := range map[Action][]Result{
		Done:        {{Status: Good}, check(RecoveredError, 0x1701)},
		RetryLater:  {{Status: Busy}, {Status: TaskSetFull}, check(UnitAttention, 0x8b02)},
		Attend:      {check(UnitAttention, 0x2900), check(UnitAttention, LUNsChanged)},
		Unreachable: {check(NotReady, ALUAStandby), check(NotReady, 0x0401), check(NotReady, 0x04a1), check(IllegalRequest, NoSuchLUN)},
		PathFault:   {check(IllegalRequest, 0x9401), check(NotReady, 0x0481), check(NotReady, 0x0403)},
		Unsupported: {check(IllegalRequest, InvalidOpcode), check(IllegalRequest, InvalidField)},
		Retry: {
			{Status: TaskAborted}, {Status: CheckCondition}, check(AbortedCommand, 0x4700), check(MediumError, 0x0c00),
			{CheckCondition, Sense{Key: RecoveredError, Deferred: true}},
		},
		Fail: {
			{Status: ReservationConflict}, {Status: 0x7e}, check(MediumError, 0x1100), check(HardwareError, 0x4400),
			check(IllegalRequest, 0x2100), check(DataProtect, OutOfSpace), check(0xe, 0x1d00),
			check(NotReady, 0x0800), check(NotReady, 0x3a00), check(AbortedCommand, 0x1001),
		},
	} {
		for _, r := range results {
			if got := r.Action(); got != want {
				t.Errorf("%v: got action %d, want %d", r, got, want)
			}
		}
	}
	if got := check(MediumError, 0x1100).Error(); got != "medium error: unrecovered read error (3/11/00)" {
		t.Errorf("got %q", got)
	}
}

func FuzzSense(f *testing.F) {
	for b := range senses {
		f.Add(byte(CheckCondition), unhex(b))
	}
	f.Fuzz(func(t *testing.T, status byte, b []byte) {
		r := Result{Status(status), ParseSense(b)}
		recovered := r.Status == CheckCondition && r.Sense.Key == RecoveredError && !r.Sense.Deferred
		if (r.Action() == Done) != (r.Status == Good || recovered) || !printable(r.Error()) {
			t.Fatalf("%+v calls for action %d", r, r.Action())
		}
	})
}
