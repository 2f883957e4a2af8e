package blockdev

// Opening a device, or changing its queue, can wait for I/O. If the daemon were killed meanwhile,
// that thread could not exit, the daemon's sockets would stay open, and no successor could take
// over. So such jobs go to an agent: a child process that lives as long as it has work.
// This file is the daemon's side, and job.go the child's.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
)

// AgentCommand is the argument with which the program must call RunAgent.
const AgentCommand = "device-agent"

// linger keeps an idle agent for the next device of a login, since starting one costs more than its job.
const linger = 2 * time.Second

var errEndedEarly = errors.New("the helper process ended early")

// An Agent is the daemon's side. The zero value is ready, and is safe for concurrent use.
type Agent struct {
	mu     sync.Mutex
	child  *child
	lastID int
}

type child struct {
	stdin   io.WriteCloser
	users   int
	waiting map[int]chan outcome
}

// Prepare tunes a device's queue, and gives a new device its partitions.
func (a *Agent) Prepare(ctx context.Context, d Device, s Setup) (warning string, err error) {
	o, err := a.do(ctx, job{Kind: jobPrepare, Device: d, Setup: s})
	return o.Warning, err
}

// SetReadOnly sets or clears a device's write protection.
func (a *Agent) SetReadOnly(ctx context.Context, d Device, on bool) error {
	_, err := a.do(ctx, job{Kind: jobProtect, Device: d, Setup: Setup{ReadOnly: on}})
	return err
}

func (a *Agent) do(ctx context.Context, j job) (outcome, error) {
	c, err := a.enter()
	if err != nil {
		return outcome{}, err
	}
	defer a.leave(c)
	return a.send(ctx, c, &j)
}

// claim opens a device exclusively, until release.
func (a *Agent) claim(ctx context.Context, d Device) (release func(), err error) {
	c, err := a.enter()
	if err != nil {
		return nil, err
	}
	j := job{Kind: jobClaim, Device: d}
	_, err = a.send(ctx, c, &j)
	release = func() {
		defer a.leave(c)
		_, _ = a.send(context.WithoutCancel(ctx), c, &job{Kind: jobRelease, Claim: j.ID})
	}
	if err != nil {
		go release() // It may yet succeed.
		return nil, err
	}
	return release, nil
}

// enter gives a child, which stays until leave.
func (a *Agent) enter() (_ *child, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.child == nil {
		if a.child, err = a.start(); err != nil {
			return nil, fmt.Errorf("start a helper process: %w", err)
		}
	}
	a.child.users++
	return a.child, nil
}

func (a *Agent) leave(c *child) {
	a.mu.Lock()
	defer a.mu.Unlock()
	c.users--
	if c.users > 0 {
		return
	}
	idleAfter := a.lastID
	time.AfterFunc(linger, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if c.users == 0 && a.lastID == idleAfter {
			a.retireLocked(c)
		}
	})
}

// send numbers a job, and waits for its outcome.
func (a *Agent) send(ctx context.Context, c *child, j *job) (outcome, error) {
	result := make(chan outcome, 1)
	a.mu.Lock()
	a.lastID++
	j.ID, c.waiting[a.lastID] = a.lastID, result
	a.mu.Unlock()
	if err := json.NewEncoder(c.stdin).Encode(j); err != nil {
		return outcome{}, fmt.Errorf("%w: %w", errEndedEarly, err)
	}
	select {
	case o := <-result:
		return o, o.err()
	case <-ctx.Done():
		return outcome{}, fmt.Errorf("%s does not answer: %w", j.Device.Path(), ctx.Err())
	}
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
	if strings.HasPrefix(os.Args[0], "@") { // systemd spares such a process when it switches root or shuts down.
		cmd.Args[0] = "@srpd-agent"
	}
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
	c := &child{stdin: stdin, waiting: map[int]chan outcome{}}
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
		a.mu.Lock()
		if result := c.waiting[o.ID]; result != nil {
			result <- o
			delete(c.waiting, o.ID)
		}
		a.mu.Unlock()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.retireLocked(c)
	for _, result := range c.waiting {
		result <- outcome{Error: errEndedEarly.Error()}
	}
	clear(c.waiting)
}
