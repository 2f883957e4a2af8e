package export

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/nbd"
)

const (
	// BackendPrefix carries the version of the backend identifier. The udev rules know it too.
	BackendPrefix = "srpd1-"

	// parkAfter is how long requests are held on a live socket, each drawing a kernel log line a second.
	parkAfter = 2 * time.Second
	// A resize waits until the requests of any earlier socket have been resent and answered, and
	// until those on this one are prompt.
	resizeAfter  = 3 * time.Second
	promptWithin = 500 * time.Millisecond

	lookAgain    = 250 * time.Millisecond
	reconnectGap = 50 * time.Millisecond
)

// A device is a disk on /dev/nbdX. Its supervisor goroutine makes the blocking calls: it replaces
// the socket whenever it dies, parks the device in an outage, and passes changes on to the kernel.
type device struct {
	host *Host
	disk *initiator.Disk
	log  *zap.Logger
	wake chan struct{}
	quit chan struct{}
	done chan struct{}
	once sync.Once

	prepared   chan struct{}
	prepareErr error

	mu     sync.Mutex
	kernel nbd.Device

	// Owned by the loop.
	conn     *nbd.Conn // Until its last request has ended.
	connAt   time.Duration
	stopped  bool
	noPark   bool
	seen     look
	whenIdle []chan struct{}

	// Owned by the supervisor.
	sizeBytes int64
	readOnly  bool
	parked    bool
	lastErr   string
}

// A look is what the supervisor acts on.
type look struct {
	info  initiator.Info
	state initiator.DiskState
}

// KernelDevices finds the devices that earlier daemons have left, by disk. A disk has several only
// if all but one were disconnected while something held them open.
func (h *Host) KernelDevices() map[initiator.DiskID][]nbd.Device {
	found := map[initiator.DiskID][]nbd.Device{}
	for _, d := range nbd.Devices(h.Sysfs) {
		if id, ok := strings.CutPrefix(d.Backend, BackendPrefix); ok {
			found[initiator.DiskID(id)] = append(found[initiator.DiskID(id)], d)
		}
	}
	return found
}

// SizeBytes is the size that the kernel gives a device.
func SizeBytes(d nbd.Device) int64 {
	sectors, _ := strconv.ParseInt(d.Attribute("size"), 10, 64)
	return sectors * 512
}

// Device exports a disk on one of the devices left for it, or else on a new one. If it takes one
// over, it calls fence on the loop before it serves any request.
func (h *Host) Device(disk *initiator.Disk, left []nbd.Device, fence func()) (Export, error) {
	d := &device{
		host: h, disk: disk,
		wake: make(chan struct{}, 1), quit: make(chan struct{}), done: make(chan struct{}), prepared: make(chan struct{}),
	}
	var info initiator.Info
	h.Loop.Call(func() { info = disk.Info() })
	fd, fresh, err := d.open(info, left)
	if err != nil {
		return nil, err
	}
	d.log = h.Log.With(zap.String("device", d.Path()))
	if !fresh {
		h.Loop.Call(fence)
	}
	d.serve(fd)
	go func() {
		d.prepareErr = d.prepare(fresh, info.ReadOnly)
		close(d.prepared)
	}()
	d.readOnly = info.ReadOnly
	go d.supervise()
	return d, nil
}

func (d *device) open(info initiator.Info, left []nbd.Device) (fd int, fresh bool, err error) {
	for _, kernel := range left {
		if kernel.Gone() {
			continue
		}
		size, block := SizeBytes(kernel), kernel.Attribute("queue/logical_block_size")
		if size > info.SizeBytes || size > 0 && block != strconv.Itoa(info.BlockBytes) {
			return -1, false, fmt.Errorf("%s has %d bytes in blocks of %s, but its LUN now has %d in blocks of %d",
				kernel.Path(), size, block, info.SizeBytes, info.BlockBytes)
		}
		// The kernel may take a moment to notice that the last server has died.
		for range time.Second / reconnectGap {
			if fd, err = kernel.Reconnect(); !errors.Is(err, nbd.ErrServed) {
				break
			}
			time.Sleep(reconnectGap)
		}
		if !errors.Is(err, nbd.ErrGone) {
			d.setKernel(kernel, size)
			return fd, false, err
		}
	}
	export := describe(BackendPrefix+string(info.ID), info)
	export.ReadOnly = false // That flag could never be cleared again, so prepare sets the device's own.
	kernel, fd, err := nbd.Connect(d.host.Sysfs, export)
	if err == nil {
		d.setKernel(kernel, info.SizeBytes)
	}
	return fd, true, err
}

func (d *device) setKernel(kernel nbd.Device, sizeBytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernel, d.sizeBytes = kernel, sizeBytes
}

func (d *device) device() nbd.Device {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.kernel
}

func (d *device) Path() string { return d.device().Path() }

// prepare tunes the queue and reads the partition table. On takeover it finishes what a crash may
// have cut short, but leaves what an administrator may have set.
func (d *device) prepare(fresh, readOnly bool) error {
	job := job{Kind: jobPrepare, Device: d.device(), Fresh: fresh}
	if fresh || readOnly {
		job.ReadOnly = &readOnly
	}
	err := d.host.agent.do(context.Background(), job)
	if err != nil {
		d.log.Warn("cannot prepare the device", zap.Error(err))
	}
	return err
}

func (d *device) Ready(ctx context.Context) error {
	for {
		var now look
		d.host.Loop.Call(func() { d.Changed(); now = d.seen })
		if now.state != initiator.DiskServing {
			return nil // Its state says why.
		}
		wait := d.prepared
		select {
		case <-wait:
			kernel := d.device()
			if SizeBytes(kernel) >= now.info.SizeBytes && (!now.info.ReadOnly || kernel.Attribute("ro") == "1") || d.prepareErr != nil {
				return d.prepareErr
			}
			wait = nil
		default:
		}
		select {
		case <-wait:
		case <-time.After(reconnectGap):
		case <-ctx.Done():
			return fmt.Errorf("%s is not ready yet: %w", d.Path(), ctx.Err())
		}
	}
}

func (d *device) serve(fd int) {
	served := false
	d.host.Loop.Call(func() {
		if served = !d.stopped; served {
			d.conn = nbd.Serve(d.host.Loop, fd, Backend{d.disk}, math.MaxInt64, d.connEnded)
			d.connAt = d.host.Loop.Now()
		}
	})
	if !served {
		_ = os.NewFile(uintptr(fd), "nbd").Close()
	}
}

func (d *device) connEnded(e nbd.Ending) {
	d.conn = nil
	if e.UnreportedFlush {
		d.disk.FailNextFlush()
	}
	// A request that always fails after a long hold would otherwise be resent for ever.
	d.noPark = e.Unreported
	if e.Err != nil && !d.stopped {
		d.log.Warn("the kernel dropped its socket; replacing it", zap.Error(e.Err))
	}
	for _, idle := range d.whenIdle {
		close(idle)
	}
	d.whenIdle = nil
	d.poke()
}

func (d *device) poke() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

func (d *device) Changed() {
	state, _ := d.disk.State()
	if now := (look{d.disk.Info(), state}); now != d.seen {
		d.seen = now
		d.poke()
	}
}

func (d *device) supervise() {
	defer close(d.done)
	for {
		var again <-chan time.Time
		if pause := d.step(); pause > 0 {
			again = time.After(pause)
		}
		select {
		case <-d.wake:
		case <-again:
		case <-d.quit:
			return
		}
	}
}

// step does the next thing that the device needs, and says when to look again unprompted.
func (d *device) step() (pause time.Duration) {
	var now look
	var connected, park, prompt, stopped bool
	d.host.Loop.Call(func() {
		d.Changed()
		now, connected, stopped = d.seen, d.conn != nil, d.stopped
		if !connected || stopped || d.parked {
			return
		}
		_, heldFor := d.disk.State()
		oldest, age := d.conn.Oldest(), d.host.Loop.Now()-d.connAt
		prompt = now.state == initiator.DiskServing && oldest < promptWithin && age >= resizeAfter
		if now.state == initiator.DiskHolding && heldFor >= parkAfter && oldest > 0 && (!d.noPark || age > time.Hour) {
			park = true
			d.conn.Abort()
		}
	})
	holding := now.state == initiator.DiskHolding
	switch {
	case stopped || now.state == initiator.DiskClosed:
		return 0
	case park:
		d.parked = true
		return d.report("park", d.parkKernel())
	case d.parked && (connected || holding):
		// The old socket's requests must end first, or one could land after its own resent twin.
		return lookAgain
	case !connected:
		return d.report("reconnect", d.reconnect(now.info))
	case holding:
		return lookAgain
	case now.info.ReadOnly != d.readOnly:
		d.readOnly = now.info.ReadOnly
		return d.report("protect", d.setReadOnly(d.readOnly))
	case now.info.SizeBytes > d.sizeBytes && !prompt:
		return lookAgain
	case now.info.SizeBytes > d.sizeBytes:
		err := d.device().Resize(now.info.SizeBytes)
		if err == nil {
			d.sizeBytes = now.info.SizeBytes
		}
		return d.report("resize", err)
	}
	return 0
}

// report logs a failure once however often it repeats, and asks for another step.
func (d *device) report(what string, err error) (pause time.Duration) {
	if err == nil {
		d.lastErr = ""
		return time.Nanosecond
	}
	if err.Error() != d.lastErr {
		d.lastErr = err.Error()
		d.log.Warn("cannot "+what+" the device", zap.Error(err))
	}
	return time.Second
}

// parkKernel waits for the kernel to notice that the socket is dead; before that, Park does nothing.
func (d *device) parkKernel() error {
	time.Sleep(reconnectGap)
	return d.device().Park()
}

func (d *device) reconnect(info initiator.Info) error {
	fd, fresh, err := d.open(info, []nbd.Device{d.device()})
	if err != nil {
		return err
	}
	d.parked = false
	d.serve(fd)
	if fresh {
		d.log.Warn("the device was disconnected behind srpd's back; use 'srpd logout' to remove it", zap.String("now", d.Path()))
		go func() { _ = d.prepare(true, info.ReadOnly) }()
	}
	return nil
}

// setReadOnly gives up waiting soon, since opening the device may need this very supervisor.
func (d *device) setReadOnly(on bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), parkAfter)
	defer cancel()
	return d.host.agent.do(ctx, job{Kind: jobProtect, Device: d.device(), ReadOnly: &on})
}

func (d *device) Claim(ctx context.Context) (release func(), err error) {
	kernel := d.device()
	if kernel.Gone() {
		return func() {}, nil
	}
	if err := d.host.awaitUnused(ctx, kernel); err != nil {
		return nil, err
	}
	release, err = d.host.agent.hold(ctx, job{Kind: jobClaim, Device: kernel})
	if errors.Is(err, errClaimed) {
		err = &BusyError{kernel.Path(), "in use: mounted in another namespace, or held by swap, LVM, RAID or the like"}
	}
	return release, err
}

// halt ends the supervisor, so that it cannot revive what is being taken down.
func (d *device) halt() {
	d.once.Do(func() { close(d.quit) })
}

func (d *device) Remove() error {
	d.host.Loop.Call(func() { d.stopped = true })
	d.halt()
	<-d.done
	if d.readOnly {
		_ = d.setReadOnly(false) // The flag would stay for the next user of the index.
	}
	err := d.device().Disconnect()
	d.host.Loop.Call(d.Abort)
	if err != nil {
		return fmt.Errorf("disconnect %s: %w", d.Path(), err)
	}
	return nil
}

func (d *device) Drain(ctx context.Context) {
	// A resize must not be left waiting for requests that nobody will read.
	d.halt()
	select {
	case <-d.done:
	case <-ctx.Done():
	}
	idle := make(chan struct{})
	d.host.Loop.Call(func() {
		if d.stopped = true; d.conn == nil {
			close(idle)
			return
		}
		d.whenIdle = append(d.whenIdle, idle)
		d.conn.Drain()
	})
	select {
	case <-idle:
	case <-ctx.Done():
	}
}

func (d *device) Abort() {
	d.stopped = true
	d.halt()
	if d.conn != nil {
		d.conn.Abort()
	}
}
