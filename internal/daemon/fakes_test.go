package daemon

// A host with no threads, clock, adapters or devices of its own, for a test inside a synctest bubble.

import (
	"context"
	"fmt"
	"sync"
	"time"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/discovery"
	"srpd/internal/engine"
	"srpd/internal/export"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
	"srpd/transport/ports"
)

// fakeTick divides none of the daemon's periods, so that the loop and a timer of another goroutine are
// never due at once.
const fakeTick = 4_999_979 * time.Nanosecond

// A fakeLoop keeps a simulated clock in step with the bubble's.
type fakeLoop struct {
	*sim.Clock
	calls chan func()
	ended chan struct{}
}

func startFakeLoop() *fakeLoop {
	l := &fakeLoop{sim.NewClock(), make(chan func(), 1024), make(chan struct{})}
	go func() {
		tick := time.NewTicker(fakeTick)
		defer tick.Stop()
		for {
			select {
			case f := <-l.calls:
				f()
				l.Run(0)
			case <-tick.C:
				l.Run(fakeTick)
			case <-l.ended:
				return
			}
		}
	}()
	return l
}

func (l *fakeLoop) Post(f func()) { l.calls <- f }

func (l *fakeLoop) Call(f func()) {
	done := make(chan struct{})
	l.Post(func() { f(); close(done) })
	select {
	case <-done:
	case <-l.ended:
	}
}

// noSubnet is a host with no InfiniBand port.
type noSubnet struct{}

func (noSubnet) LocalPorts() []ports.Port       { return nil }
func (noSubnet) Found() []discovery.Found       { return nil }
func (noSubnet) Ports() []control.DiscoveryPort { return nil }
func (noSubnet) Rescan(context.Context) error   { return nil }
func (noSubnet) SetInterval(time.Duration)      {}
func (noSubnet) Close()                         {}

// A fakeKernel is a driver whose devices outlive a daemon, with their users.
type fakeKernel struct {
	seed   uint64
	booted time.Time
	loop   *fakeLoop // The current daemon's.

	mu      sync.Mutex
	devices map[initiator.DiskID]*fakeDevice
	made    int
}

func newFakeKernel(seed uint64) *fakeKernel {
	return &fakeKernel{seed: seed, booted: time.Now().Add(-time.Hour), devices: map[initiator.DiskID]*fakeDevice{}}
}

func (k *fakeKernel) Available() error { return nil }

func (k *fakeKernel) Orphans([]initiator.DiskID) map[initiator.DiskID][]export.Orphan {
	k.mu.Lock()
	defer k.mu.Unlock()
	all := map[initiator.DiskID][]export.Orphan{}
	for id, d := range k.devices {
		all[id] = []export.Orphan{{Path: d.path}}
	}
	return all
}

func (k *fakeKernel) Attach(disk *engine.Disk, r export.Request) (_ export.Export, err error) {
	var d *fakeDevice
	k.loop.Call(func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		id := disk.Info().ID
		d = k.devices[id]
		switch {
		case d == nil:
			k.made++
			d = &fakeDevice{kernel: k, id: id, path: fmt.Sprint("/dev/fake", k.made)}
			k.devices[id] = d
		case d.disk != nil || len(r.Orphans) == 0:
			err = fmt.Errorf("WRONG: %s would be a second device of its disk", d.path)
			return
		}
		d.disk = disk
		disk.Bind(d)
	})
	return d, err
}

// A fakeDevice is an export, and what its user does with it.
type fakeDevice struct {
	kernel *fakeKernel
	id     initiator.DiskID
	path   string

	// The kernel's lock guards these.
	disk          *engine.Disk // Nil while it has no daemon.
	open, claimed bool
}

func (d *fakeDevice) locked(f func()) {
	d.kernel.mu.Lock()
	defer d.kernel.mu.Unlock()
	f()
}

func (d *fakeDevice) Path() string                    { return d.path }
func (d *fakeDevice) Changed()                        {}
func (d *fakeDevice) Abort()                          { d.locked(func() { d.disk = nil }) }
func (d *fakeDevice) Ready(context.Context) error     { return nil }
func (d *fakeDevice) Health() export.Health           { return export.Health{} }
func (d *fakeDevice) Configure(export.Settings) error { return nil }
func (d *fakeDevice) Drain(context.Context)           {}

func (d *fakeDevice) InUse(context.Context) (open bool, _ error) {
	d.locked(func() { open = d.open })
	return open, nil
}

func (d *fakeDevice) Claim(context.Context) (release func(), err error) {
	d.locked(func() {
		if d.open || d.claimed {
			err = &export.BusyError{Path: d.path, Use: "open in a process"}
			return
		}
		d.claimed, release = true, func() { d.locked(func() { d.claimed = false }) }
	})
	return release, err
}

func (d *fakeDevice) Remove() error {
	d.locked(func() {
		d.disk = nil
		delete(d.kernel.devices, d.id)
	})
	return nil
}

func (k *fakeKernel) open(id initiator.DiskID) (*fakeDevice, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	d := k.devices[id]
	if d == nil || d.claimed {
		return nil, fmt.Errorf("%s has no device that can be opened", id)
	}
	d.open = true
	return d, nil
}

func (d *fakeDevice) Close() error {
	d.locked(func() { d.open = false })
	return nil
}

func (d *fakeDevice) doAt(op nbd.Op, offset int64, data []byte) nbd.Errno {
	io := &fakeIO{op: map[nbd.Op]initiator.Op{nbd.OpRead: initiator.OpRead, nbd.OpWrite: initiator.OpWrite, nbd.OpFlush: initiator.OpFlush}[op], data: data}
	time.Sleep(time.Nanosecond) // Whatever else is due goes first.
	io.ended = make(chan error, 1)
	d.kernel.loop.Call(func() {
		d.locked(func() { io.request = d.disk.NewRequest(io) })
		if ready, err := io.request.Begin(io.op, offset, int64(len(data)), false); err != nil {
			io.ended <- err
		} else if ready {
			io.Ready()
		}
	})
	if <-io.ended != nil {
		return nbd.EIO
	}
	return nbd.OK
}

type fakeIO struct {
	op      initiator.Op
	data    []byte
	request *initiator.Request
	ended   chan error
}

func (io *fakeIO) Ready() {
	if io.op == initiator.OpWrite {
		rest := io.data
		for _, buffer := range io.request.Buffers() {
			rest = rest[copy(buffer, rest):]
		}
	}
	io.request.Start()
}

func (io *fakeIO) Done(err error) {
	if io.op == initiator.OpRead && err == nil {
		rest := io.data
		for _, buffer := range io.request.Buffers() {
			rest = rest[copy(rest, buffer):]
		}
	}
	io.request.Release()
	io.ended <- err
}
