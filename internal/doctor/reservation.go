package doctor

import (
	"cmp"
	"fmt"

	"srpd/internal/control"
)

// reservation says who holds it, and whether that keeps this host out.
func (e *exam) reservation(d control.Device) (preempted bool) {
	r, name := d.Reservation, cmp.Or(d.Path, d.ID)
	if r == nil {
		return false
	}
	held := "nobody holds a reservation"
	if r.Type != "" {
		held = fmt.Sprintf("%s holds a %s reservation", r.HeldBy(), r.Type)
	}
	switch preempted = d.State == control.DevicePreempted; {
	case preempted:
		e.add(Fail, "reservation", fmt.Sprintf("%s is preempted: %s; %s", name, d.Reason, held),
			fmt.Sprintf(`stop what uses it; then let the cluster unfence this host, or run "srpd reservation register %s"`, name))
	case r.KeptOut:
		e.add(Warn, "reservation", fmt.Sprintf("this host cannot write %s: %s", name, held),
			fmt.Sprintf(`if that is not meant, see "srpd reservation show %s"`, name))
	case r.Type != "":
		e.ok("reservation", "%s: %s", name, held)
	}
	return preempted
}
