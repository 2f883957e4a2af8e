package resize

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"srpd/nbd"
)

// Command is the hidden subcommand that must call RunHelper.
const Command = "device-resize"

const (
	// abandonSignal has a helper fail its requests, for when no daemon will answer them.
	abandonSignal = syscall.SIGUSR1
	lockTimeout   = 10 * time.Second
	// dialTimeout is how long the daemon has to finish the requests in hand. If it takes longer, this is
	// no time for a resize.
	dialTimeout = 4 * time.Second
)

// RunHelper is the child's side. Until the daemon has dialled, it gives up when its input ends.
func RunHelper(in io.Reader, out io.Writer) {
	signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE)
	abandoned, stop := signal.NotifyContext(context.Background(), abandonSignal)
	defer stop()
	h := helper{out: json.NewEncoder(out), abandoned: abandoned}
	if json.NewDecoder(in).Decode(&h.job) != nil {
		return
	}
	wanted, unwanted := context.WithCancel(abandoned)
	go func() {
		_, _ = io.Copy(io.Discard, in)
		unwanted()
	}()
	if err := h.run(wanted); err != nil {
		h.report(err)
	}
}

type helper struct {
	job
	out       *json.Encoder
	abandoned context.Context
}

func (h *helper) report(err error) {
	var r report
	if err != nil {
		r.Error = err.Error()
	}
	_ = h.out.Encode(r) // With the daemon gone, nobody is waiting.
}

// run returns what kept it from asking for the resize.
func (h *helper) run(wanted context.Context) error {
	ctx, cancel := context.WithTimeout(wanted, lockTimeout)
	defer cancel()
	lock, err := h.Dir.lockAlone(ctx)
	if err != nil {
		return err
	}
	path := filepath.Join(string(h.Dir), socketName(h.Device))
	_ = os.Remove(path) // A dead helper's.
	var listener *net.UnixListener
	if err := h.Dir.withAddress(h.Device, func(address string) (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: address})
		return err
	}); err != nil {
		unlock(lock)
		return err
	}
	listener.SetUnlinkOnClose(false)
	// The name is the next helper's once the lock is, and Abandon takes the close for the lock's release.
	withdraw := func() {
		_ = os.Remove(path)
		unlock(lock)
		_ = listener.Close()
	}
	h.report(nil)

	daemons := accept(listener)
	var first, kernel io.ReadWriteCloser
	select {
	case first = <-daemons:
		kernel, err = h.takeSocket()
	case <-wanted.Done():
		err = wanted.Err()
	case <-time.After(dialTimeout):
		err = errors.New("the device's requests are too slow")
	}
	if err != nil {
		withdraw()
		return err
	}
	resized := make(chan struct{})
	go func() {
		err := h.Device.Resize(h.SizeBytes)
		withdraw()
		h.report(err)
		close(resized)
	}()
	newRelay(kernel, resized).run(h.abandoned, first, daemons)
	return nil
}

func (h *helper) takeSocket() (io.ReadWriteCloser, error) {
	fd, err := h.Device.ReconnectWithin(time.Second)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "kernel"), nil
}

func accept(listener *net.UnixListener) <-chan io.ReadWriteCloser {
	daemons := make(chan io.ReadWriteCloser)
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				time.Sleep(lockPoll)
				continue
			}
			if raw, err := conn.SyscallConn(); err == nil {
				_ = raw.Control(func(fd uintptr) { nbd.Enlarge(int(fd)) })
			}
			daemons <- conn
		}
	}()
	return daemons
}
