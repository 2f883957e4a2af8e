package discovery

import (
	"errors"
	"reflect"
	"slices"
	"testing"
	"time"

	"srpd/config"
	"srpd/transport"
	"srpd/transport/subnet"
)

var sampleGID = transport.NewGID(0xfe80<<48, 0x0200c0ffee000011)

func sampleFound(name string, pkey transport.PKey, sendBytes uint32) (Found, bool, error) {
	return newFound(transport.Endpoint{Port: transport.PortName{Device: "mlx5_0", Number: 1}}, subnet.Path{GID: sampleGID, PKey: pkey},
		subnet.Controller{GUID: 0x0200c0ffee000010, IOClass: ioClassSRP, SendBytes: sendBytes},
		subnet.Service{Name: subnet.Text{Value: name}, ID: 0x66})
}

// reachedBy is the answer of a port with one service.
func reachedBy(pkeys ...transport.PKey) *Remote {
	r := &Remote{LID: 9, GID: sampleGID}
	for _, pkey := range pkeys {
		f, _, _ := sampleFound("SRP.T10:2005C0FFEE0046A1", pkey, 996)
		r.Found = append(r.Found, f)
	}
	return r
}

func at(second int64) time.Time { return time.Unix(second, 0) }

func wantPKeys(t *testing.T, tab *table, want ...transport.PKey) {
	t.Helper()
	var got []transport.PKey
	found := tab.found()
	for _, f := range found {
		got = append(append(got, f.Target.Address.PKey), f.OtherPKeys...)
	}
	if len(found) > 1 || !slices.Equal(got, want) {
		t.Errorf("%d found, with the P_Keys %v; want %v", len(found), got, want)
	}
}

func TestNameNeverChanges(t *testing.T) {
	// printf 2005c0ffee0046a10200c0ffee000010 | sha256sum: the first 40 bits, in Crockford's base 32.
	if got := reachedBy(0xffff).Found[0].Name; got != "srp-s91acjac" {
		t.Error(got)
	}
}

func TestChosenPKeyStays(t *testing.T) {
	var tab table
	tab.record(reachedBy(0x8001), at(1))
	tab.record(reachedBy(0xffff, 0x8001, 0x8001), at(2))
	wantPKeys(t, &tab, 0x8001, 0xffff)
	if tab.record(reachedBy(0xffff, 0x8001), at(3)).changed {
		t.Error("the same answer counts as a change")
	}
	if !tab.record(reachedBy(0xffff), at(4)).changed {
		t.Error("losing the partition counts as no change")
	}
	wantPKeys(t, &tab, 0xffff)
}

func TestSilenceIsForgivenForAWhile(t *testing.T) {
	var tab table
	tab.record(reachedBy(0xffff, 0x8001), at(0))
	for miss := range int64(maxMisses) {
		wantPKeys(t, &tab, 0xffff, 0x8001)
		r := reachedBy(0x8001)
		r.fail(0xffff, subnet.ErrTimeout)
		if u := tab.record(r, at(1+miss)); (u.newProblems != "") != (miss == 0) {
			t.Errorf("miss %d logs %q", miss, u.newProblems)
		}
	}
	wantPKeys(t, &tab, 0x8001)
	if targets, silent := tab.count(); targets != 1 || silent != 1 {
		t.Errorf("%d targets, %d silent", targets, silent)
	}
}

func TestAnotherPortAtTheSameLIDInheritsNothing(t *testing.T) {
	var tab table
	tab.record(reachedBy(0xffff), at(0))
	other := &Remote{LID: 9, GID: transport.NewGID(0xfe80<<48, 1)}
	other.fail(0xffff, errors.New("busy"))
	tab.record(other, at(1))
	wantPKeys(t, &tab)
}

func TestNewestQuestionWins(t *testing.T) {
	var tab table
	tab.record(reachedBy(0xffff), at(10))
	tab.keepOnly(nil, at(9))
	wantPKeys(t, &tab, 0xffff)
	tab.keepOnly(nil, at(12))
	tab.record(reachedBy(0xffff), at(11))
	wantPKeys(t, &tab)
}

func TestTrapOutweighsLaggingRecords(t *testing.T) {
	var tab table
	tab.trapped(9, at(10))
	tab.record(reachedBy(0xffff), at(10))
	tab.keepOnly(nil, at(11))
	wantPKeys(t, &tab, 0xffff)
	tab.keepOnly(nil, at(20))
	wantPKeys(t, &tab)
}

func TestRulesMayChooseAnotherPartition(t *testing.T) {
	var tab table
	tab.record(reachedBy(0xffff, 0x8001), at(0))
	for text, want := range map[string]transport.PKey{"": 0xffff, "a pkey=8001\nd": 0x8001, "d": 0} {
		rules, err := config.ParseRules([]byte(text))
		got, allowed := tab.found()[0].Allowed(rules)
		if err != nil || allowed != (want != 0) || allowed && got.Address.PKey != want {
			t.Errorf("%q: P_Key %v, %t, %v", text, got.Address.PKey, allowed, err)
		}
	}
}

// Whatever a target calls a service, what we print of it must log in to that target and no other.
func FuzzServiceName(f *testing.F) {
	for _, name := range []string{"SRP.T10:2005C0FFEE0046A1", "SRP.T10: 1:x", "SRP.T10:1,dest=192.0.2.1:1", "SRP.T10:", "other"} {
		f.Add(name, uint32(996))
	}
	f.Fuzz(func(t *testing.T, name string, sendBytes uint32) {
		found, isSRP, err := sampleFound(name, 0xffff, sendBytes)
		if err != nil || !isSRP {
			return
		}
		if got, _, err := config.ParseTarget(config.FormatTarget(found.Target)); err != nil || !reflect.DeepEqual(got, found.Target) {
			t.Fatalf("the spec gives %+v, %v", got, err)
		}
		want := found.Target
		want.Address.Port, want.MaxIUBytes = transport.PortName{}, 0
		if got, _, err := config.ParseTarget(found.Line(0)); err != nil || got != want {
			t.Fatalf("%q gives %+v, %v", found.Line(0), got, err)
		}
	})
}
