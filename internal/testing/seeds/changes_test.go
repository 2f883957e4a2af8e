package seeds

import (
	"fmt"

	"srpd/initiator"
)

// checkReportedEvery counts turns. A check costs more than a turn does.
const checkReportedEvery = 256

// reported is what a caller knows who looks at a session or a disk only when told that it has changed,
// as the daemon's workers do.
type reported struct {
	sessions map[*initiator.Session]string
	disks    map[initiator.DiskID]string
}

func (h *host) followChanges(options *initiator.Options) {
	r := reported{map[*initiator.Session]string{}, map[initiator.DiskID]string{}}
	h.reported = r
	options.SessionChanged = func(s *initiator.Session) { delete(r.sessions, s) }
	options.DiskChanged = func(id initiator.DiskID) { delete(r.disks, id) }
}

// checkReported comes between two turns.
func (w *world) checkReported(h *host) {
	if h.in == nil {
		return
	}
	for _, d := range h.in.Disks() {
		st := d.Status()
		now := fmt.Sprint(st.Info, st.Aliases, st.Lost, st.AtRisk, st.Reservation.Key, st.Reservation.State, places(st.Paths))
		wantUnchanged(w, h.reported.disks, st.ID, now)
	}
	for _, r := range h.allRoutes() {
		if st := r.session.Status(); st.State != initiator.SessionClosed && (st.Scanned || !r.session.Up()) {
			wantUnchanged(w, h.reported.sessions, r.session, fmt.Sprint(r.session.Up(), st.Failures > 0, places(st.Paths)))
		}
	}
}

func places(paths []initiator.PathStatus) (all []string) {
	for _, p := range paths {
		all = append(all, fmt.Sprintf("%p:%v:%p", p.Session, p.LUN, p.Disk))
	}
	return all
}

func wantUnchanged[K comparable](w *world, known map[K]string, key K, now string) {
	if was, ok := known[key]; ok && was != now {
		w.failf("a change was not reported: from %s to %s", was, now)
	}
	known[key] = now
}
