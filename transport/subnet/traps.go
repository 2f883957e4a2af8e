package subnet

// The administrator forwards traps, as reports, to the ports that subscribe (13.4.11).

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"srpd/transport"
)

const (
	attrNotice     attribute = 0x0002
	attrInformInfo attribute = 0x0003
)

// A Trap is a kind of change in the subnet.
type Trap uint16

// The traps that Subscribe asks for.
const (
	TrapPortUp       Trap = 64
	TrapPortDown     Trap = 65
	TrapCapabilities Trap = 144
)

// A Notice is one trap.
type Notice struct {
	Trap Trap
	GID  transport.GID // For TrapPortUp and TrapPortDown.

	// For TrapCapabilities. The administrator's records may not show the change yet.
	LID    LID
	IOPort bool
}

// Subscribe asks for traps, and may be repeated in case the administrator has forgotten. notify
// must not block. Do not call it concurrently with itself.
func (c *Client) Subscribe(ctx context.Context, notify func(Notice)) error {
	if !c.receivesReports() {
		if _, err := c.wire.register(classSA, true); err != nil {
			return fmt.Errorf("%w: %w", ErrTrapsTaken, err)
		}
	}
	c.mu.Lock()
	c.notify = notify
	c.mu.Unlock()
	return c.inform(ctx, true)
}

// Unsubscribe spares the administrator from reporting to nobody.
func (c *Client) Unsubscribe(ctx context.Context) error {
	if !c.receivesReports() {
		return nil // Any subscription from this port is another program's.
	}
	return c.inform(ctx, false)
}

func (c *Client) receivesReports() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.notify != nil
}

func (c *Client) inform(ctx context.Context, subscribe bool) error {
	var group errgroup.Group
	for _, trap := range []Trap{TrapPortUp, TrapPortDown, TrapCapabilities} {
		group.Go(func() error {
			_, err := c.askSA(ctx, newInformInfo(trap, subscribe))
			return err
		})
	}
	return group.Wait()
}

func newInformInfo(trap Trap, subscribe bool) mad {
	query, info := newSAQuery(methodSet, attrInformInfo, 0, 0)
	kind, producer := byte(3), byte(4) // About subnet management, from a class manager.
	if trap == TrapCapabilities {
		kind, producer = 4, 1 // For information, from an adapter.
	}
	be.PutUint16(info[16:], 0xffff) // From any LID.
	info[22] = 1                    // Generic, not a vendor's.
	if subscribe {
		info[23] = 1
	}
	info[25], info[35] = kind, producer
	be.PutUint16(info[26:], uint16(trap))
	be.PutUint32(info[28:], 1<<8|19) // To queue pair 1, which answers within 2 s.
	return query
}

// takeReport runs on the reading goroutine.
func (c *Client) takeReport(p packet) {
	if len(p.mad) > madBytes {
		return
	}
	notice, err := decodeNotice(p.mad)
	// Even a report that we cannot use is acknowledged, or it would be sent again. So is one whose
	// acknowledgement is lost.
	p.mad = append(slices.Clone(p.mad), make(mad, madBytes-len(p.mad))...)
	p.mad[3] = byte(methodReport.response())
	_ = c.wire.send(p, 0, 0)

	c.mu.Lock()
	notify := c.notify
	c.mu.Unlock()
	if err == nil && notify != nil {
		notify(notice)
	}
}

func decodeNotice(m mad) (Notice, error) {
	b, err := m.payload(saData, 32)
	if err != nil {
		return Notice{}, err
	}
	if m.class() != classSA || m.attribute() != attrNotice || b[0]&0x80 == 0 {
		return Notice{}, malformed("not a generic notice")
	}
	n := Notice{Trap: Trap(be.Uint16(b[4:]))}
	switch n.Trap {
	case TrapPortUp, TrapPortDown:
		n.GID = transport.GID(b[16:32])
	case TrapCapabilities:
		n.LID, n.IOPort = LID(be.Uint16(b[12:])), be.Uint32(b[16:])&capDeviceManagement != 0
		if !n.LID.unicast() {
			return Notice{}, malformed("a notice about LID %d", n.LID)
		}
	default:
		return Notice{}, malformed("trap %d was not asked for", n.Trap)
	}
	return n, nil
}
