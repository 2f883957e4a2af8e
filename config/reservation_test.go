package config

import (
	"testing"

	"srpd/initiator"
)

func TestReservationKeyIsHexadecimal(t *testing.T) {
	for value, want := range map[string]initiator.Key{`"10"`: 0x10, `"0xA1"`: 0xa1, `0xa1`: 0xa1, `10`: 0, `"0"`: 0, `""`: 0, `true`: 0} {
		c, err := decode("f", []byte("[defaults]\nreservation_key = "+value))
		if (err != nil) != (want == 0) || err == nil && c.Defaults.ReservationKey != want {
			t.Errorf("%s gives %+v, %v", value, c, err)
		}
	}
}
