// Package inspect asks a LUN what it is, and holds what it says about itself.
package inspect

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"srpd/initiator/internal/scsi"
)

const (
	// FreshFor is how long a LUN's identity is taken on trust. A LUN can be swapped under a live
	// session with no unit attention, as LIO does it.
	FreshFor = 250 * time.Millisecond
	// maxRestarts bounds the unit attentions that one inspection clears.
	maxRestarts = 16
	slotBytes   = 4096
)

// Access is an ALUA state in words. It is empty if the target reports none.
type Access string

// The ALUA states.
const (
	Optimized     Access = "optimized"
	NonOptimized  Access = "non-optimized"
	Standby       Access = "standby"
	Unavailable   Access = "unavailable"
	Transitioning Access = "transitioning"
)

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
}

// A Depth says how much an inspection asks.
type Depth uint8

// The depths.
const (
	IdentityOnly Depth = iota
	Thorough
)

// A question is one command of an inspection.
type question struct {
	name     string
	cdb      scsi.CDB
	length   int
	identity bool             // An IdentityOnly inspection asks it too.
	when     func(*Info) bool // Nil means always.
	// optional says that any refusal is an answer. Otherwise only "unsupported" is, since a passing
	// fault must not be taken for a LUN without, say, a serial.
	optional bool
	parse    func(f *Info, data []byte) error
}

// Outcomes that callers tell apart.
var (
	ErrNoLUN    = errors.New("the target has no disk at this LUN")
	ErrRestless = errors.New("the target keeps reporting that it has changed")
)

// Ready reports whether the LUN takes I/O here.
func (f *Info) Ready() bool { return f.NotReady.Key == scsi.NoSense }

// questions come in an order that lets a standby or unavailable path get as far as its identity.
var questions = []question{
	{name: "TEST UNIT READY", cdb: scsi.TestUnitReady(), optional: true},
	{name: "INQUIRY", cdb: scsi.Inquiry(96), length: 96, parse: func(f *Info, b []byte) (err error) {
		if f.Inquiry, err = scsi.ParseInquiry(b); err == nil && !f.Inquiry.Disk {
			return ErrNoLUN
		}
		return err
	}},
	{name: "INQUIRY for the serial", cdb: scsi.VPD(scsi.PageSerial, 512), length: 512, identity: true,
		parse: func(f *Info, b []byte) (err error) { f.Serial, err = scsi.ParseSerial(b); return }},
	{name: "INQUIRY for designators", cdb: scsi.VPD(scsi.PageDesignators, slotBytes), length: slotBytes, identity: true,
		parse: func(f *Info, b []byte) (err error) { f.Designators, err = scsi.ParseDesignators(b); return }},
	{name: "REPORT TARGET PORT GROUPS", cdb: scsi.ReportPortGroups(slotBytes), length: slotBytes, optional: true,
		when: func(f *Info) bool { return f.Inquiry.ALUA && f.Designators.HasPortGroup },
		parse: func(f *Info, b []byte) error {
			// A reply that makes no sense leaves the path as usable as TEST UNIT READY found it.
			if state, err := scsi.ParsePortGroups(b, f.Designators.PortGroup); err == nil {
				f.Access = accessOf[state]
			}
			return nil
		}},
	{name: "START STOP UNIT", cdb: scsi.StartUnit(), optional: true,
		when: func(f *Info) bool { return f.NotReady.Code == scsi.NeedsStart }},
	{name: "READ CAPACITY(16)", cdb: scsi.ReadCapacity16(32), length: 32, when: (*Info).Ready,
		parse: func(f *Info, b []byte) (err error) { f.Capacity, err = scsi.ParseCapacity16(b); return }},
	{name: "READ CAPACITY(10)", cdb: scsi.ReadCapacity10(), length: 8,
		when:  func(f *Info) bool { return f.Ready() && f.Capacity.Bytes == 0 },
		parse: func(f *Info, b []byte) (err error) { f.Capacity, err = scsi.ParseCapacity10(b); return }},
	{name: "MODE SENSE", cdb: scsi.ModeSenseCaching(252), length: 252, when: (*Info).Ready, optional: true,
		parse: func(f *Info, b []byte) error { f.Mode = scsi.ParseMode(b); return nil }},
	{name: "INQUIRY for limits", cdb: scsi.VPD(scsi.PageLimits, 64), length: 64, when: (*Info).Ready,
		parse: func(f *Info, b []byte) error { f.Limits = scsi.ParseLimits(b); return nil }},
	{name: "INQUIRY for characteristics", cdb: scsi.VPD(scsi.PageCharacteristics, 64), length: 64, when: (*Info).Ready, optional: true,
		parse: func(f *Info, b []byte) error { f.Rotational = scsi.ParseRotational(b); return nil }},
	{name: "INQUIRY for provisioning", cdb: scsi.VPD(scsi.PageProvisioning, 64), length: 64, optional: true,
		when:  func(f *Info) bool { return f.Ready() && f.Capacity.Thin },
		parse: func(f *Info, b []byte) error { f.Provisioning = scsi.ParseProvisioning(b); return nil }},
}

var accessOf = map[scsi.AccessState]Access{
	scsi.Optimized: Optimized, scsi.NonOptimized: NonOptimized, scsi.LBADependent: NonOptimized,
	scsi.Standby: Standby, scsi.Unavailable: Unavailable, scsi.Offline: Unavailable,
	scsi.Transitioning: Transitioning,
}

var accessOfSense = map[scsi.Code]Access{
	scsi.ALUAStandby: Standby, scsi.ALUATransition: Transitioning,
	scsi.ALUAUnavailable: Unavailable, scsi.ALUAOffline: Unavailable,
}

// A LUN is what an inspection needs of its subject.
type LUN interface {
	Now() time.Duration
	Ask(cdb scsi.CDB, length int, done func([]byte, scsi.Result))
	// Distrust says that the LUN has changed, so that I/O must wait for the outcome.
	Distrust()
	Inspected(v *Inspection, err error)
}

// An Inspection puts the questions to one LUN, one at a time.
type Inspection struct {
	lun      LUN
	Depth    Depth
	next     int
	restarts int
	NamedAt  time.Duration // When the identity was read.
	// outdated says that the LUN may have changed since the first answer.
	outdated bool
	// An inspection that took long enough for a swap ends by checking that the LUN still has its first name.
	rechecking bool
	firstName  string
	Info
}

// Start begins an inspection. Its outcome never comes from inside this call.
func Start(lun LUN, depth Depth) *Inspection {
	v := &Inspection{lun: lun, Depth: depth}
	v.askNext()
	return v
}

// Restart makes the inspection begin again, thoroughly, after the answer that it is waiting for.
func (v *Inspection) Restart() { v.outdated = true }

func (v *Inspection) askNext() {
	if v.outdated {
		if *v = (Inspection{lun: v.lun, Depth: Thorough, restarts: v.restarts + 1}); v.restarts > maxRestarts {
			v.lun.Inspected(v, ErrRestless)
			return
		}
	}
	for ; v.next < len(questions); v.next++ {
		if q := &questions[v.next]; (q.identity || v.Depth == Thorough && !v.rechecking) && (q.when == nil || q.when(&v.Info)) {
			v.lun.Ask(q.cdb, q.length, v.hear)
			return
		}
	}
	switch {
	case v.rechecking && v.Fingerprint() != v.firstName:
		v.outdated = true
		v.lun.Distrust()
		v.askNext()
	case !v.rechecking && v.lun.Now()-v.NamedAt >= FreshFor:
		v.rechecking, v.firstName = true, v.Fingerprint()
		v.next, v.Serial, v.Designators = 0, nil, scsi.Designators{}
		v.askNext()
	default:
		v.Access = cmp.Or(accessOfSense[v.NotReady.Code], v.Access)
		v.lun.Inspected(v, nil)
	}
}

func (v *Inspection) hear(data []byte, r scsi.Result) {
	if questions[v.next].identity {
		v.NamedAt = v.lun.Now()
	}
	if err := v.record(&questions[v.next], data, r); err != nil && !v.outdated {
		v.lun.Inspected(v, err)
		return
	}
	v.next++
	v.askNext()
}

func (v *Inspection) record(q *question, data []byte, r scsi.Result) error {
	switch r.Action() {
	case scsi.Done:
		if q.parse == nil {
			return nil
		}
		if scsi.NotADisk(q.cdb, data) {
			return ErrNoLUN
		}
		return q.parse(&v.Info, data)
	case scsi.Attend:
		v.outdated = true
		v.lun.Distrust()
		return nil
	case scsi.Unreachable:
		if r.Sense.Code == scsi.NoSuchLUN {
			return ErrNoLUN
		}
		if !q.identity {
			v.NotReady = r.Sense
			return nil
		}
	case scsi.Unsupported:
		return nil
	case scsi.Fail:
		if q.optional {
			return nil
		}
	case scsi.Retry, scsi.RetryLater:
	}
	return &Error{q.name, r}
}

// An Error is a question that got no usable answer this time.
type Error struct {
	question string
	result   scsi.Result
}

func (e *Error) Error() string { return e.question + " failed: " + e.result.Error() }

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
