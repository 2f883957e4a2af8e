package wake

import "testing"

func TestATableWakesOnlyThoseWhoWatchTheKey(t *testing.T) {
	var table Table[string]
	first, stopFirst := table.Watch("a")
	second, stopSecond := table.Watch("a")
	other, stopOther := table.Watch("b")
	stopFirst()
	table.Raise("a")
	table.Raise("a")
	if len(first) != 0 || len(second) != 1 || len(other) != 0 {
		t.Errorf("woken: %d, %d and %d", len(first), len(second), len(other))
	}
	stopSecond()
	stopOther()
	if len(table.waiting) != 0 {
		t.Errorf("it keeps %v", table.waiting)
	}
}
