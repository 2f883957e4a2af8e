package reservation

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A Key is what a host registers with a LUN. Each host needs its own. Zero means none.
type Key uint64

// ParseKey reads hexadecimal digits, with or without "0x", as sg_persist does.
func ParseKey(s string) (Key, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s)), "0x"), 16, 64)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%.40q is not a key: write up to 16 hexadecimal digits, not all zero, such as 0xa1", s)
	}
	return Key(n), nil
}

func (k Key) String() string { return fmt.Sprintf("%#x", uint64(k)) }

// MarshalText keeps a key out of JSON's numbers, which many readers round.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText is ParseKey.
func (k *Key) UnmarshalText(text []byte) (err error) {
	*k, err = ParseKey(string(text))
	return err
}

// A Type says whom a reservation keeps from what. Zero means that there is none.
type Type uint8

// The types, by their numbers in SPC. The first two admit one path of one host; the others admit
// every path that is registered.
const (
	WriteExclusive                 Type = 1
	ExclusiveAccess                Type = 3
	WriteExclusiveRegistrantsOnly  Type = 5
	ExclusiveAccessRegistrantsOnly Type = 6
	WriteExclusiveAllRegistrants   Type = 7
	ExclusiveAccessAllRegistrants  Type = 8
)

var typeNames = [...]string{
	WriteExclusive: "write-exclusive", ExclusiveAccess: "exclusive-access",
	WriteExclusiveRegistrantsOnly: "write-exclusive-registrants-only", ExclusiveAccessRegistrantsOnly: "exclusive-access-registrants-only",
	WriteExclusiveAllRegistrants: "write-exclusive-all-registrants", ExclusiveAccessAllRegistrants: "exclusive-access-all-registrants",
}

// ParseType reads a type's name or number.
func ParseType(s string) (Type, error) {
	word := strings.NewReplacer("_", "-", " ", "-").Replace(strings.ToLower(strings.TrimSpace(s)))
	var choices []string
	for n, name := range typeNames {
		if name == "" {
			continue
		}
		if word == name || word == strconv.Itoa(n) {
			return Type(n), nil
		}
		choices = append(choices, fmt.Sprintf("%s (%d)", name, n))
	}
	return 0, fmt.Errorf("%.40q is not a type of reservation: write one of %s", s, strings.Join(choices, ", "))
}

func (t Type) known() bool { return int(t) < len(typeNames) && typeNames[t] != "" }

func (t Type) String() string {
	if t.known() {
		return typeNames[t]
	}
	return fmt.Sprint("type ", uint8(t))
}

func (t Type) onePath() bool { return t == WriteExclusive || t == ExclusiveAccess }

func (t Type) heldByAll() bool {
	return t == WriteExclusiveAllRegistrants || t == ExclusiveAccessAllRegistrants
}

// Reservations is what a LUN says of its keys and its reservation.
type Reservations struct {
	// Keys has one entry for each port that is registered, of any host.
	Keys []Key
	Type Type
	// Holder is zero if there is no reservation, or if all registrants hold it.
	Holder Key
}

// Count says how many ports are registered under a key.
func (r Reservations) Count(key Key) (n int) {
	for _, k := range r.Keys {
		if k == key {
			n++
		}
	}
	return n
}

func (r Reservations) heldBy(key Key) bool {
	return r.Type != 0 && r.Count(key) > 0 && (r.Holder == key || r.Type.heldByAll())
}

// keepsOut reports whether a host with that key, or with none, may not write.
func (r Reservations) keepsOut(key Key) bool {
	return r.Type != 0 && (key == 0 || r.Count(key) == 0 || r.Type.onePath() && r.Holder != key)
}

func (r Reservations) equal(o Reservations) bool {
	return r.Type == o.Type && r.Holder == o.Holder && slices.Equal(r.Keys, o.Keys)
}

// String names the reservation.
func (r Reservations) String() string {
	switch {
	case r.Type == 0:
		return "no reservation"
	case r.Type.heldByAll():
		return "every registered host holds it as " + r.Type.String()
	}
	return fmt.Sprintf("key %v holds it as %v", r.Holder, r.Type)
}
