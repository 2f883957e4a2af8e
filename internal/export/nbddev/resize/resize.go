// Package resize grows an NBD device in a way that survives the death of every process of srpd's.
//
// Since Linux 6.11 a resize waits for all the device's requests, and meanwhile holds the lock of generic
// netlink. No device can get a new socket then, so the requests must be answered on the one that it has.
//
// The daemon's agent makes the call, and holds that socket (job.go). A kill cannot end a thread that
// waits in the call, so its descriptors last exactly as long as they are needed, and any later daemon
// can borrow them (loan.go). Whichever daemon runs answers the requests through a relay (relay.go) that
// keeps no state outside those descriptors (wire.go). A file lock keeps daemons from calling netlink
// meanwhile, since one that waited there could not exit (lock.go).
//
// This file is the daemon's side.
package resize

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"srpd/internal/process"
	"srpd/nbd"
)

// abandonTimeout covers requests of an earlier socket, which are resent when their timers fire.
const abandonTimeout = 10 * time.Second

// A Dir is the folder where daemons and agents find each other. It must outlive a daemon.
type Dir string

// Possible says why a resize would not be safe, or is nil.
func Possible() error {
	if !process.SeesAllProcesses() {
		return errors.New("srpd runs outside the host's PID namespace, where a kill would leave the device stuck")
	}
	return nil
}

// Begin resizes a device whose socket is new and unread, and takes that over. delegate must have the agent
// run the job. The outcome comes once, when the relay has nothing more to wait for.
func (d Dir) Begin(device nbd.Device, socket int, sizeBytes int64, delegate func(Job) error) (r *Relay, outcome <-chan error, err error) {
	w, err := newWire(socket)
	if err != nil {
		return nil, nil, err
	}
	// The agent's first loan shows that a later daemon would be allowed one too.
	lent, err := w.lend()
	var own wire
	if err == nil {
		own, err = lent.borrow()
	}
	pending, finish := context.WithCancel(context.Background())
	if err == nil {
		r, err = startRelay(pending, own)
	}
	if err != nil {
		finish()
		w.close()
		return nil, nil, err
	}
	result := make(chan error, 1)
	go func() {
		err := delegate(Job{d, device, sizeBytes, lent})
		w.close()
		finish()
		result <- err
	}()
	return r, result, nil
}

// Resume gives a relay for a device that an agent is resizing, or else nil.
func (d Dir) Resume(device nbd.Device) (*Relay, error) {
	w, pending, err := d.borrow(context.Background(), device)
	if pending == nil {
		return nil, err
	}
	return startRelay(pending, w)
}

// Abandon is Netlink for a call that removes a device. It first fails the requests that a resize of that
// device waits for. No Relay of the device may be running.
func (d Dir) Abandon(device nbd.Device, call func() error) error {
	ctx, cancel := context.WithTimeout(context.Background(), abandonTimeout)
	defer cancel()
	for {
		w, pending, err := d.borrow(ctx, device)
		if err != nil {
			return err
		}
		if pending != nil {
			w.answerAll(pending, refuse)
			w.close()
		}
		if err := d.Netlink(call); !errors.Is(err, errStuck) || ctx.Err() != nil {
			return err
		}
	}
}

// A record says which agent holds a device's socket.
type record struct {
	Backend string
	Loans   wireLoans
}

func (d Dir) recordFile(device nbd.Device) string {
	return filepath.Join(string(d), device.Name()+".json")
}

// borrow gives an agent's wire, and a context that ends with its resize. That is nil if there is none.
func (d Dir) borrow(ctx context.Context, device nbd.Device) (w wire, pending context.Context, err error) {
	text, err := os.ReadFile(d.recordFile(device))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return w, nil, nil
	} else if err != nil {
		return w, nil, err
	}
	var r record
	if json.Unmarshal(text, &r) != nil || r.Backend != device.Backend {
		return w, nil, nil
	}
	// An agent that was killed leaves its record behind.
	if resizing, err := d.resizing(); !resizing {
		return w, nil, err
	}
	if w, err = r.Loans.borrow(); errors.Is(err, errLoanEnded) {
		return w, nil, nil
	} else if err != nil {
		return w, nil, fmt.Errorf("take over the resize of %s: %w", device.Path(), err)
	}
	pending, finish := context.WithCancel(ctx)
	go func() {
		defer finish()
		for ctx.Err() == nil && !r.Loans.Socket.ended() {
			time.Sleep(lockPoll)
		}
	}()
	return w, pending, nil
}
