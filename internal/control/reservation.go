package control

import "context"

// A ReservationAction is what a ReservationRequest does.
type ReservationAction string

// The actions.
const (
	ActionShow       ReservationAction = "show"
	ActionRegister   ReservationAction = "register"
	ActionUnregister ReservationAction = "unregister"
	ActionReserve    ReservationAction = "reserve"
	ActionRelease    ReservationAction = "release"
	ActionPreempt    ReservationAction = "preempt"
	ActionClear      ReservationAction = "clear"
)

// A ReservationRequest names a device, by path or ID. Keys are hexadecimal.
type ReservationRequest struct {
	Device string            `json:"device"`
	Action ReservationAction `json:"action"`
	Key    string            `json:"key,omitempty"`    // This host's; empty means the one that the device has.
	Victim string            `json:"victim,omitempty"` // For preempt.
	Type   string            `json:"type,omitempty"`   // For reserve and preempt: a name or a number.
}

// A Reservation is a device's key, with what its LUN last said.
type Reservation struct {
	Key   string `json:"key,omitempty"`
	State string `json:"state,omitempty"` // An initiator.KeyState.
	// Keys has an entry for each registered port of each host.
	Keys []string `json:"keys"`
	// Type is empty if there is no reservation, and Holder also if all registrants hold it.
	Type   string `json:"type,omitempty"`
	Holder string `json:"holder,omitempty"`
	// KeptOut says that the reservation keeps this host from writing.
	KeptOut bool `json:"kept_out"`
}

// HeldBy says who holds a reservation that exists.
func (r Reservation) HeldBy() string {
	switch r.Holder {
	case "":
		return "every registered host"
	case r.Key:
		return "this host (key " + r.Holder + ")"
	}
	return "key " + r.Holder
}

// A ReservationResult shows the LUN after the call.
type ReservationResult struct {
	Modified    bool        `json:"modified"`
	Device      Device      `json:"device"`
	Reservation Reservation `json:"reservation"`
	Notes       []string    `json:"notes"`
}

// Reservation implements Service.
func (c *Client) Reservation(ctx context.Context, req ReservationRequest) (ReservationResult, error) {
	return post[ReservationResult](ctx, c, "/v1/reservation", req)
}
