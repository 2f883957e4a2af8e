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
		_, state, _ := strings.Cut(text(dir, "state"), ": ")
		answer <- link{state, uint16(number(dir, "lid")), uint16(number(dir, "sm_lid")), uint8(number(dir, "sm_sl"))}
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
