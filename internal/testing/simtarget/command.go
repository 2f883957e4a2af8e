package simtarget

import (
	"fmt"
	"time"

	"srpd/initiator"
)

// An Op is a SCSI operation code or a task management function.
type Op uint16

// The operations that a target knows.
const (
	OpTestUnitReady  Op = 0x00
	OpInquiry        Op = 0x12
	OpModeSelect6    Op = 0x15
	OpModeSense6     Op = 0x1a
	OpStartStop      Op = 0x1b
	OpReadCapacity10 Op = 0x25
	OpRead10         Op = 0x28
	OpWrite10        Op = 0x2a
	OpSyncCache      Op = 0x35
	OpUnmap          Op = 0x42
	OpReserveIn      Op = 0x5e
	OpRead16         Op = 0x88
	OpWrite16        Op = 0x8a
	OpWriteSame16    Op = 0x93
	OpReadCapacity16 Op = 0x9e
	OpReportLUNs     Op = 0xa0
	OpReportGroups   Op = 0xa3
	OpSetGroups      Op = 0xa4

	opManagement Op = 0x100
	OpAbortTask     = opManagement | 0x01
	OpLUNReset      = opManagement | 0x08
)

// IsRead is true of both sizes of READ.
func (o Op) IsRead() bool { return o == OpRead10 || o == OpRead16 }

// IsWrite is true of both sizes of WRITE.
func (o Op) IsWrite() bool { return o == OpWrite10 || o == OpWrite16 }

// Modifies is true of whatever changes blocks.
func (o Op) Modifies() bool { return o.IsWrite() || o == OpUnmap || o == OpWriteSame16 }

// IsMedia is true of whatever goes to the backend.
func (o Op) IsMedia() bool { return o.IsRead() || o.Modifies() || o == OpSyncCache }

// IsManagement is true of task management functions.
func (o Op) IsManagement() bool { return o&opManagement != 0 }

// A Status is a SCSI status byte.
type Status uint8

// SCSI statuses.
const (
	StatusGood        Status = 0x00
	StatusCheck       Status = 0x02
	StatusBusy        Status = 0x08
	StatusConflict    Status = 0x18
	StatusTaskSetFull Status = 0x28
	StatusTaskAborted Status = 0x40
)

// Sense is a sense key with its additional code and qualifier. The zero value is no error.
type Sense struct {
	Key, ASC, ASCQ byte
	Deferred       bool // It is about an earlier command.
}

// Senses that the targets give, or that tests need.
var (
	SenseRecovered       = Sense{Key: 1, ASC: 0x17, ASCQ: 0x01}
	SenseBecomingReady   = Sense{Key: 2, ASC: 0x04, ASCQ: 0x01}
	SenseNeedsStart      = Sense{Key: 2, ASC: 0x04, ASCQ: 0x02}
	SenseBackendFailed   = Sense{Key: 2, ASC: 0x08}
	SenseWriteError      = Sense{Key: 3, ASC: 0x0c}
	SenseReadError       = Sense{Key: 3, ASC: 0x11}
	SenseHardwareError   = Sense{Key: 4, ASC: 0x44}
	SenseBadOpcode       = Sense{Key: 5, ASC: 0x20}
	SenseOutOfRange      = Sense{Key: 5, ASC: 0x21}
	SenseBadField        = Sense{Key: 5, ASC: 0x24}
	SenseNoLUN           = Sense{Key: 5, ASC: 0x25}
	SenseBadParameter    = Sense{Key: 5, ASC: 0x26}
	SensePowerOn         = Sense{Key: 6, ASC: 0x29}
	SenseReset           = Sense{Key: 6, ASC: 0x29, ASCQ: 0x03}
	SenseModeChanged     = Sense{Key: 6, ASC: 0x2a, ASCQ: 0x01}
	SenseAccessChanged   = Sense{Key: 6, ASC: 0x2a, ASCQ: 0x06}
	SenseCapacityChanged = Sense{Key: 6, ASC: 0x2a, ASCQ: 0x09}
	SenseThinThreshold   = Sense{Key: 6, ASC: 0x38, ASCQ: 0x07}
	SenseInquiryChanged  = Sense{Key: 6, ASC: 0x3f, ASCQ: 0x03}
	SenseLUNsChanged     = Sense{Key: 6, ASC: 0x3f, ASCQ: 0x0e}
	SenseWriteProtected  = Sense{Key: 7, ASC: 0x27}
	SenseNoSpace         = Sense{Key: 7, ASC: 0x27, ASCQ: 0x07}
	SenseAborted         = Sense{Key: 0xb, ASC: 0x47}
)

func (s Sense) String() string { return fmt.Sprintf("%x/%02x/%02x", s.Key, s.ASC, s.ASCQ) }

// put writes the sense data into zeroed memory, and returns its length.
func (s Sense) put(b []byte, descriptorFormat bool) int {
	b[0] = 0x70
	if s.Deferred {
		b[0]++
	}
	if descriptorFormat {
		b[0] += 2
		b[1], b[2], b[3] = s.Key, s.ASC, s.ASCQ
		return 8
	}
	b[2], b[7], b[12], b[13] = s.Key, 10, s.ASC, s.ASCQ
	return 18
}

// A Command is a SCSI command or a task management request, as it arrives.
type Command struct {
	Port *Port
	// Channel numbers the connection that it came by.
	Channel int
	LUN     initiator.LUN
	Tag     uint64
	Op      Op
	CDB     [16]byte
	// LBA and Blocks are set for READ, WRITE and WRITE SAME.
	LBA, Blocks    uint64
	Bytes          int // The size of the host's buffer.
	FUA, Immediate bool
	// Refusal is the target's own reason not to run it, such as a unit attention.
	Refusal Sense
}

// A Fault is what goes wrong with one command. The zero value is nothing.
type Fault struct {
	// Fetch delays the start, and so the RDMA that fetches a write's data. Backend delays the
	// effect, which nothing can cancel by then. Reply delays a read's RDMA and the response.
	Fetch, Backend, Reply time.Duration
	// Stuck holds the command in the backend until Target.Unstick.
	Stuck bool
	// HoldsChannel leaves the channel's later IUs unread while the command is in the backend, as a file LUN
	// does to Linux's target. No reset sees them, and they are read even if the channel has closed since.
	HoldsChannel bool
	// Drop loses the response and its credit. Repeat sends it twice.
	Drop, Repeat bool

	// Status or Sense fails the command without running it, unless the target refuses it anyway.
	// A recovered error does run. Either makes task management answer "failed".
	Status Status
	Sense  Sense
	// ShortBytes leaves the end of a READ or WRITE undone, and reports it as a residual.
	ShortBytes int

	// Data rewrites the data of a command that reports something, and Response the SRP_RSP.
	Data, Response func([]byte) []byte
}
