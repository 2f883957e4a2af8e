package metrics

import "srpd/internal/control"

func collectReservation(m series, r *control.Reservation) {
	m.gauge("device_kept_out", "Whether a persistent reservation keeps this host from writing.", truth(r != nil && r.KeptOut))
	if r != nil {
		m.with("key", r.Key).with("key_state", r.State).with("holder", r.Holder).with("type", r.Type).
			gauge("device_reservation_info", "This host's key, and who holds the LUN's reservation.", 1)
	}
}
