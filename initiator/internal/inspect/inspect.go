// Package inspect asks a LUN what it is, and holds what it says about itself.
package inspect

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"srpd/initiator/internal/scsi"
)

const (
	// FreshFor is how long a LUN's identity is taken on trust. A LUN can be swapped under a live
	// session with no unit attention, as LIO does it.
	FreshFor = 250 * time.Millisecond
	// maxRestarts bounds the unit attentions that one inspection clears.
	maxRestarts = 16
	headerBytes = 4
	// maxGuessBytes fits the one byte that the length had before SPC-3.
	maxGuessBytes = 255
)

// A Depth says how much an inspection asks.
type Depth uint8

// The depths.
const (
	IdentityOnly Depth = iota
	Thorough
)

// Outcomes that callers tell apart.
var (
	ErrNoLUN    = errors.New("the target has no disk at this LUN")
	ErrRestless = errors.New("the target keeps reporting that it has changed")
)

// An Error is a question that got no usable answer this time.
type Error struct {
	question string
	result   scsi.Result
}

func (e *Error) Error() string { return e.question + " failed: " + e.result.Error() }

// A LUN is what an inspection needs of its subject.
type LUN interface {
	Now() time.Duration
	Ask(cdb scsi.CDB, length int, done func([]byte, scsi.Result))
	// Neighbour is the latest that any LUN of its connection has said.
	Neighbour() *Info
	// Distrust says that the LUN has changed, so that I/O must wait for the outcome.
	Distrust()
	Inspected(v *Inspection, err error)
}

// An Inspection puts the questions to one LUN, one at a time.
type Inspection struct {
	Info
	Depth   Depth
	Began   time.Duration
	NamedAt time.Duration // When the identity was read.

	lun      LUN
	namingAt time.Duration // When the first part of the identity was.
	next     int
	asked    int // Bytes.
	restarts int
	// outdated says that the LUN may have changed since the first answer.
	outdated bool
	// An inspection that took long enough for a swap ends by checking that the LUN still has its first name.
	rechecking bool
	firstName  string
}

// Start begins an inspection of a LUN that last said what known holds. Its outcome never comes from
// inside this call.
func Start(lun LUN, depth Depth, known *Info) *Inspection {
	v := &Inspection{lun: lun, Depth: depth, Began: lun.Now(), Info: Info{pageBytes: known.pageBytes}}
	if v.pageBytes == nil {
		v.pageBytes = map[scsi.Page]int{}
	}
	if depth == IdentityOnly {
		v.pages = known.pages
		if !slices.ContainsFunc(questions, func(q question) bool { return v.wants(&q) }) {
			v.Depth, v.pages = Thorough, nil
		}
	}
	v.askNext()
	return v
}

// Restart makes the inspection begin again, thoroughly, after the answer that it is waiting for.
func (v *Inspection) Restart() { v.outdated = true }

// wants leaves out the pages that the LUN does not list, as Linux does: some devices hang on those.
// LIO lists none for a LUN with no serial, and yet has limits to state.
func (v *Inspection) wants(q *question) bool {
	return (q.identity || v.Depth == Thorough && !v.rechecking) && (q.when == nil || q.when(&v.Info)) &&
		(!q.vpd || len(v.pages) == 0 || slices.Contains(v.pages, q.page))
}

func (v *Inspection) askNext() {
	if v.outdated {
		*v = Inspection{lun: v.lun, Depth: Thorough, Began: v.Began, restarts: v.restarts + 1, Info: Info{pageBytes: v.pageBytes}}
		if v.restarts > maxRestarts {
			v.lun.Inspected(v, ErrRestless)
			return
		}
	}
	for ; v.next < len(questions); v.next++ {
		if q := &questions[v.next]; v.wants(q) {
			v.ask(q)
			return
		}
	}
	switch {
	case v.rechecking && v.Fingerprint() != v.firstName:
		v.outdated = true
		v.lun.Distrust()
		v.askNext()
	case !v.rechecking && v.Depth == Thorough && v.lun.Now()-v.namingAt >= FreshFor:
		v.rechecking, v.firstName = true, v.Fingerprint()
		v.next, v.Serial, v.Designators = 0, nil, scsi.Designators{}
		v.askNext()
	default:
		if v.NamedAt == 0 { // It lists neither page.
			v.NamedAt = v.lun.Now()
		}
		v.settleAccess()
		v.lun.Inspected(v, nil)
	}
}

// likelyBytes is no more than a page has, since old devices fail on that, and Linux asks for its header first.
// But a LUN of the same model has shown the length, which spares a large target a third of its first questions.
func (v *Inspection) likelyBytes(page scsi.Page) int {
	n := v.pageBytes[page]
	if like := v.lun.Neighbour(); n == 0 && like.Inquiry == v.Inquiry {
		n = min(like.pageBytes[page], maxGuessBytes)
	}
	return max(n, headerBytes)
}

func (v *Inspection) ask(q *question) {
	cdb := q.cdb
	v.asked = q.length
	if q.vpd {
		v.asked = v.likelyBytes(q.page)
		cdb = scsi.VPD(q.page, v.asked)
	}
	v.lun.Ask(cdb, v.asked, v.hear)
}

func (v *Inspection) hear(data []byte, r scsi.Result) {
	q := &questions[v.next]
	if q.identity {
		v.NamedAt = v.lun.Now()
		v.namingAt = cmp.Or(v.namingAt, v.NamedAt)
	}
	again, err := v.record(q, data, r)
	if err != nil && !v.outdated {
		v.lun.Inspected(v, err)
		return
	}
	if !again {
		v.next++
	}
	v.askNext()
}

func (v *Inspection) record(q *question, data []byte, r scsi.Result) (again bool, err error) {
	guessed := q.vpd && v.pageBytes[q.page] == 0 && v.asked > headerBytes
	if a := r.Action(); guessed && (a == scsi.Unsupported || a == scsi.Fail || a == scsi.PathFault) {
		v.pageBytes[q.page] = headerBytes // It may have refused only the length.
		return true, nil
	}
	switch r.Action() {
	case scsi.Done:
		return v.parse(q, data)
	case scsi.Attend:
		// Every LUN reports it when any is mapped, and the first question comes before any answer.
		if r.Sense.Code == scsi.LUNsChanged && v.next == 0 && v.restarts < maxRestarts {
			v.restarts++
			return true, nil
		}
		v.outdated = true
		v.lun.Distrust()
		return false, nil
	case scsi.Unreachable:
		if r.Sense.Code == scsi.NoSuchLUN {
			return false, ErrNoLUN
		}
		if !q.identity {
			v.NotReady = r.Sense
			return false, nil
		}
	case scsi.Unsupported:
		return false, nil
	case scsi.Fail, scsi.PathFault:
		if q.optional {
			return false, nil
		}
	case scsi.Retry, scsi.RetryLater:
	}
	return false, &Error{q.name, r}
}

func (v *Inspection) parse(q *question, data []byte) (again bool, err error) {
	if q.parse == nil {
		return false, nil
	}
	cdb := q.cdb
	if q.vpd {
		cdb = scsi.VPD(q.page, v.asked)
	}
	if scsi.NotADisk(cdb, data) {
		return false, ErrNoLUN
	}
	if n := min(scsi.PageBytes(data, q.page), maxBytes); q.vpd && n > 0 {
		// The second try counts as a restart, or a page that kept growing would be asked for without end.
		v.pageBytes[q.page] = n
		if n > v.asked && v.restarts < maxRestarts {
			if v.asked > headerBytes {
				v.restarts++
			}
			return true, nil
		}
	}
	return false, q.parse(&v.Info, data)
}
