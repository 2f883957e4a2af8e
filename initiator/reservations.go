package initiator

import (
	"maps"

	"srpd/initiator/internal/reservation"
)

// Persistent reservations.
type (
	// A Key is what a host registers with a LUN. Each host needs its own. Zero means none.
	Key = reservation.Key
	// A KeyState says how a disk stands with its key.
	KeyState = reservation.KeyState
	// A Registration is what must be remembered of a disk's key from one run to the next.
	Registration = reservation.Registration
	// A ReservationType says whom a reservation keeps from what.
	ReservationType = reservation.Type
	// Reservations is what a LUN says of its keys and its reservation.
	Reservations = reservation.Reservations
	// ReservationStatus is a disk's key, with what the LUN last said.
	ReservationStatus = reservation.Status
	// A ReservationDone hears the outcome of a call, never from inside it.
	ReservationDone = reservation.Done
)

// The states of a key, and the types of reservation.
const (
	KeyRegistered, KeyPreempted, KeyWithdrawn = reservation.KeyRegistered, reservation.KeyPreempted, reservation.KeyWithdrawn

	WriteExclusive                 = reservation.WriteExclusive
	ExclusiveAccess                = reservation.ExclusiveAccess
	WriteExclusiveRegistrantsOnly  = reservation.WriteExclusiveRegistrantsOnly
	ExclusiveAccessRegistrantsOnly = reservation.ExclusiveAccessRegistrantsOnly
	WriteExclusiveAllRegistrants   = reservation.WriteExclusiveAllRegistrants
	ExclusiveAccessAllRegistrants  = reservation.ExclusiveAccessAllRegistrants
)

// Why a call about reservations fails, besides ErrPreempted.
var (
	ErrNoReservations = reservation.ErrNoReservations
	ErrConflict       = reservation.ErrConflict
	ErrNoKey          = reservation.ErrNoKey
	ErrBadRequest     = reservation.ErrBadRequest
)

// ParseKey reads hexadecimal digits, with or without "0x", as sg_persist does.
func ParseKey(s string) (Key, error) { return reservation.ParseKey(s) }

// ParseReservationType reads a type's name or number.
func ParseReservationType(s string) (ReservationType, error) { return reservation.ParseType(s) }

// Registrations returns what Options.Registrations should be in the next run. It includes the disks
// that have been closed, since their targets still have the keys.
func (in *Initiator) Registrations() map[DiskID]Registration {
	all := maps.Clone(in.registrations)
	for _, d := range in.disks {
		if r := d.keys.Saved(); r.Key != 0 {
			all[d.g.Info.ID] = r
		}
	}
	return all
}

// ReadReservations reads the LUN's keys and its reservation.
func (d *Disk) ReadReservations(done ReservationDone) { d.keys.ReadReservations(done) }

// Register registers a key by every path, and is how a preempted disk comes back. To outlast a crash, store the key first.
func (d *Disk) Register(key Key, done ReservationDone) { d.keys.Register(key, done) }

// RegisterUnlessPreempted is Register for a disk whose users may date from before a preemption.
func (d *Disk) RegisterUnlessPreempted(key Key, done ReservationDone) {
	d.keys.RegisterUnlessPreempted(key, done)
}

// Unregister removes this host's key by every path that is up.
func (d *Disk) Unregister(done ReservationDone) { d.keys.Unregister(done) }

// Reserve takes the reservation, if nobody has it.
func (d *Disk) Reserve(t ReservationType, done ReservationDone) { d.keys.Reserve(t, done) }

// Release gives this host's reservation up.
func (d *Disk) Release(done ReservationDone) { d.keys.Release(done) }

// Clear removes the reservation and the key of every host.
func (d *Disk) Clear(done ReservationDone) { d.keys.Clear(done) }

// Preempt fences another host. After a success no write of the victim can land.
func (d *Disk) Preempt(victim Key, t ReservationType, done ReservationDone) {
	d.keys.Preempt(victim, t, done)
}
