package metrics

import (
	"strings"
	"testing"

	"srpd/internal/control"
)

func TestReservationMetrics(t *testing.T) {
	fenced := control.Reservation{Key: "0xa1", State: "preempted", Holder: "0xb2", Type: "write-exclusive", KeptOut: true}
	body := scrape(t, control.Status{Devices: []control.Device{{ID: "a", State: control.DevicePreempted, Reservation: &fenced}, {ID: "b"}}})
	for _, want := range []string{
		`srpd_device_state{device="a",state="preempted"} 1`,
		`srpd_device_kept_out{device="a"} 1`,
		`srpd_device_kept_out{device="b"} 0`,
		`srpd_device_reservation_info{device="a",holder="0xb2",key="0xa1",key_state="preempted",type="write-exclusive"} 1`,
	} {
		if !strings.Contains(body, want+"\n") {
			t.Errorf("the scrape lacks %s", want)
		}
	}
}
