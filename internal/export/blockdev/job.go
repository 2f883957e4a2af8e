package blockdev

// The agent's side. A job that is cut short by a kill is simply given to the next agent.

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

type jobKind string

const (
	jobPrepare jobKind = "prepare"
	jobProtect jobKind = "protect"
	jobClaim   jobKind = "claim"
	jobRelease jobKind = "release"
	jobProbe   jobKind = "probe" // A claim that is released at once.
	jobCensus  jobKind = "census"
	jobDriver  jobKind = "driver"
)

// A DriverJob names a job that only one driver knows.
type DriverJob string

// DriverJobs says how to do each.
type DriverJobs map[DriverJob]Handler

// A Handler does a job, given the request that was passed to Delegate.
type Handler struct {
	do            func(json.RawMessage) error
	callersThread bool
}

// OnAnyThread makes a Handler whose jobs run at once.
func OnAnyThread[Request any](do func(Request) error) Handler {
	return Handler{do: func(encoded json.RawMessage) error {
		var r Request
		if err := json.Unmarshal(encoded, &r); err != nil {
			return err
		}
		return do(r)
	}}
}

// OnCallersThread makes a Handler whose jobs run one by one, on the goroutine that called RunAgent.
func OnCallersThread[Request any](do func(Request) error) Handler {
	return Handler{do: OnAnyThread(do).do, callersThread: true}
}

type job struct {
	ID      int
	Kind    jobKind
	Claim   int // The ID of the one that a release ends.
	Device  Device
	Setup   Setup
	Driver  DriverJob
	Request json.RawMessage
}

type outcome struct {
	ID      int
	Error   string
	Warning string
	Claimed bool
	Census  *census
}

var errClaimed = errors.New("something else has claimed the device")

func (o outcome) err() error {
	switch {
	case o.Claimed:
		return errClaimed
	case o.Error != "":
		return errors.New(o.Error)
	}
	return nil
}

// RunAgent works until its input has ended, and its jobs have.
func RunAgent(in io.Reader, out io.Writer, drivers DriverJobs) {
	here := make(chan func())
	go func() {
		defer close(here)
		runJobs(in, out, drivers, here)
	}()
	for work := range here {
		work()
	}
}

func runJobs(in io.Reader, out io.Writer, drivers DriverJobs, callersThread chan<- func()) {
	var writing sync.Mutex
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
		delete(claims, j.Claim)
		if j.Kind == jobClaim {
			claim = make(chan *os.File, 1)
			claims[j.ID] = claim
		}
		work := func() {
			o := j.run(drivers, claim)
			writing.Lock()
			defer writing.Unlock()
			_ = json.NewEncoder(out).Encode(o) // With the daemon gone, nobody is waiting.
		}
		if drivers[j.Driver].callersThread {
			jobs.Go(func() { callersThread <- work })
		} else {
			jobs.Go(work)
		}
	}
}

func (j job) run(drivers DriverJobs, claim chan *os.File) outcome {
	o := outcome{ID: j.ID}
	var err error
	switch j.Kind {
	case jobDriver:
		err = fmt.Errorf("the helper process has no job %q", j.Driver)
		if do := drivers[j.Driver].do; do != nil {
			err = do(j.Request)
		}
	case jobCensus:
		o.Census = takeCensus(j.Device.Sysfs)
	case jobRelease:
		if claim != nil {
			_ = (<-claim).Close() // It is nil if the claim failed.
		}
	case jobClaim, jobProbe:
		var file *os.File
		file, err = j.Device.claim()
		o.Claimed = errors.Is(err, unix.EBUSY)
		if j.Kind == jobClaim {
			claim <- file
		} else {
			_ = file.Close()
		}
	case jobPrepare, jobProtect:
		o.Warning, err = j.change()
	}
	if err != nil {
		o.Error = err.Error()
	}
	return o
}

// claim fails if the device or any of its partitions is mounted, in any namespace, or otherwise held.
// It gives nil for a device that is no longer ours.
func (d Device) claim() (*os.File, error) {
	if ours, err := d.has(d.Mark); !ours {
		return nil, err
	}
	return d.open(os.O_RDONLY | os.O_EXCL)
}

func (j job) change() (warning string, err error) {
	if ours, err := j.Device.has(j.Device.Mark); !ours {
		return "", err
	}
	if j.Kind == jobPrepare {
		return j.Device.prepare(j.Setup)
	}
	return "", j.Device.SetReadOnly(j.Setup.ReadOnly)
}
