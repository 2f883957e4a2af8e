package reservation

// A disk has one transaction about reservations under way at a time, so that its own changes never race.
// A PERSISTENT RESERVE OUT is sent once. Whatever comes of it, the next step begins by reading.

import (
	"errors"
	"fmt"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/session"
)

// ErrNoReservations says that a LUN does not know the commands.
var ErrNoReservations = errors.New("the target does not support persistent reservations")

// A transaction is a chain of commands on one connection. It ends unheard if that does.
type transaction struct {
	host  *Host
	path  *path.Path
	login session.Login
	// stalled says that the path was so from the start.
	stalled bool
	// failed hears of an answer that is of no use, and whether another try would get the same.
	failed func(err error, final bool)
}

// begin takes a path that suits. It gives nil if none is ready.
func (h *Host) begin(suits func(*path.Path) bool) *transaction {
	p := h.g.First(func(p *path.Path) bool {
		return p.Responsive() && p.Vetted() && h.g.Now() >= h.port(p).quietUntil && suits(p)
	})
	if p == nil || !p.Freshen() {
		return nil
	}
	return h.beginOn(p)
}

func (h *Host) beginOn(p *path.Path) *transaction {
	h.transaction = &transaction{host: h, path: p, login: p.Session.Login(), stalled: p.Unit.Stalled(), failed: func(error, bool) {}}
	return h.transaction
}

func (x *transaction) connected() bool {
	p := x.path
	return p.Group() == x.host.g && x.login.Up() && p.Unit.Stalled() == x.stalled && p.Vetted()
}

func (x *transaction) live() bool { return x.host.transaction == x && x.connected() }

func (x *transaction) end() {
	if h := x.host; h.transaction == x {
		h.transaction = nil
		h.g.Wake()
	}
}

func (x *transaction) fail(err error, final bool) {
	pause := env.RetrySoon
	if final {
		pause = env.RetryLate
	}
	x.host.port(x.path).quietUntil = x.host.g.Now() + pause
	if final && !x.host.registered() && !x.host.Preempted() {
		x.host.readAt = 0
	}
	x.end()
	x.failed(err, final)
}

func (x *transaction) read(cdb scsi.CDB, length int, then func([]byte) error) {
	x.path.Query(cdb, length, func(data []byte, r scsi.Result) {
		switch {
		case !x.live():
			x.end()
		case r.Action() == scsi.Unsupported:
			x.fail(ErrNoReservations, true)
		case r.Action() != scsi.Done:
			x.fail(fmt.Errorf("PERSISTENT RESERVE IN failed: %w", r), r.Definite())
		default:
			if err := then(data); err != nil {
				x.fail(err, true)
			}
		}
	})
}

// readKeys reads the keys and the reservation. The disk may have been found preempted when then runs.
func (x *transaction) readKeys(then func(Reservations)) {
	x.read(scsi.ReadKeys(channel.QueryBytes), channel.QueryBytes, func(list []byte) error {
		keys, err := scsi.ParseKeys(list)
		if err != nil || !scsi.AllKeysListed(list) {
			return errors.New("the target's list of keys is malformed, or too long")
		}
		x.read(scsi.ReadReservation(), scsi.ReservationBytes, func(data []byte) error {
			holder, kind, err := scsi.ParseReservation(data)
			if err != nil {
				return err
			}
			now := Reservations{Holder: Key(holder), Type: Type(kind)}
			for _, k := range keys {
				now.Keys = append(now.Keys, Key(k))
			}
			x.host.learnReservations(now, scsi.ParseGeneration(list))
			then(now)
			return nil
		})
		return nil
	})
}

// send gives TASK ABORTED if the outcome is unknown.
func (x *transaction) send(out scsi.ReserveOut, then func(scsi.Result)) {
	cdb, data := out.Encode()
	x.path.Tell(cdb, data, x.live, func(result scsi.Result) {
		switch {
		case !x.live():
			x.end()
		case out.Persist && result.Action() == scsi.Unsupported:
			out.Persist, x.host.volatile = false, true
			x.send(out, then)
		case out.Action == scsi.Register && result.Sense.CannotStoreKeys():
			// LIO says so after the REGISTER has taken effect, with APTPL or without.
			if out.Persist {
				x.host.volatile = true
				x.host.g.Logf(env.Warn, "the target cannot store keys, so they will not outlast its restart; on LIO, make the folder pr under its dbroot")
			}
			then(scsi.Result{Status: scsi.Good})
		default:
			then(result)
		}
	})
}

// register changes the port's key. Zero stands for none, on either side. It asks for APTPL
// every time, because the latest REGISTER of any host decides that for all.
func (x *transaction) register(from, to Key, then func(scsi.Result)) {
	x.send(scsi.ReserveOut{Action: scsi.Register, Key: uint64(from), ActionKey: uint64(to), Persist: !x.host.volatile}, then)
}

func (x *transaction) refused(r scsi.Result) {
	if r.Action() == scsi.Unsupported {
		x.fail(fmt.Errorf("%w of this kind: %w", ErrNoReservations, r), true)
	} else {
		x.fail(fmt.Errorf("PERSISTENT RESERVE OUT failed: %w", r), r.Definite())
	}
}

// portsOf names what a target keys a registration by.
func portsOf(p *path.Path) string {
	t := p.Session.Target()
	return fmt.Sprint(t.InitiatorID(p.Session.Local()), " ", t.TargetID(), " ", t.Address)
}
