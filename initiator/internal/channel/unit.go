package channel

import (
	"time"

	"srpd/descriptors"
	"srpd/initiator/internal/scsi"
)

// A UnitOwner hears what concerns one LUN.
type UnitOwner interface {
	// Wake says that a task has ended, or that there may be room for one.
	Wake()
	// HandleSense passes on the sense data of a query.
	HandleSense(scsi.Sense)
	// Aborting says that a command has timed out.
	Aborting()
	// Stalled says, at every tick, that the abort has timed out too.
	Stalled()
	// ResponseLost says that a command was given up on a live connection. Its response may have
	// carried a unit attention.
	ResponseLost()
}

// A stage says how far error recovery has come for a unit.
//
//	idle     → aborting  a command is overdue
//	aborting → stalled   the ABORT TASK is overdue too
//	aborting → idle      it was answered
//	stalled  → idle      it was answered, and so was one for each write that was given up
type stage uint8

const (
	idle stage = iota
	aborting
	stalled
)

// A Unit is one LUN, as the successive channels of a session see it.
type Unit struct {
	owner        UnitOwner
	lun          descriptors.LUN
	channel      *Channel // If it has left the first of its group.
	inFlight     int
	exposedBytes int64
	starved      bool
	paused       bool
	took         time.Duration // Its latest task.
	// cleanAt is the latest command whose answer showed that there was no unit attention.
	cleanAt descriptors.Tag
	// flush is the LUN on a channel for flushes. That unit has none itself.
	flush *Unit

	stage stage
	abort *abort // The one that is awaited.
	// running holds the writes that were given up in a stall, until the target says that each has ended.
	running []descriptors.Tag
}

// NewUnit returns an idle unit.
func NewUnit(lun descriptors.LUN, owner UnitOwner) *Unit {
	return &Unit{owner: owner, lun: lun, flush: &Unit{owner: owner, lun: lun}}
}

// LUN is the unit's number on the wire.
func (u *Unit) LUN() descriptors.LUN { return u.lun }

// InFlight counts its tasks of every kind.
func (u *Unit) InFlight() int { return u.inFlight + u.flush.inFlight }

// PauseQueries keeps queries back, or lets them go again. A LUN reset might swallow one.
func (u *Unit) PauseQueries(on bool) { u.paused = on }

// Stalled reports whether the LUN leaves an ABORT TASK unanswered.
func (u *Unit) Stalled() bool { return u.stage == stalled || u.flush.stage == stalled }

// HoldsWrites reports whether writes that were given up are known to be running still. A LUN
// reset's answer does not end that: SCST's does not wait for the commands of a LUN that has been
// unmapped since, though its ABORT TASK does.
func (u *Unit) HoldsWrites() bool { return len(u.running) > 0 }

// ChannelLost forgets what belonged to the last channel.
func (u *Unit) ChannelLost() {
	for _, u := range [...]*Unit{u, u.flush} {
		u.channel, u.starved, u.stage, u.abort, u.running = nil, false, idle, nil, nil
	}
}
