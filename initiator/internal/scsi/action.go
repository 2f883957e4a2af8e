package scsi

// What each status and sense means. The choices agree with Linux's scsi_check_sense, its completion
// of block requests and its ALUA, RDAC and EMC device handlers, but for two: NO SENSE is retried
// rather than taken for success, and a vendor's codes count whoever the vendor is.

// An Action is what a result calls for.
type Action uint8

// The actions.
const (
	Done        Action = iota
	Retry              // At once, a few times; then on the other paths.
	RetryLater         // After a pause, for a while.
	Attend             // The command did not run: look at the LUN again, then resend.
	Unreachable        // The target says that this path has to wait.
	PathFault          // This path will not serve the LUN, though another may.
	Unsupported        // The LUN does not take this form of command.
	Fail               // The disk's fault, unless another path serves it.
)

// A meaning is a row of the table: a key, and a range of codes.
type meaning struct {
	key         Key
	first, last Code
	action      Action
	words       string
}

// meanings is searched in order, so each key's last row is its default.
var meanings = []meaning{
	{NoSense, 0, 0xffff, Retry, ""},
	{RecoveredError, 0, 0xffff, Done, ""},

	{NotReady, 0x0401, 0x0401, Unreachable, "becoming ready"},
	{NotReady, NeedsStart, NeedsStart, Unreachable, "stopped"},
	{NotReady, 0x0403, 0x0403, PathFault, "manual intervention required"}, // An EMC passive controller.
	{NotReady, 0x0404, 0x0409, Unreachable, "an operation is in progress"},
	{NotReady, ALUATransition, ALUATransition, Unreachable, "the port is in transition"},
	{NotReady, ALUAStandby, ALUAStandby, Unreachable, "the port is on standby"},
	{NotReady, ALUAUnavailable, ALUAUnavailable, Unreachable, "the port is unavailable"},
	{NotReady, 0x0411, 0x0411, Unreachable, "waiting to spin up"},
	{NotReady, ALUAOffline, ALUAOffline, Unreachable, "the port is offline"},
	{NotReady, 0x0414, 0x0414, Unreachable, "allocating space"},
	{NotReady, 0x041a, 0x041b, Unreachable, "starting, stopping or being sanitized"},
	{NotReady, 0x041d, 0x041d, Unreachable, "being configured"},
	{NotReady, 0x0481, 0x0481, PathFault, "the controllers' firmware differs"},  // E-series.
	{NotReady, 0x04a1, 0x04a1, Unreachable, "the controller is being quiesced"}, // E-series.
	{NotReady, 0xa102, 0xa102, Unreachable, "the controller has been quiesced"}, // E-series.
	{NotReady, 0x0800, 0x08ff, Fail, "the target's backend failed, or is full"}, // All of LIO's backend errors.
	{NotReady, 0x3a00, 0x3aff, Fail, "no medium"},
	{NotReady, 0, 0xffff, Fail, ""},

	{MediumError, 0x0c00, 0x0cff, Retry, "write error"},
	{MediumError, 0x1100, 0x11ff, Fail, "unrecovered read error"},
	{MediumError, 0x1300, 0x14ff, Fail, "the block cannot be found"},
	{MediumError, 0, 0xffff, Retry, ""},

	{HardwareError, 0x4400, 0x44ff, Fail, "internal target failure"},
	{HardwareError, 0, 0xffff, Fail, ""},

	{IllegalRequest, InvalidOpcode, InvalidOpcode, Unsupported, "unknown command"},
	{IllegalRequest, InvalidField, InvalidField, Unsupported, "invalid field"},
	{IllegalRequest, InvalidList, InvalidList, Unsupported, "invalid parameter"},
	{IllegalRequest, 0x2100, 0x21ff, Fail, "the block is out of range"},
	{IllegalRequest, NoSuchLUN, NoSuchLUN, Unreachable, "no such LUN"},
	{IllegalRequest, 0x2501, 0x2501, PathFault, "the controller cannot reach the LUN"}, // EMC.
	{IllegalRequest, 0x9401, 0x9401, PathFault, "the other controller owns the LUN"},   // E-series.
	{IllegalRequest, 0, 0xffff, Fail, ""},

	{UnitAttention, 0x2900, 0x29ff, Attend, "power on or reset"},
	{UnitAttention, 0x8b02, 0x8b02, RetryLater, "the controller is being quiesced"}, // E-series.
	{UnitAttention, 0, 0xffff, Attend, ""},

	{DataProtect, OutOfSpace, OutOfSpace, Fail, "out of space"},
	{DataProtect, 0x2700, 0x27ff, Fail, "write protected"},

	{AbortedCommand, 0x1000, 0x10ff, Fail, "the data failed its protection check"},
	{AbortedCommand, 0, 0xffff, Retry, ""},
}

func (s Sense) meaning() meaning {
	for _, m := range meanings {
		if m.key == s.Key && m.first <= s.Code && s.Code <= m.last {
			return m
		}
	}
	return meaning{action: Fail}
}

// Action classifies the result.
func (r Result) Action() Action {
	switch r.Status {
	case Good:
		return Done
	case Busy, TaskSetFull:
		return RetryLater
	case TaskAborted:
		return Retry
	case CheckCondition:
		if r.Sense.Deferred { // This command did not run.
			return Retry
		}
		return r.Sense.meaning().action
	}
	return Fail
}

// Reset reports whether the LUN has been restarted or reset.
func (s Sense) Reset() bool { return s.Key == UnitAttention && s.Code.ASC() == 0x29 }

// PowerOn reports whether the LUN may have lost its cache. 29/00 does not say whether it was only reset.
func (s Sense) PowerOn() bool {
	return s.Key == UnitAttention && (s.Code.ASC() == 0x28 || s.Code == 0x2900 || s.Code == 0x2901 || s.Code == 0x2904)
}

// Definite reports whether the target has refused a command, and would again.
func (r Result) Definite() bool { return r.Action() == Unsupported || r.Action() == Fail }
