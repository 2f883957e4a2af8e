package inspect

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"

	"srpd/initiator/internal/scsi"
)

// Access is an ALUA state in words. It is empty if the target reports none.
type Access string

// The ALUA states.
const (
	Optimized     Access = "optimized"
	NonOptimized  Access = "non-optimized"
	Standby       Access = "standby"
	Unavailable   Access = "unavailable"
	Offline       Access = "offline"
	Transitioning Access = "transitioning"
)

// Passive reports whether the port takes no I/O, and is not about to.
func (a Access) Passive() bool { return a == Standby || a == Unavailable || a == Offline }

var accessOf = map[scsi.AccessState]Access{
	scsi.Optimized: Optimized, scsi.NonOptimized: NonOptimized, scsi.LBADependent: NonOptimized,
	scsi.Standby: Standby, scsi.Unavailable: Unavailable, scsi.Offline: Offline,
	scsi.Transitioning: Transitioning,
}

var accessOfSense = map[scsi.Code]Access{
	scsi.ALUAStandby: Standby, scsi.ALUATransition: Transitioning,
	scsi.ALUAUnavailable: Unavailable, scsi.ALUAOffline: Offline,
}

// Info is what a LUN says about itself on one path.
type Info struct {
	Inquiry     scsi.InquiryData
	Serial      []byte
	Designators scsi.Designators
	Access      Access
	// NotReady is set if the LUN takes no I/O here. What follows it may then be missing.
	NotReady scsi.Sense

	Capacity     scsi.Capacity
	Mode         scsi.Mode
	Limits       scsi.Limits
	Provisioning scsi.Provisioning
	Rotational   bool

	pages []scsi.Page
	// pageBytes is how long each page was, which spares the next inspection asking first.
	pageBytes map[scsi.Page]int
}

// Ready reports whether the LUN takes I/O here.
func (f *Info) Ready() bool { return f.NotReady.Key == scsi.NoSense && !f.Inquiry.Disconnected }

// settleAccess weighs the three ways in which a target states it. SCST gives an offline port the
// sense of an unavailable one.
func (f *Info) settleAccess() {
	switch bySense := accessOfSense[f.NotReady.Code]; {
	case bySense == Unavailable && f.Access == Offline:
	case bySense != "":
		f.Access = bySense
	case f.Inquiry.Disconnected && !f.Access.Passive():
		f.Access = Unavailable
	}
}

// Unfit says why the LUN takes no I/O on this path, or "" if it does.
func (f *Info) Unfit() string {
	switch {
	case f.Access != "" && f.Access != Optimized && f.Access != NonOptimized:
		return "its port group is " + string(f.Access)
	case !f.Ready():
		return "the target says " + f.NotReady.String()
	case f.Capacity.Bytes == 0:
		return "it does not report its capacity"
	}
	return ""
}

// Fingerprint digests every name that a LUN has. The NAA alone would not do: LIO makes it from the
// hex digits of the serial, so "lun-1" and "lun-10" share one.
//
// Fingerprints and IDs are stored, and name devices. They must never change for the same LUN.
func (f *Info) Fingerprint() string {
	if !f.Designators.Unique && len(f.Serial) == 0 {
		return ""
	}
	text := fmt.Appendf(nil, "%x", f.Serial)
	for _, name := range f.Designators.Unit {
		text = fmt.Appendf(text, " %x", name)
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}
