package reservation

// Before a reset or a replay, recovery asks whether this host may write at all.

import (
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

// KeysAreFresh reports whether the keys have just been read, and if not has that done.
func (h *Host) KeysAreFresh() bool {
	if h.g.Now() < h.freshUntil {
		h.freshUntil = 0
		return true
	}
	if !h.probeWanted {
		h.probeWanted = true
		h.g.Wake()
	}
	return false
}

// KeptOut reports whether, at the latest probe, a reservation kept this host from writing.
func (h *Host) KeptOut() bool {
	return h.reservedOldStyle || h.seen.keepsOut(h.ownKey())
}

func (h *Host) probeKeys() {
	began := h.g.Now()
	x := h.begin(func(*path.Path) bool { return true })
	if x == nil && !h.g.Any((*path.Path).Responsive) {
		if p := h.g.StalledPath(); p != nil && began >= h.port(p).quietUntil {
			x = h.beginOn(p)
		}
	}
	if x == nil {
		return
	}
	// The time that it took is added, or a slow target's answer would always be too old.
	probed := func(conflict bool) {
		h.probeWanted, h.reservedOldStyle, h.freshUntil = false, conflict, 3*h.g.Now()-2*began+env.RetrySoon
		x.end()
	}
	x.path.Query(scsi.TestUnitReady(), 0, func(_ []byte, result scsi.Result) {
		if !x.live() || result.Action() != scsi.Done && !result.Definite() {
			x.fail(result, false)
			return
		}
		// A SCSI-2 reservation refuses PERSISTENT RESERVE IN too.
		x.failed = func(_ error, final bool) {
			if final && !h.registered() {
				h.seen = Reservations{}
				probed(result.Status == scsi.ReservationConflict)
			}
		}
		x.readKeys(func(Reservations) { probed(false) })
	})
}
