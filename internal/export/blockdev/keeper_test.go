package blockdev

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
)

// A fakeAgent works on a sysfs of plain files.
type fakeAgent struct {
	device Device
	deaths atomic.Int32 // So many more jobs end with their helper.
}

func newFakeAgent(t *testing.T) *fakeAgent {
	a := &fakeAgent{device: Device{Name: "nbd0", Sysfs: t.TempDir()}}
	if err := os.MkdirAll(filepath.Join(a.device.Sysfs, "block/nbd0/queue"), 0o755); err != nil {
		t.Fatal(err)
	}
	return a
}

func (a *fakeAgent) write(file, value string) error {
	return os.WriteFile(filepath.Join(a.device.Sysfs, "block/nbd0", file), []byte(value), 0o644)
}

func (a *fakeAgent) setFlag(on bool) error {
	return a.write("ro", map[bool]string{false: "0", true: "1"}[on])
}

func (a *fakeAgent) has(attribute Attribute) bool {
	has, _ := a.device.has(attribute)
	return has
}

func (a *fakeAgent) readOnly() bool { return a.has(Attribute{"ro", "1"}) }

func (a *fakeAgent) Prepare(_ context.Context, _ Device, s Setup) (_ string, err error) {
	if a.deaths.Add(-1) >= 0 {
		return "", errEndedEarly
	}
	for _, attribute := range s.Tuning {
		err = errors.Join(err, a.write(attribute.File, attribute.Value))
	}
	if s.Fresh {
		err = errors.Join(err, a.setFlag(s.ReadOnly))
	}
	return "", err
}

func (a *fakeAgent) SetReadOnly(_ context.Context, _ Device, on bool) error {
	if a.deaths.Add(-1) >= 0 {
		return errEndedEarly
	}
	return a.setFlag(on)
}

func startKeeper(t *testing.T, a *fakeAgent, want deviceState, protected bool) *keeper {
	want.device = a.device
	k := newKeeper(a, zap.NewNop(), want, protected)
	go k.run(t.Context())
	t.Cleanup(func() { <-k.done })
	return k
}

func await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}

func (k *keeper) isSettled() bool {
	settled, _ := k.settled()
	return settled
}

func TestKeeperMendsWhatItFinds(t *testing.T) {
	for _, c := range []struct {
		name                         string
		connects                     int
		flag, ours, readOnly, wantRO bool
	}{
		{name: "a new device on a used index", connects: 1, flag: true},
		{name: "a new read-only device", connects: 1, readOnly: true, wantRO: true},
		{name: "became writable with no daemon", flag: true, ours: true},
		{name: "became read-only with no daemon", readOnly: true, wantRO: true},
		{name: "an administrator's flag", flag: true, wantRO: true},
	} {
		for deaths := range int32(3) {
			t.Run(c.name, func(t *testing.T) {
				t.Parallel()
				a := newFakeAgent(t)
				a.deaths.Store(deaths)
				if err := a.setFlag(c.flag); err != nil {
					t.Fatal(err)
				}
				k := startKeeper(t, a, deviceState{connects: c.connects, readOnly: c.readOnly}, c.ours)
				await(t, "it to settle", k.isSettled)
				if a.readOnly() != c.wantRO || !a.has(tuning[len(tuning)-1]) {
					t.Errorf("read-only is %v and tuned is %v", a.readOnly(), a.has(tuning[len(tuning)-1]))
				}
				if warning := k.Warning(); strings.Contains(warning, "--setrw") != (c.wantRO && !c.readOnly) {
					t.Errorf("the warning is %q", warning)
				}
			})
		}
	}
}

func TestKeeperFollowsTheDiskAndNamesALastingFailure(t *testing.T) {
	a := newFakeAgent(t)
	k := startKeeper(t, a, deviceState{connects: 1}, false)
	await(t, "it to settle", k.isSettled)

	a.deaths.Store(1 << 20)
	k.change(func(w *deviceState) { w.readOnly = true })
	await(t, "the failure", func() bool { _, err := k.settled(); return err != nil })
	if !strings.Contains(k.Warning(), errEndedEarly.Error()) {
		t.Errorf("the warning is %q", k.Warning())
	}
	a.deaths.Store(0)
	await(t, "the flag", k.isSettled)

	if err := a.setFlag(false); err != nil {
		t.Fatal(err)
	}
	await(t, "the flag to be set again", a.readOnly)
	k.change(func(w *deviceState) { w.readOnly = false })
	await(t, "the flag to be cleared", func() bool { return k.isSettled() && !a.readOnly() })
}

func TestReadAheadIsTwoOptimalTransfers(t *testing.T) {
	for optimal, kib := range map[int64]string{0: "128", 4096: "128", 1 << 20: "2048", 1 << 30: "32768"} {
		if got := (deviceState{optimalBytes: optimal}).freshTuning()[0]; got != (Attribute{File: "queue/read_ahead_kb", Value: kib}) {
			t.Errorf("%d optimal bytes give %v, want %s KiB", optimal, got, kib)
		}
	}
}
