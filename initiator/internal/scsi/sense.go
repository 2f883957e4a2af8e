package scsi

import "fmt"

// A Status ends every command.
type Status byte

// The statuses that an initiator tells apart.
const (
	Good                Status = 0x00
	CheckCondition      Status = 0x02
	Busy                Status = 0x08
	ReservationConflict Status = 0x18
	TaskSetFull         Status = 0x28
	TaskAborted         Status = 0x40
)

// A Key is the class of a CheckCondition.
type Key byte

// Sense keys.
const (
	NoSense        Key = 0x0
	RecoveredError Key = 0x1
	NotReady       Key = 0x2
	MediumError    Key = 0x3
	HardwareError  Key = 0x4
	IllegalRequest Key = 0x5
	UnitAttention  Key = 0x6
	DataProtect    Key = 0x7
	AbortedCommand Key = 0xb
)

// A Code is an additional sense code in the high byte, and its qualifier in the low.
type Code uint16

// The codes that an initiator acts on.
const (
	NeedsStart      Code = 0x0402
	ALUATransition  Code = 0x040a
	ALUAStandby     Code = 0x040b
	ALUAUnavailable Code = 0x040c
	ALUAOffline     Code = 0x0412
	InvalidOpcode   Code = 0x2000
	InvalidField    Code = 0x2400
	NoSuchLUN       Code = 0x2500
	InvalidList     Code = 0x2600
	OutOfSpace      Code = 0x2707
	LUNsChanged     Code = 0x3f0e
)

// ASC drops the qualifier.
func (c Code) ASC() byte { return byte(c >> 8) }

// Sense is what an initiator needs of sense data.
type Sense struct {
	Key  Key
	Code Code
	// Deferred says that the error belongs to an earlier command, which had seemed to succeed.
	Deferred bool
}

// ParseSense decodes either format. What it cannot read is NoSense.
func ParseSense(b []byte) Sense {
	if len(b) < 4 {
		return Sense{}
	}
	s := Sense{Deferred: b[0]&1 != 0}
	switch b[0] & 0x7e {
	case 0x70:
		s.Key = Key(b[2] & 0xf)
		if len(b) >= 14 {
			s.Code = Code(be.Uint16(b[12:]))
		}
	case 0x72:
		s.Key, s.Code = Key(b[1]&0xf), Code(be.Uint16(b[2:]))
	default:
		return Sense{}
	}
	return s
}

var keyNames = map[Key]string{
	NoSense: "no sense data", RecoveredError: "recovered error", NotReady: "not ready",
	MediumError: "medium error", HardwareError: "hardware error", IllegalRequest: "illegal request",
	UnitAttention: "unit attention", DataProtect: "data protect", AbortedCommand: "aborted command",
}

// String gives a form like "medium error: unrecovered read error (3/11/00)".
func (s Sense) String() string {
	name, ok := keyNames[s.Key]
	if !ok {
		name = "sense"
	}
	if words := s.meaning().words; words != "" {
		name += ": " + words
	}
	return fmt.Sprintf("%s (%x/%02x/%02x)", name, byte(s.Key), s.Code.ASC(), byte(s.Code))
}

// A Result is how a command ended. As an error it describes a failure.
type Result struct {
	Status Status
	Sense  Sense
}

func (r Result) Error() string {
	switch r.Status {
	case CheckCondition:
		return r.Sense.String()
	case Busy, TaskSetFull:
		return "the LUN stays busy"
	case ReservationConflict:
		return "another host has reserved the LUN"
	case TaskAborted:
		return "the target aborted the command"
	}
	return fmt.Sprintf("SCSI status %#02x", byte(r.Status))
}
