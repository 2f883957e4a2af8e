package ports

import (
	"strings"
	"sync"
	"time"
)

// Unresponsive is the state of a port whose adapter does not answer.
const Unresponsive = "UNRESPONSIVE"

// queryLimit is how long a caller waits for an adapter. Its driver may wait a minute for the firmware.
const queryLimit = 2 * time.Second

// A link is what sysfs has to ask the adapter for.
type link struct {
	state      string
	lid, smLID uint16
	smSL       uint8
	err        error
}

// overdue holds the folders of the ports with a query that has outlasted queryLimit.
var overdue sync.Map

// queryLink keeps a hung adapter from holding up callers that list every port. The state is empty if
// there is no such port.
func queryLink(dir string) link {
	if _, hung := overdue.Load(dir); hung {
		return link{state: Unresponsive}
	}
	answer := make(chan link, 1)
	go func() {
		var r reading
		l := link{lid: uint16(r.number(dir, "lid")), smLID: uint16(r.number(dir, "sm_lid")), smSL: uint8(r.number(dir, "sm_sl"))}
		_, l.state, _ = strings.Cut(r.text(dir, "state"), ": ")
		l.err = r.err
		answer <- l
	}()
	select {
	case l := <-answer:
		return l
	case <-time.After(queryLimit):
	}
	overdue.Store(dir, true)
	go func() {
		<-answer
		overdue.Delete(dir)
	}()
	return link{state: Unresponsive}
}
