package doctor

import (
	"slices"
	"strings"
	"testing"
)

func TestZeroInitiatorIDIsExplained(t *testing.T) {
	p := newPatient(t)
	p.Status.Targets[0].Paths[0].InitiatorID = strings.Repeat("0", 32)
	findings := p.Examine().Findings
	if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Level == Warn && strings.Contains(f.Fix, `"srpd identity a/1"`) }) {
		t.Errorf("got %+v", findings)
	}
}
