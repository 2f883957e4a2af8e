package blockdev

import (
	"encoding/json"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// A FIFO in place of the mark makes the claim slow: it waits for a writer.
func TestReleaseThatOvertakesItsClaimWaitsForIt(t *testing.T) {
	d := Device{Name: "nbd0", Sysfs: t.TempDir(), Mark: Attribute{"backend", "ours"}}
	if err := os.MkdirAll(d.file(""), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := unix.Mkfifo(d.file("backend"), 0o600); err != nil {
		t.Fatal(err)
	}
	in, jobs := io.Pipe()
	outcomes, out := io.Pipe()
	defer jobs.Close()
	go RunAgent(in, out, nil)
	encoder, decoder := json.NewEncoder(jobs), json.NewDecoder(outcomes)
	for _, j := range []job{{ID: 1, Kind: jobClaim, Device: d}, {ID: 2, Kind: jobRelease, Claim: 1}, {ID: 3, Kind: jobDriver}} {
		if err := encoder.Encode(j); err != nil {
			t.Fatal(err)
		}
	}
	next := func() int {
		var o outcome
		if err := decoder.Decode(&o); err != nil {
			t.Fatal(err)
		}
		return o.ID
	}
	if id := next(); id != 3 {
		t.Fatalf("job %d ended while the claim was being made", id)
	}
	if err := os.WriteFile(d.file("backend"), []byte("a stranger's"), 0); err != nil {
		t.Fatal(err)
	}
	if first, second := next(), next(); first+second != 1+2 {
		t.Errorf("jobs %d and %d ended", first, second)
	}
}
