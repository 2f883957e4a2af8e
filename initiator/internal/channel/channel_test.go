package channel_test

import (
	"testing"
	"time"

	"srpd/initiator/internal/env"
	"srpd/initiator/internal/parttest"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/scsi"
	"srpd/internal/testing/simtarget"
)

func TestAnUnansweredQueryIsAbortedAndAskedAgainOnALiveConnection(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{CommandTimeout: 6 * time.Second})
	p := r.Group.Paths[0]
	login := p.Session.Login()
	r.Fault = func(c simtarget.Command) simtarget.Fault { return simtarget.Fault{Drop: len(r.Seen) == 1} }
	status := scsi.TaskAborted
	p.Channel().Ask(p.Unit, scsi.ReadKeys(8), 8, func(_ []byte, result scsi.Result) { status = result.Status })
	r.Run(7 * time.Second)
	if aborts := r.Count(parttest.Is(simtarget.OpAbortTask)); status != scsi.Good || aborts != 1 || !login.Up() {
		t.Errorf("status %v after %d aborts; the login is up: %v", status, aborts, login.Up())
	}
}

func TestMoreQueriesThanCreditsAllEndAndNoTagIsUsedTwice(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{})
	p, answered := r.Group.Paths[0], 0
	for range 1000 {
		p.Channel().Ask(p.Unit, scsi.TestUnitReady(), 0, func(_ []byte, result scsi.Result) {
			if result.Status == scsi.Good {
				answered++
			}
		})
	}
	r.Run(time.Second)
	r.Target.Port(0).Cut()
	r.Run(time.Second)
	tags := map[uint64]bool{}
	for _, c := range r.Seen {
		tags[c.Tag] = true
	}
	if answered != 1000 || len(tags) != len(r.Seen) || p.Unit.InFlight() != 0 {
		t.Errorf("%d answers; %d tags for %d commands", answered, len(tags), len(r.Seen))
	}
}

func TestASilentWireEndsTheChannelAtThePathTimeout(t *testing.T) {
	r := parttest.New(t, 1, policy.Settings{})
	login, began := r.Group.Paths[0].Session.Login(), r.Now()
	r.Target.Port(0).SetWire(simtarget.Silent)
	r.RunUntil(time.Minute, func() bool { return !login.Up() })
	if took := r.Now() - began; took < policy.DefaultPathTimeout/2 || took > policy.DefaultPathTimeout+2*env.TickEvery {
		t.Errorf("it took %v", took)
	}
}
