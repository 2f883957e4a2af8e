package blockdev

// Opening a device, or changing its queue, can wait for I/O. If the daemon were killed meanwhile,
// that thread could not exit, the daemon's sockets would stay open, and no successor could take
// over. So such jobs go to an agent: a child process that lives as long as it has work.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// AgentCommand is the hidden subcommand that must call RunAgent.
const AgentCommand = "device-agent"

// linger keeps an idle agent for the next device of a login, since starting one costs more than its job.
const linger = 2 * time.Second

type jobKind string

const (
	jobPrepare jobKind = "prepare"
	jobProtect jobKind = "protect"
	jobClaim   jobKind = "claim"
	jobRelease jobKind = "release"
	jobDriver  jobKind = "driver"
	jobProbe   jobKind = "probe" // A claim that is released at once.
)

type job struct {
	ID       int
	Kind     jobKind
	Claim    int // The ID of the one that a release ends.
	Device   Device
	Tuning   []Attribute
	Fresh    bool
	ReadOnly *bool           // Nil leaves it alone.
	Request  json.RawMessage // A driver's.
}

type outcome struct {
	ID      int
	Error   string
	Claimed bool
}

var errClaimed = errors.New("something else has claimed the device")

// An Agent is the daemon's side. The zero value is ready, and is safe for concurrent use.
type Agent struct {
	mu     sync.Mutex
	child  *child
	lastID int
}

type child struct {
	stdin   io.WriteCloser
	users   int
	waiting map[int]chan error
}

func (a *Agent) do(ctx context.Context, j job) error {
	_, leave, err := a.run(ctx, nil, &j)
	leave()
	return err
}

// hold runs a job whose effect lasts until release.
func (a *Agent) hold(ctx context.Context, j job) (release func(), err error) {
	c, leave, err := a.run(ctx, nil, &j)
	release = func() {
		defer leave()
		if c != nil {
			_, leave, _ := a.run(context.WithoutCancel(ctx), c, &job{Kind: jobRelease, Claim: j.ID, Device: j.Device})
			leave()
		}
	}
	if err != nil {
		go release() // It may yet succeed.
		return nil, err
	}
	return release, nil
}

// run numbers a job and sends it to c, or if that is nil to the current child, which stays until leave.
func (a *Agent) run(ctx context.Context, c *child, j *job) (_ *child, leave func(), err error) {
	result := make(chan error, 1)
	a.mu.Lock()
	if c == nil && a.child == nil {
		a.child, err = a.start()
	}
	if c == nil {
		c = a.child
	}
	if err != nil {
		a.mu.Unlock()
		return nil, func() {}, fmt.Errorf("start a helper process: %w", err)
	}
	a.lastID++
	j.ID, c.waiting[a.lastID] = a.lastID, result
	c.users++
	a.mu.Unlock()

	leave = func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if c.users--; c.users == 0 {
			idleAfter := a.lastID
			time.AfterFunc(linger, func() {
				a.mu.Lock()
				defer a.mu.Unlock()
				if c.users == 0 && a.lastID == idleAfter {
					a.retireLocked(c)
				}
			})
		}
	}
	if err = json.NewEncoder(c.stdin).Encode(j); err == nil {
		select {
		case err = <-result:
		case <-ctx.Done():
			err = fmt.Errorf("%s does not answer: %w", j.Device.Path(), ctx.Err())
		}
	}
	return c, leave, err
}

func (a *Agent) retireLocked(c *child) {
	_ = c.stdin.Close()
	if a.child == c {
		a.child = nil
	}
}

func (a *Agent) start() (*child, error) {
	// This name holds even when an upgrade has replaced the file.
	cmd := exec.Command("/proc/self/exe", AgentCommand)
	cmd.Args[0] = "srpd-agent"
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	c := &child{stdin: stdin, waiting: map[int]chan error{}}
	go func() {
		a.listen(c, stdout)
		_ = cmd.Wait()
	}()
	return c, nil
}

func (a *Agent) listen(c *child, stdout io.Reader) {
	for decoder := json.NewDecoder(stdout); ; {
		var o outcome
		if decoder.Decode(&o) != nil {
			break
		}
		var err error
		if o.Claimed {
			err = errClaimed
		} else if o.Error != "" {
			err = errors.New(o.Error)
		}
		a.mu.Lock()
		if result := c.waiting[o.ID]; result != nil {
			result <- err
			delete(c.waiting, o.ID)
		}
		a.mu.Unlock()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.retireLocked(c)
	for _, result := range c.waiting {
		result <- errors.New("the helper process ended early")
	}
	clear(c.waiting)
}

// RunAgent is the child's side. It works until its input has ended, and its jobs have.
func RunAgent(in io.Reader, out io.Writer, forDriver func(json.RawMessage) error) {
	var mu sync.Mutex
	var jobs sync.WaitGroup
	defer jobs.Wait()
	claims := map[int]chan *os.File{}
	for decoder := json.NewDecoder(in); ; {
		var j job
		if decoder.Decode(&j) != nil {
			return
		}
		// A release may come while its claim is still being made, and must then wait for it.
		claim := claims[j.Claim]
		if delete(claims, j.Claim); j.Kind == jobClaim {
			claim = make(chan *os.File, 1)
			claims[j.ID] = claim
		}
		jobs.Go(func() {
			file, err := j.run(forDriver)
			if j.Kind == jobClaim {
				claim <- file
			} else if claim != nil {
				if held := <-claim; held != nil {
					err = held.Close()
				}
			}
			mu.Lock()
			defer mu.Unlock()
			o := outcome{ID: j.ID, Claimed: (j.Kind == jobClaim || j.Kind == jobProbe) && errors.Is(err, unix.EBUSY)}
			if err != nil {
				o.Error = err.Error()
			}
			_ = json.NewEncoder(out).Encode(o) // With the daemon gone, nobody is waiting.
		})
	}
}

func (j job) run(forDriver func(json.RawMessage) error) (claim *os.File, err error) {
	if j.Kind == jobDriver {
		return nil, forDriver(j.Request)
	}
	if !j.Device.has(j.Device.Mark) {
		return nil, nil
	}
	switch j.Kind {
	case jobClaim:
		// This fails if the device or any of its partitions is mounted or otherwise held.
		return os.OpenFile(j.Device.Path(), os.O_RDONLY|os.O_EXCL, 0)
	case jobProbe:
		file, err := os.OpenFile(j.Device.Path(), os.O_RDONLY|os.O_EXCL, 0)
		if err == nil {
			err = file.Close()
		}
		return nil, err
	case jobPrepare:
		if j.Device.NoScan {
			if err = j.Device.UpdatePartitions(); errors.Is(err, ErrPartitionInUse) {
				err = nil // As with any disk, that is for whoever changed the table to mend.
			}
		}
		if err := errors.Join(err, j.tune()); err != nil {
			return nil, err
		}
	case jobProtect, jobRelease, jobDriver:
	}
	if j.ReadOnly == nil {
		return nil, nil
	}
	// The first open also reads the partition table.
	if err = j.Device.SetReadOnly(*j.ReadOnly); err == nil && j.Fresh {
		// The kernel announces a connected device as a change, but LVM looks only at those that are added.
		err = os.WriteFile(j.Device.file("uevent"), []byte("add"), 0)
	}
	return nil, err
}

func (j job) tune() error {
	for _, a := range j.Tuning {
		if err := os.WriteFile(j.Device.file(a.File), []byte(a.Value), 0); err != nil {
			return err
		}
	}
	return nil
}
