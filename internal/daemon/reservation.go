package daemon

// Persistent reservations. Only a change of this host's key waits for the state folder, so that a slow
// one cannot delay the fencing of another host.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	"srpd/internal/text"
)

// reservations makes the calls about keys, and keeps the state file in step with them.
type reservations struct {
	model *model
	saver *saver
	log   *zap.Logger
}

// A reservationRequest has been checked. Its keys are zero where none was given.
type reservationRequest struct {
	action      control.ReservationAction
	key, victim initiator.Key
	kind        initiator.ReservationType
}

func parseReservationRequest(req control.ReservationRequest) (r reservationRequest, err error) {
	r.action, r.kind = req.Action, initiator.WriteExclusiveRegistrantsOnly
	var errs [3]error
	if req.Key != "" {
		r.key, errs[0] = initiator.ParseKey(req.Key)
	}
	if req.Victim != "" {
		r.victim, errs[1] = initiator.ParseKey(req.Victim)
	}
	if req.Type != "" {
		r.kind, errs[2] = initiator.ParseReservationType(req.Type)
	}
	switch preempt := r.action == control.ActionPreempt; {
	case r.call() == nil:
		err = fmt.Errorf("%.40q is not an action: write show, register, unregister, reserve, release, preempt or clear", r.action)
	case preempt != (req.Victim != ""):
		err = errors.New("preempt needs the victim's key, and no other action takes one")
	case req.Type != "" && !preempt && r.action != control.ActionReserve:
		err = errors.New("only reserve and preempt take a type")
	}
	if err = cmp.Or(err, cmp.Or(errs[:]...)); err != nil {
		return r, invalid("%v", err)
	}
	return r, nil
}

func (r reservationRequest) call() engine.ReservationCall {
	return map[control.ReservationAction]engine.ReservationCall{
		control.ActionShow: engine.ReadReservations, control.ActionRegister: engine.Register(r.key), control.ActionUnregister: engine.Unregister,
		control.ActionReserve: engine.Reserve(r.kind), control.ActionRelease: engine.Release,
		control.ActionPreempt: engine.Preempt(r.victim, r.kind), control.ActionClear: engine.Clear,
	}[r.action]
}

// Reservation implements control.Service.
func (d *Daemon) Reservation(ctx context.Context, req control.ReservationRequest) (control.ReservationResult, error) {
	ctx, cancel := d.gate.untilShut(ctx)
	defer cancel()
	r, err := parseReservationRequest(req)
	if err != nil {
		return control.ReservationResult{}, err
	}
	id, err := d.model.findDevice(req.Device)
	if err != nil {
		return control.ReservationResult{}, err
	}
	before := d.engine.DiskStatus(id).Reservation
	var reading *engine.PendingCall
	if r.action != control.ActionShow && r.action != control.ActionRegister {
		reading = d.engine.Begin(id, engine.ReadReservations) // Other hosts may have changed them unseen.
	}
	notes, err := d.reservations.change(ctx, id, r)
	var readErr error
	if reading != nil {
		before.Reservations, readErr = reading.Wait(ctx)
	}
	if r.action == control.ActionClear && errors.Is(err, initiator.ErrNoKey) && readErr == nil && len(before.Keys) == 0 {
		err = nil // It is clear already.
	}
	if err != nil {
		return control.ReservationResult{}, reservationFailure(req, err)
	}
	if r.action != control.ActionShow {
		d.log.Info(text.Clean(strings.TrimSpace(fmt.Sprint("done: reservation ", r.action, " ", req.Victim))), zap.String("disk", string(id)))
	}
	result := control.ReservationResult{Device: d.model.deviceResult(id, "").Device, Reservation: control.Reservation{Keys: []string{}}, Notes: notes}
	after := d.engine.DiskStatus(id).Reservation
	result.Modified = r.action != control.ActionShow && (before.Key != after.Key || before.State != after.State)
	if reading != nil && !sameReservations(before.Reservations, after.Reservations) {
		result.Modified = true
	}
	if result.Device.Reservation != nil {
		result.Reservation = *result.Device.Reservation
	}
	return result, nil
}

func sameReservations(a, b initiator.Reservations) bool {
	return a.Type == b.Type && a.Holder == b.Holder &&
		slices.Equal(slices.Sorted(slices.Values(a.Keys)), slices.Sorted(slices.Values(b.Keys)))
}

func (rs *reservations) change(ctx context.Context, id initiator.DiskID, r reservationRequest) (notes []string, err error) {
	own := rs.model.engine.DiskStatus(id).Reservation
	var seen initiator.Reservations
	switch {
	case r.action == control.ActionRegister:
		seen, err = rs.registerKey(ctx, id, cmp.Or(r.key, own.Key))
	case r.key != 0 && own.Key != 0 && r.key != own.Key:
		return nil, fmt.Errorf("%w: this host's key is %v, not %v", initiator.ErrConflict, own.Key, r.key)
	case r.action == control.ActionUnregister:
		if err := rs.checkUnregister(ctx, id); err != nil {
			return nil, err
		}
		// Afterwards the target may refuse a flush. One that fails is recorded as a loss.
		flushing, cancel := context.WithTimeout(ctx, settleTimeout)
		_ = rs.model.engine.Flush(flushing, id)
		cancel()
		fallthrough
	default:
		seen, err = rs.model.engine.Begin(id, r.call()).Wait(ctx)
	}
	notes = []string{}
	// A fence agent that repeats "on" must not wait for the state folder.
	now := rs.model.engine.DiskStatus(id).Reservation
	repeated := err == nil && now.Key == own.Key && now.State == own.State
	if r.action == control.ActionRegister && !repeated || r.action == control.ActionUnregister || r.action == control.ActionClear {
		if saveErr := rs.saver.await(ctx); saveErr != nil {
			notes = append(notes, text.Clean(fmt.Sprintf("a restart may find the device preempted until this is fixed: %v", saveErr)))
		}
	}
	if n := seen.Count(own.Key); r.action == control.ActionUnregister && n > 0 {
		notes = append(notes, fmt.Sprintf("the LUN still lists key %v for %d of its ports; repeat this when every path is up", own.Key, n))
	}
	return notes, err
}

// register stores the key before it is sent. Otherwise a daemon that died in between would not know
// that it had been registered, and so not that it had been preempted.
func (rs *reservations) register(ctx context.Context, id initiator.DiskID, key initiator.Key, call engine.ReservationCall) (seen initiator.Reservations, err error) {
	if key == 0 {
		return seen, fmt.Errorf("%w: the device has no key yet, so give one", initiator.ErrBadRequest)
	}
	if own := rs.model.engine.DiskStatus(id).Reservation; own.State == initiator.KeyRegistered && own.Key == key {
		return rs.model.engine.Begin(id, call).Wait(ctx) // At once, so that it can tell a later preemption.
	}
	if _, err := rs.model.engine.Begin(id, engine.ReadReservations).Wait(ctx); err != nil {
		return seen, err
	}
	var pending *engine.PendingCall
	err = rs.saver.claim(ctx, keyClaims{id: key}, func() error {
		if _, err := rs.model.view().resolveDevice(string(id)); err != nil {
			return err
		}
		pending = rs.model.engine.Begin(id, call)
		return nil
	})
	if err != nil {
		return seen, err
	}
	return pending.Wait(ctx)
}

// A keyRefusal is why the config's key could not be registered. That key is not tried again.
type keyRefusal struct {
	key initiator.Key
	err error
}

// registerConfigured begins to give disks the config's key. It and wait belong outside the gate.
func (rs *reservations) registerConfigured(claims keyClaims) (wait func(), _ error) {
	if len(claims) == 0 {
		return func() {}, nil
	}
	m := rs.model
	pending := map[initiator.DiskID]*engine.PendingCall{}
	err := rs.saver.claim(m.gate.life, claims, func() error {
		for id, key := range m.view().missingKeys() {
			if key == claims[id] {
				pending[id] = m.engine.Begin(id, engine.Register(key))
			}
		}
		return nil
	})
	return func() {
		ctx, cancel := context.WithTimeout(m.gate.life, settleTimeout)
		defer cancel()
		for id, call := range pending {
			if _, err := call.Wait(ctx); err != nil && ctx.Err() == nil {
				_ = m.gate.do(m.gate.life, func() error {
					m.update(func(e *edit) { e.setRefusal(id, keyRefusal{claims[id], err}) })
					return nil
				})
				rs.log.Error("cannot register the config's reservation_key", zap.String("disk", string(id)), zap.Error(err))
			}
		}
	}, err
}

// missingKeys has those of the config that can be registered now.
func (v view) missingKeys() keyClaims {
	claims := keyClaims{}
	for _, st := range v.snapshot.Disks {
		if key := v.missingKey(st); key != 0 && key != v.devices[st.ID].refusal.key && st.State == initiator.DiskServing {
			claims[st.ID] = key
		}
	}
	return claims
}

// missingKey is the config's, if the disk is to be given it.
func (v view) missingKey(st engine.DiskStatus) initiator.Key {
	if key, own := v.configuredKey(st), st.Reservation; own.Key == 0 || own.State == initiator.KeyWithdrawn && own.Key != key {
		return key
	}
	return 0
}

// keyWarning is empty unless a refusal still stands.
func (v view) keyWarning(st engine.DiskStatus) string {
	if r := v.devices[st.ID].refusal; r.key != 0 && r.key == v.configuredKey(st) && st.Reservation.State != initiator.KeyRegistered {
		return text.Clean(fmt.Sprintf("reservation_key %v is not registered: %v; 'srpd reservation register' tries again", r.key, r.err))
	}
	return ""
}

// configuredKey is the lowest, if the disk's targets disagree.
func (v view) configuredKey(st engine.DiskStatus) (key initiator.Key) {
	if v.isDetached(st.Info) {
		return 0
	}
	for _, h := range v.lunsOf(st.ID) {
		if k := v.lunOptions(h.path)(h.lun, st.WWID).ReservationKey; k != 0 && (key == 0 || k < key) {
			key = k
		}
	}
	return key
}

func reservationFailure(req control.ReservationRequest, err error) error {
	code, advice := control.CodeFailed, ""
	switch {
	case control.HasCode(err, control.CodeBusy):
		code = control.CodeBusy
	case errors.Is(err, initiator.ErrBadRequest):
		code = control.CodeInvalid
	case errors.Is(err, initiator.ErrNoReservations):
		code = control.CodeUnsupported
	case errors.Is(err, initiator.ErrConflict), errors.Is(err, initiator.ErrPreempted):
		code = control.CodeConflict
	case errors.Is(err, initiator.ErrNoKey):
		code, advice = control.CodeConflict, "; see 'srpd reservation register'"
	case errors.Is(err, context.Canceled):
		return errStopping
	}
	return failure(code, "%s %.200s: %v%s", req.Action, req.Device, err, advice)
}

// showReservation adds nothing to a device that has no key and knows of none.
func showReservation(out *control.Device, st initiator.ReservationStatus) {
	if st.Key == 0 && len(st.Keys) == 0 && st.Type == 0 {
		return
	}
	r := &control.Reservation{State: string(st.State), Keys: []string{}, KeptOut: st.KeptOut}
	if st.Key != 0 {
		r.Key = st.Key.String()
	}
	for _, key := range st.Keys {
		r.Keys = append(r.Keys, key.String())
	}
	if st.Type != 0 {
		r.Type = st.Type.String()
	}
	if st.Holder != 0 {
		r.Holder = st.Holder.String()
	}
	if out.Reservation = r; st.State == initiator.KeyPreempted {
		out.State, out.Reason = control.DevicePreempted, fmt.Sprintf("key %v is no longer registered, so writes fail", st.Key)
	}
}
