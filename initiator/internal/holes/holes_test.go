package holes_test

import (
	"slices"
	"testing"
	"time"

	"srpd/initiator/internal/holes"
	"srpd/initiator/internal/parttest"
	"srpd/initiator/internal/policy"
)

type busyDisk struct{}

func (busyDisk) Quiet() bool        { return false }
func (busyDisk) WritesSent() uint64 { return 0 }

func TestARangeThatCannotBeAskedAboutIsData(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{})
	finder := holes.New(r.Group, busyDisk{})
	r.Step = finder.Step
	var got []holes.Extent
	finder.Ask(0, 4096, func(extents []holes.Extent) { got = extents })
	r.Run(time.Millisecond)
	if !slices.Equal(got, []holes.Extent{{Length: 4096}}) || finder.Waiting() || len(r.Seen) > 0 {
		t.Errorf("%+v, after %d commands", got, len(r.Seen))
	}
}
