package policy

import (
	"slices"
	"testing"
	"time"
)

func TestTheSaferOfTwoSettingsHoldsInEitherOrder(t *testing.T) {
	fast := Settings{Sharing: SharingExclusive, Fence: FenceNone, Hold: time.Hour}.WithDefaults().Policy()
	usual := Settings{}.WithDefaults().Policy()
	for _, p := range []Policy{fast.Safer(usual), usual.Safer(fast)} {
		if p.Cache != UnflushedFUA || p.Fence != FenceLUNReset || p.Hold != time.Hour || p.ReplayWithin != DefaultHold {
			t.Errorf("%+v", p)
		}
		want := []string{"sharing = shared", "unflushed_writes = fua", "fence = lun-reset"}
		if got := p.Overruled(fast); !slices.Equal(got, want) {
			t.Errorf("overruled: %q", got)
		}
	}
}

func TestOnlyExclusiveOrAChosenRuleAnswersEarly(t *testing.T) {
	for _, test := range []struct {
		Settings
		want Unflushed
	}{
		{Settings{}, UnflushedFUA},
		{Settings{Sharing: SharingShared}, UnflushedFUA},
		{Settings{Sharing: SharingExclusive}, UnflushedReplay},
		{Settings{Sharing: SharingExclusive, Unflushed: UnflushedFUA}, UnflushedFUA},
		{Settings{Unflushed: UnflushedTrust}, UnflushedTrust},
	} {
		if got := test.Policy().Cache; got != test.want {
			t.Errorf("%+v gives %v", test.Settings, got)
		}
	}
}
