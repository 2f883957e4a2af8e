package channel

import (
	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
)

// A UnitOwner hears what concerns one LUN.
type UnitOwner interface {
	// Wake says that a task has ended, or that there may be room for one.
	Wake()
	// HandleSense passes on the sense data of a query.
	HandleSense(scsi.Sense)
	// Aborting says that a command has timed out, and AbortFailed that its abort did not help.
	Aborting()
	AbortFailed()
}

// A stage says how far error recovery has come for a unit.
type stage uint8

const (
	idle stage = iota
	aborting
	needsReset
)

// A Unit is one LUN, as the successive channels of a session see it.
type Unit struct {
	owner    UnitOwner
	lun      descriptors.LUN
	inFlight int
	stage    stage
	starved  bool
	paused   bool
}

// NewUnit returns an idle unit.
func NewUnit(lun descriptors.LUN, owner UnitOwner) *Unit { return &Unit{owner: owner, lun: lun} }

// LUN is the unit's number on the wire.
func (u *Unit) LUN() descriptors.LUN { return u.lun }

// InFlight counts its tasks of every kind.
func (u *Unit) InFlight() int { return u.inFlight }

// PauseQueries keeps queries back, or lets them go again. A LUN reset might swallow one.
func (u *Unit) PauseQueries(on bool) { u.paused = on }

// Stuck reports whether the unit waits for a LUN reset to end its commands.
func (u *Unit) Stuck() bool { return u.stage == needsReset }

// SetStuck starts or ends that wait.
func (u *Unit) SetStuck(on bool) {
	if on {
		u.stage = needsReset
	} else if u.Stuck() {
		u.stage = idle
	}
}

// ChannelLost forgets what belonged to the last channel.
func (u *Unit) ChannelLost() {
	u.starved = false
	u.SetStuck(false)
}

func (u *Unit) abortEnded() {
	if u.stage == aborting {
		u.stage = idle
	}
}
