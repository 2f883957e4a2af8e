package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/text"
)

// A Severity is also the exit code of a Nagios plugin.
type Severity int

// The severities.
const (
	Healthy Severity = iota
	Warning
	Critical
	Unknown // The check itself failed.
)

func (s Severity) String() string { return [...]string{"OK", "WARNING", "CRITICAL", "UNKNOWN"}[s] }

// MarshalText gives the word in lower case.
func (s Severity) MarshalText() ([]byte, error) { return []byte(strings.ToLower(s.String())), nil }

// A Problem is one thing that a monitor should hear of.
type Problem struct {
	Severity Severity `json:"severity"`
	Detail   string   `json:"detail"`
}

// Health sums a daemon up for a monitor. Its problems are in order, the worst first.
type Health struct {
	Severity Severity  `json:"severity"`
	Problems []Problem `json:"problems"`
	Devices  int       `json:"devices"`
	Paths    int       `json:"paths"`
	PathsUp  int       `json:"paths_up"`
}

// HealthOf takes the outcome of a call for the status, and how many exports exist on the host.
func HealthOf(status control.Status, err error, exports int) Health {
	h := Health{Problems: []Problem{}, Devices: len(status.Devices)}
	switch {
	case errors.Is(err, control.ErrNoDaemon) && exports > 0:
		h.add(Critical, "the daemon is not running, and I/O waits on %d of its exports", exports)
	case errors.Is(err, control.ErrNoDaemon):
		h.add(Warning, "the daemon is not running")
	case errors.Is(err, control.ErrNoPrivilege):
		h.add(Unknown, "%v", err)
	case err != nil:
		h.add(Critical, "%v", err)
	}
	for _, d := range status.Devices {
		h.device(d)
	}
	for _, t := range status.Targets {
		h.target(t)
	}
	h.daemon(status)
	slices.SortStableFunc(h.Problems, func(a, b Problem) int { return cmp.Compare(b.Severity, a.Severity) })
	return h
}

func (h *Health) add(s Severity, format string, args ...any) {
	h.Severity = max(h.Severity, s)
	h.Problems = append(h.Problems, Problem{s, text.Clean(fmt.Sprintf(format, args...))})
}

func (h *Health) device(d control.Device) {
	name := d.Label()
	if d.Lost {
		h.add(Critical, "%s may have lost writes", name)
	}
	switch {
	case d.State != control.DeviceUp && d.State != control.DeviceDegraded:
		h.add(Critical, "%s is %s", name, d.State)
	case d.PathsLost > 0:
		h.add(Warning, "%s has lost %d of its paths", name, d.PathsLost)
	}
	if isStuck(d) {
		h.add(Warning, "%s has left a command unanswered for %.0f s", name, d.OldestSeconds)
	}
	if d.Reservation != nil && d.Reservation.KeptOut && d.State != control.DevicePreempted {
		h.add(Warning, "a reservation keeps this host from writing %s", name)
	}
	if d.Warning != "" {
		h.add(Warning, "%s: %s", name, d.Warning)
	}
}

func (h *Health) target(t control.Target) {
	if t.State == control.TargetNoLUNs {
		h.add(Warning, "%s offers no LUNs", t.Name)
	}
	for _, p := range t.Paths {
		for _, l := range p.LUNs {
			if l.State == string(initiator.PathUnconfirmed) {
				h.add(Warning, "LUN %d on %s is unconfirmed", l.LUN, p.Name)
			}
		}
		h.Paths++
		switch initiator.SessionState(p.State) {
		case initiator.SessionUp:
			h.PathsUp++
		case initiator.SessionDisabled, control.PathUnused:
		default:
			h.add(Warning, "path %s is %s", p.Name, p.State)
		}
	}
}

func (h *Health) daemon(s control.Status) {
	for _, l := range s.AbsentLosses {
		h.add(Critical, "%s may have lost writes", l.ID)
	}
	for _, d := range s.Unserved {
		h.add(Critical, "%s is not served by this daemon", d.Path)
	}
	if s.Config.Error != "" {
		h.add(Warning, "the config is refused, and the last good one is in force")
	}
	for _, table := range s.Config.UnmatchedLUNs {
		h.add(Warning, "%s", table)
	}
	if s.StateError != "" {
		h.add(Warning, "the state folder is out of date")
	}
	if s.MetricsError != "" {
		h.add(Warning, "%s", s.MetricsError)
	}
}

// problemsInLine keeps the line short enough for a pager.
const problemsInLine = 4

// String is a plugin's line, with its performance data after the bar.
func (h Health) String() string {
	var parts []string
	for _, p := range h.Problems[:min(len(h.Problems), problemsInLine)] {
		parts = append(parts, strings.ReplaceAll(p.Detail, "|", "?"))
	}
	if more := len(h.Problems) - len(parts); more > 0 {
		parts = append(parts, fmt.Sprintf("and %d more", more))
	}
	summary := cmp.Or(strings.Join(parts, "; "), fmt.Sprintf("devices: %d, paths up: %d of %d", h.Devices, h.PathsUp, h.Paths))
	return fmt.Sprintf("SRPD %v - %s | devices=%d paths=%d paths_up=%d", h.Severity, summary, h.Devices, h.Paths, h.PathsUp)
}
