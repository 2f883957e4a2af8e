package initiator

// A disk has one exchange about reservations under way at a time, so that its own changes never race.
// A PERSISTENT RESERVE OUT is sent once. Whatever comes of it, the next step begins by reading.

import (
	"errors"
	"fmt"
	"slices"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/scsi"
)

// ErrNoReservations says that a LUN does not know the commands.
var ErrNoReservations = errors.New("the target does not support persistent reservations")

// An exchange is a chain of commands on one connection. It ends unheard if that does.
type exchange struct {
	disk  *Disk
	path  *lunPath
	login uint64
	// stalled says that the path was so from the start.
	stalled bool
	// failed hears of an answer that is of no use, and whether another try would get the same.
	failed func(err error, final bool)
}

// newExchange takes a path that suits. It gives nil if none is ready.
func (d *Disk) newExchange(suits func(*lunPath) bool) *exchange {
	i := slices.IndexFunc(d.paths, func(p *lunPath) bool {
		return p.responsive() && p.vetted() && d.in.now() >= p.enrolment.quietUntil && suits(p)
	})
	if i < 0 || !d.paths[i].freshen() {
		return nil
	}
	return d.exchangeOn(d.paths[i])
}

func (d *Disk) exchangeOn(p *lunPath) *exchange {
	d.reservation.exchange = &exchange{disk: d, path: p, login: p.s.logins, stalled: p.unit.Stalled(), failed: func(error, bool) {}}
	return d.reservation.exchange
}

func (x *exchange) connected() bool {
	p := x.path
	return p.disk == x.disk && p.s.Up() && p.s.logins == x.login && p.unit.Stalled() == x.stalled && p.vetted()
}

func (x *exchange) live() bool { return x.disk.reservation.exchange == x && x.connected() }

func (x *exchange) end() {
	if d := x.disk; d.reservation.exchange == x {
		d.reservation.exchange = nil
		d.work.Soon()
	}
}

func (x *exchange) fail(err error, final bool) {
	pause := retrySoon
	if final {
		pause = retryLate
	}
	x.path.enrolment.quietUntil = x.disk.in.now() + pause
	if final && !x.disk.registered() && !x.disk.preempted() {
		x.disk.reservation.surveyAt = 0
	}
	x.end()
	x.failed(err, final)
}

// definite reports whether the target has refused a command, and would again.
func definite(r scsi.Result) bool { return r.Action() == scsi.Unsupported || r.Action() == scsi.Fail }

func (x *exchange) read(cdb scsi.CDB, length int, then func([]byte) error) {
	x.path.query(cdb, length, func(data []byte, r scsi.Result) {
		switch {
		case !x.live():
			x.end()
		case r.Action() == scsi.Unsupported:
			x.fail(ErrNoReservations, true)
		case r.Action() != scsi.Done:
			x.fail(fmt.Errorf("PERSISTENT RESERVE IN failed: %w", r), definite(r))
		default:
			if err := then(data); err != nil {
				x.fail(err, true)
			}
		}
	})
}

// survey reads the keys and the reservation. The disk may have been found preempted when then runs.
func (x *exchange) survey(then func(Reservations)) {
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
			now := Reservations{Holder: Key(holder), Type: ReservationType(kind)}
			for _, k := range keys {
				now.Keys = append(now.Keys, Key(k))
			}
			x.disk.learnReservations(now)
			then(now)
			return nil
		})
		return nil
	})
}

// send gives TASK ABORTED if the outcome is unknown.
func (x *exchange) send(out scsi.ReserveOut, then func(scsi.Result)) {
	p := x.path
	cdb, data := out.Encode()
	p.s.ch.Tell(p.unit, cdb, data, x.live, func(result scsi.Result) {
		switch p.react(result); {
		case !x.live():
			x.end()
		case out.Persist && result.Action() == scsi.Unsupported:
			out.Persist = false
			x.send(out, then)
		default:
			then(result)
		}
	})
}

// register changes the port's key. Zero stands for none, on either side. It always asks for APTPL,
// because the latest REGISTER of any host decides that for all.
func (x *exchange) register(from, to Key, then func(scsi.Result)) {
	x.send(scsi.ReserveOut{Action: scsi.Register, Key: uint64(from), ActionKey: uint64(to), Persist: true}, then)
}

func (x *exchange) refused(r scsi.Result) {
	if r.Action() == scsi.Unsupported {
		x.fail(fmt.Errorf("%w of this kind: %w", ErrNoReservations, r), true)
	} else {
		x.fail(fmt.Errorf("PERSISTENT RESERVE OUT failed: %w", r), definite(r))
	}
}

// ports names what a target keys a registration by.
func (p *lunPath) ports() string {
	t := p.s.target
	return fmt.Sprint(t.InitiatorID(p.s.local), " ", t.TargetID(), " ", t.Address)
}
