package subnet

// Any goroutine sends a request and waits. One goroutine, read, takes every MAD that arrives and
// hands it to the caller with that transaction ID, or to the subscriber if it is a report.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"srpd/transport"
	"srpd/transport/ports"
)

const (
	// tries is how often a request is sent within its timeout.
	tries = 5
	// saWindow bounds the requests outstanding at the subnet administrator, which every host shares.
	saWindow = 32
	// busyPause is the first wait before asking a busy peer again. It doubles.
	busyPause = 20 * time.Millisecond
	// kernelGrace is how long past its timeout a request waits for the kernel's verdict.
	kernelGrace = 2 * time.Second
)

// An agent is a registration with the kernel for one class of MAD.
type agent int

// A packet is a MAD with the address of the far end.
type packet struct {
	agent     agent
	lid       LID
	qp        uint32
	sl        uint8
	pkeyIndex int
	timedOut  bool // The kernel is handing back an unanswered request.
	mad       mad
}

// A wire carries packets. Its close ends a waiting receive.
type wire interface {
	register(c class, reports bool) (agent, error)
	send(p packet, timeout time.Duration, retries int) error
	receive() (packet, error)
	close()
}

// A Client speaks from one local port, as that port was when the client was opened: open another
// when its LID, partitions or subnet manager change. It is safe for concurrent use.
type Client struct {
	wire    wire
	local   ports.Port
	pkeys   []transport.PKey // The port's table, by index.
	timeout time.Duration
	manager packet // Addressed to the subnet administrator.
	dm      agent
	saSlots chan struct{}

	done chan struct{} // Closed when read ends, after it sets err.
	err  error

	mu      sync.Mutex
	lastTID uint32
	waiting map[uint32]chan packet
	notify  func(Notice) // Set once reports are ours.
}

// Open makes a client on an active InfiniBand port. Each request may take timeout, resends
// included.
func Open(sysfs ports.Sysfs, local ports.Port, timeout time.Duration) (*Client, error) {
	if _, err := os.Stat(filepath.Join(string(sysfs), "class/infiniband_mad/abi_version")); err != nil {
		return nil, ErrNoUMAD
	}
	switch {
	case local.State == "DOWN":
		return nil, ErrLinkDown
	case local.State == ports.Unresponsive:
		return nil, errors.New("the adapter does not answer")
	case !local.Active() || local.SMLID == 0:
		return nil, fmt.Errorf("%w has set up the port (its state is %s); start opensm, or the switch's manager",
			ErrNoManager, local.State)
	}
	w, err := openUMAD(local.Port)
	if err != nil {
		return nil, err
	}
	return newClient(w, local, sysfs.PKeys(local.Port), timeout)
}

func newClient(w wire, local ports.Port, pkeys []transport.PKey, timeout time.Duration) (*Client, error) {
	sa, saErr := w.register(classSA, false)
	dm, dmErr := w.register(classDM, false)
	if err := errors.Join(saErr, dmErr); err != nil {
		w.close()
		return nil, err
	}
	// The administrator lives in the default partition, which need not come first in the table.
	index := slices.Index(pkeys, 0xffff)
	if index < 0 {
		index = max(0, slices.Index(pkeys, 0x7fff))
	}
	c := &Client{
		wire: w, local: local, pkeys: pkeys, dm: dm,
		timeout: max(timeout, tries*time.Millisecond), // The kernel takes 0 ms to mean "expect no answer".
		manager: packet{agent: sa, lid: LID(local.SMLID), qp: 1, sl: local.SMSL, pkeyIndex: index},
		saSlots: make(chan struct{}, saWindow),
		done:    make(chan struct{}),
		waiting: map[uint32]chan packet{},
	}
	go c.read()
	return c, nil
}

// Close fails every request in flight. Call it once.
func (c *Client) Close() {
	c.wire.close()
	<-c.done
}

// Done is closed once the client is of no more use, as when its adapter has left.
func (c *Client) Done() <-chan struct{} { return c.done }

// Local is the port that the client speaks from.
func (c *Client) Local() transport.Endpoint { return c.local.Endpoint }

// Partitions lists the local port's P_Keys in table order.
func (c *Client) Partitions() []transport.PKey {
	var keys []transport.PKey
	for _, key := range c.pkeys {
		if key.Partition() != 0 && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

func (c *Client) read() {
	defer close(c.done)
	for {
		p, err := c.wire.receive()
		switch {
		case err != nil:
			c.err = fmt.Errorf("receive a MAD: %w", err)
			return
		case len(p.mad) < 16: // Without a transaction ID it is nobody's; the request will time out.
		case p.mad.method() == methodReport:
			c.takeReport(p)
		default:
			c.mu.Lock()
			caller := c.waiting[p.mad.tid()]
			delete(c.waiting, p.mad.tid())
			c.mu.Unlock()
			if caller != nil {
				caller <- p
			}
		}
	}
}

// call returns a successful reply to p, asking again while the peer is busy.
func (c *Client) call(ctx context.Context, p packet) (mad, error) {
	for try := 1; ; try++ {
		reply, err := c.exchange(ctx, p)
		if err != nil {
			return nil, err
		}
		err = checkReply(p.mad, reply)
		var s status
		busy := errors.As(err, &s) && (s&statusBusy != 0 || p.mad.class() == classSA && s == statusNoResources)
		if !busy || try == tries {
			return reply, err
		}
		select {
		case <-time.After(busyPause << (try - 1)):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *Client) exchange(ctx context.Context, p packet) (mad, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	answer := make(chan packet, 1)
	c.mu.Lock()
	c.lastTID++
	tid := c.lastTID
	c.waiting[tid] = answer
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		delete(c.waiting, tid)
		c.mu.Unlock()
	}()
	be.PutUint32(p.mad[12:], tid)
	if err := c.wire.send(p, c.timeout/tries, tries-1); err != nil {
		return nil, err
	}
	backstop := time.NewTimer(c.timeout + kernelGrace)
	defer backstop.Stop()
	select {
	case reply := <-answer:
		if !reply.timedOut {
			return reply.mad, nil
		}
	case <-backstop.C:
	case <-c.done:
		return nil, c.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	return nil, fmt.Errorf("%w in %v", ErrTimeout, c.timeout)
}
