package scsi

// ReadKeys is PERSISTENT RESERVE IN, for n bytes of the registered keys.
func ReadKeys(n int) CDB { return CDB{0: 0x5e, 7: byte(n >> 8), 8: byte(n)} }

// ParseKeys decodes READ KEYS. A key appears once for each port that has registered it.
func ParseKeys(b []byte) (keys []uint64, err error) {
	if len(b) < 8 || uint64(be.Uint32(b[4:])) >= 8 && len(b) < 16 {
		return nil, malformed("READ KEYS")
	}
	for b = b[8:min(uint64(len(b)), 8+uint64(be.Uint32(b[4:])))]; len(b) >= 8; b = b[8:] {
		keys = append(keys, be.Uint64(b))
	}
	return keys, nil
}

// ParseGeneration takes an answer that ParseKeys has accepted. The target counts each change of keys, from zero at its start.
func ParseGeneration(b []byte) uint32 { return be.Uint32(b) }

// AllKeysListed reports whether an answer to READ KEYS arrived whole.
func AllKeysListed(b []byte) bool {
	return len(b) >= 8 && uint64(be.Uint32(b[4:])) <= uint64(len(b)-8)
}

// ReservationBytes is the size of the answer to READ RESERVATION, and of PERSISTENT RESERVE OUT's data.
const ReservationBytes = 24

// ReadReservation is PERSISTENT RESERVE IN, for the reservation.
func ReadReservation() CDB { return CDB{0: 0x5e, 1: 0x01, 8: ReservationBytes} }

// ParseReservation decodes READ RESERVATION. The type is 0 if there is none.
func ParseReservation(b []byte) (holder uint64, kind byte, err error) {
	switch {
	case len(b) >= 8 && be.Uint32(b[4:]) == 0:
		return 0, 0, nil
	case len(b) < 22 || b[21]&0xf == 0:
		return 0, 0, malformed("READ RESERVATION")
	}
	return be.Uint64(b[8:]), b[21] & 0xf, nil
}

// A ServiceAction is what a PERSISTENT RESERVE OUT does.
type ServiceAction byte

// The service actions that are sent. PREEMPT AND ABORT is not, since it can crash SCST.
const (
	Register ServiceAction = iota
	Reserve
	Release
	Clear
	Preempt
)

// A ReserveOut is a PERSISTENT RESERVE OUT.
type ReserveOut struct {
	Action ServiceAction
	Type   byte
	// Key is what the port is registered under, and ActionKey the new key or the victim's.
	Key, ActionKey uint64
	// Persist is APTPL: registrations outlast a loss of power.
	Persist bool
}

// Encode gives the command and its data.
func (o ReserveOut) Encode() (CDB, []byte) {
	data := make([]byte, ReservationBytes)
	be.PutUint64(data, o.Key)
	be.PutUint64(data[8:], o.ActionKey)
	if o.Persist {
		data[20] = 0x01
	}
	return CDB{0: 0x5f, 1: byte(o.Action), 2: o.Type, 8: ReservationBytes}, data
}

// Preempted reports whether another host has removed this port's registration, or all of them.
func (s Sense) Preempted() bool {
	return s.Key == UnitAttention && (s.Code == 0x2a03 || s.Code == 0x2a05)
}

// CannotStoreKeys reports whether it is LIO's answer to a REGISTER when it has no folder for the keys.
func (s Sense) CannotStoreKeys() bool { return s.Key == NotReady && s.Code == 0x0800 }
