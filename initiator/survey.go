package initiator

import (
	"errors"
	"time"

	"srpd/initiator/internal/scsi"
)

// maxAttentions bounds the unit attentions that one survey clears.
const maxAttentions = 16

// facts is what a LUN says about itself on one path.
type facts struct {
	inquiry     scsi.InquiryData
	serial      []byte
	designators scsi.Designators
	access      Access
	// notReady is set if the LUN takes no I/O here. What follows it may then be missing.
	notReady scsi.Sense

	capacity     scsi.Capacity
	mode         scsi.Mode
	limits       scsi.Limits
	provisioning scsi.Provisioning
	rotational   bool
}

// A depth says how much a survey asks.
type depth uint8

const (
	identityOnly depth = iota
	thorough
)

// A question is one command of a survey.
type question struct {
	name     string
	cdb      scsi.CDB
	length   int
	identity bool              // An identityOnly survey asks it too.
	when     func(*facts) bool // Nil means always.
	// optional says that any refusal is an answer. Otherwise only "unsupported" is, since a passing
	// fault must not be taken for a LUN without, say, a serial.
	optional bool
	parse    func(f *facts, data []byte) error
}

var (
	errNoLUN    = errors.New("the target has no disk at this LUN")
	errRestless = errors.New("the target keeps reporting that it has changed")
)

func ready(f *facts) bool { return f.notReady.Key == scsi.NoSense }

// questions come in an order that lets a standby or unavailable path get as far as its identity.
var questions = []question{
	{name: "TEST UNIT READY", cdb: scsi.TestUnitReady(), optional: true},
	{name: "INQUIRY", cdb: scsi.Inquiry(96), length: 96, parse: func(f *facts, b []byte) (err error) {
		if f.inquiry, err = scsi.ParseInquiry(b); err == nil && !f.inquiry.Disk {
			return errNoLUN
		}
		return err
	}},
	{name: "INQUIRY for the serial", cdb: scsi.VPD(scsi.PageSerial, 512), length: 512, identity: true,
		parse: func(f *facts, b []byte) (err error) { f.serial, err = scsi.ParseSerial(b); return }},
	{name: "INQUIRY for designators", cdb: scsi.VPD(scsi.PageDesignators, slotBytes), length: slotBytes, identity: true,
		parse: func(f *facts, b []byte) (err error) { f.designators, err = scsi.ParseDesignators(b); return }},
	{name: "REPORT TARGET PORT GROUPS", cdb: scsi.ReportPortGroups(slotBytes), length: slotBytes, optional: true,
		when: func(f *facts) bool { return f.inquiry.ALUA && f.designators.HasPortGroup },
		parse: func(f *facts, b []byte) error {
			// A reply that makes no sense leaves the path as usable as TEST UNIT READY found it.
			if state, err := scsi.ParsePortGroups(b, f.designators.PortGroup); err == nil {
				f.access = accessOf[state]
			}
			return nil
		}},
	{name: "START STOP UNIT", cdb: scsi.StartUnit(), optional: true,
		when: func(f *facts) bool { return f.notReady.Code == scsi.NeedsStart }},
	{name: "READ CAPACITY(16)", cdb: scsi.ReadCapacity16(32), length: 32, when: ready,
		parse: func(f *facts, b []byte) (err error) { f.capacity, err = scsi.ParseCapacity16(b); return }},
	{name: "READ CAPACITY(10)", cdb: scsi.ReadCapacity10(), length: 8,
		when:  func(f *facts) bool { return ready(f) && f.capacity.Bytes == 0 },
		parse: func(f *facts, b []byte) (err error) { f.capacity, err = scsi.ParseCapacity10(b); return }},
	{name: "MODE SENSE", cdb: scsi.ModeSenseCaching(252), length: 252, when: ready, optional: true,
		parse: func(f *facts, b []byte) error { f.mode = scsi.ParseMode(b); return nil }},
	{name: "INQUIRY for limits", cdb: scsi.VPD(scsi.PageLimits, 64), length: 64, when: ready,
		parse: func(f *facts, b []byte) error { f.limits = scsi.ParseLimits(b); return nil }},
	{name: "INQUIRY for characteristics", cdb: scsi.VPD(scsi.PageCharacteristics, 64), length: 64, when: ready, optional: true,
		parse: func(f *facts, b []byte) error { f.rotational = scsi.ParseRotational(b); return nil }},
	{name: "INQUIRY for provisioning", cdb: scsi.VPD(scsi.PageProvisioning, 64), length: 64, optional: true,
		when:  func(f *facts) bool { return ready(f) && f.capacity.Thin },
		parse: func(f *facts, b []byte) error { f.provisioning = scsi.ParseProvisioning(b); return nil }},
}

var accessOf = map[scsi.AccessState]Access{
	scsi.Optimized: AccessOptimized, scsi.NonOptimized: AccessNonOptimized, scsi.LBADependent: AccessNonOptimized,
	scsi.Standby: AccessStandby, scsi.Unavailable: AccessUnavailable, scsi.Offline: AccessUnavailable,
	scsi.Transitioning: AccessTransitioning,
}

var accessOfSense = map[scsi.Code]Access{
	scsi.ALUAStandby: AccessStandby, scsi.ALUATransition: AccessTransitioning,
	scsi.ALUAUnavailable: AccessUnavailable, scsi.ALUAOffline: AccessUnavailable,
}

// A survey puts the questions to one LUN, one at a time.
type survey struct {
	p        *path
	depth    depth
	next     int
	restarts int
	namedAt  time.Duration // When the identity was read.
	// outdated says that the LUN may have changed since the first answer.
	outdated bool
	// A survey that took long enough for a swap ends by checking that the LUN still has its first name.
	rechecking bool
	firstName  string
	facts
}

// examine starts a survey. A thorough one replaces any that is under way.
func (p *path) examine(d depth) {
	switch {
	case !p.s.Up():
	case p.survey == nil:
		p.survey = &survey{p: p, depth: d}
		p.survey.askNext()
	case d == thorough:
		p.survey.outdated = true
	}
}

func (v *survey) askNext() {
	if v.outdated {
		if *v = (survey{p: v.p, depth: thorough, restarts: v.restarts + 1}); v.restarts > maxAttentions {
			v.p.surveyed(v, errRestless)
			return
		}
	}
	for ; v.next < len(questions); v.next++ {
		if q := &questions[v.next]; (q.identity || v.depth == thorough && !v.rechecking) && (q.when == nil || q.when(&v.facts)) {
			v.p.s.ch.ask(v.p, q.cdb, q.length, v.hear)
			return
		}
	}
	switch {
	case v.rechecking && v.fingerprint() != v.firstName:
		v.outdated = true
		v.p.distrust()
		v.askNext()
	case !v.rechecking && v.p.s.in.now()-v.namedAt >= freshFor:
		v.rechecking, v.firstName = true, v.fingerprint()
		v.next, v.serial, v.designators = 0, nil, scsi.Designators{}
		v.askNext()
	default:
		v.p.surveyed(v, nil)
	}
}

func (v *survey) hear(data []byte, r scsi.Result) {
	if questions[v.next].identity {
		v.namedAt = v.p.s.in.now()
	}
	if err := v.record(&questions[v.next], data, r); err != nil && !v.outdated {
		v.p.surveyed(v, err)
		return
	}
	v.next++
	v.askNext()
}

func (v *survey) record(q *question, data []byte, r scsi.Result) error {
	switch r.Action() {
	case scsi.Done:
		if q.parse == nil {
			return nil
		}
		if scsi.NotADisk(q.cdb, data) {
			return errNoLUN
		}
		return q.parse(&v.facts, data)
	case scsi.Attend:
		v.outdated = true
		v.p.distrust()
		return nil
	case scsi.Unreachable:
		if r.Sense.Code == scsi.NoSuchLUN {
			return errNoLUN
		}
		if !q.identity {
			v.notReady = r.Sense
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
	return &surveyError{q.name, r}
}

// A surveyError is a question that got no usable answer this time.
type surveyError struct {
	question string
	result   scsi.Result
}

func (e *surveyError) Error() string { return e.question + " failed: " + e.result.Error() }
