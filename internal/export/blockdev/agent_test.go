package blockdev

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// A FIFO stands for a device whose open is slow: it waits for a writer.
func TestReleaseThatOvertakesItsClaimStillEndsIt(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "device")
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	in, jobs := io.Pipe()
	outcomes, out := io.Pipe()
	defer jobs.Close()
	go RunAgent(in, out, nil)
	d, encoder, decoder := Device{Name: ".." + fifo}, json.NewEncoder(jobs), json.NewDecoder(outcomes)
	for _, j := range []job{{ID: 1, Kind: jobClaim, Device: d}, {ID: 2, Kind: jobRelease, Claim: 1, Device: d}, {ID: 3, Kind: jobProtect, Device: d}} {
		if err := encoder.Encode(j); err != nil {
			t.Fatal(err)
		}
	}
	var o outcome
	err := decoder.Decode(&o)
	writer, openErr := os.OpenFile(fifo, os.O_WRONLY, 0)
	if err = errors.Join(err, openErr, decoder.Decode(&o), decoder.Decode(&o)); err != nil {
		t.Fatal(err)
	}
	defer writer.Close()
	if _, err := writer.Write([]byte{0}); !errors.Is(err, unix.EPIPE) {
		t.Fatalf("the claim is still open: a write gives %v", err)
	}
}
