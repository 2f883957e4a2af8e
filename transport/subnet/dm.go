package subnet

// Device management, section 16.3: a port belongs to an I/O unit, whose slots hold controllers,
// which offer named services.

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"srpd/transport"
)

const (
	dmData = 64

	attrUnitInfo attribute = 0x0010
	attrProfile  attribute = 0x0011
	attrServices attribute = 0x0012

	serviceBytes  = 48
	servicesAtOne = 4 // The most in one reply.

	topspinOUI = 0x0005ad
)

// A Slot numbers a controller within its unit, from 1.
type Slot uint8

// A Controller is an I/O controller's profile. Its text is the target's, unchecked.
type Controller struct {
	Slot      Slot
	GUID      transport.GUID
	IOClass   uint16
	SendBytes uint32 // The largest message it takes.
	Services  int
	Text      Text
}

// A Service is one of a controller's service entries.
type Service struct {
	Name Text
	ID   transport.ServiceID
}

// Text is a string field from a target, unchecked.
type Text struct {
	Value string
	// Cut says that the field had no NUL, so Value may be part of something longer, or noise.
	Cut bool
}

func decodeText(field []byte) Text {
	value, _, ended := bytes.Cut(field, []byte{0})
	return Text{Value: string(value), Cut: !ended}
}

func (c *Client) askDM(ctx context.Context, to Path, query mad) (mad, error) {
	index := slices.Index(c.pkeys, to.PKey)
	if index < 0 {
		return nil, fmt.Errorf("%v is not in partition %v", c.local.Port, to.PKey)
	}
	return c.call(ctx, packet{agent: c.dm, lid: to.LID, qp: 1, sl: to.sl, pkeyIndex: index, mad: query})
}

// Slots lists the slots that hold a controller.
func (c *Client) Slots(ctx context.Context, to Path) ([]Slot, error) {
	if to.GID.GUID()>>40 == topspinOUI {
		// These gateways choose what to show by who has given them a trap address.
		query := newMAD(classDM, methodSet, attrClassPortInfo, 0)
		copy(query[dmData+40:], c.local.GID[:])
		be.PutUint16(query[dmData+60:], c.local.LID)
		if _, err := c.askDM(ctx, to, query); err != nil {
			return nil, fmt.Errorf("set ClassPortInfo: %w", err)
		}
	}
	reply, err := c.askDM(ctx, to, newMAD(classDM, methodGet, attrUnitInfo, 0))
	if err != nil {
		return nil, err
	}
	return decodeSlots(reply)
}

func decodeSlots(m mad) ([]Slot, error) {
	info, err := m.payload(dmData, 4+128)
	if err != nil {
		return nil, err
	}
	var slots []Slot
	for i := range int(info[2]) {
		if state := info[4+i/2] >> (4 - i%2*4) & 0xf; state == 1 {
			slots = append(slots, Slot(i+1))
		}
	}
	return slots, nil
}

// Controller reads the profile of the controller in a slot.
func (c *Client) Controller(ctx context.Context, to Path, slot Slot) (Controller, error) {
	reply, err := c.askDM(ctx, to, newMAD(classDM, methodGet, attrProfile, uint32(slot)))
	if err != nil {
		return Controller{}, err
	}
	return decodeController(reply, slot)
}

func decodeController(m mad, slot Slot) (Controller, error) {
	p, err := m.payload(dmData, 128)
	if err != nil {
		return Controller{}, err
	}
	guid := transport.GUID(be.Uint64(p))
	if guid == 0 || guid == 1<<64-1 {
		return Controller{}, malformed("a controller with GUID %v", guid)
	}
	return Controller{
		Slot: slot, GUID: guid, IOClass: be.Uint16(p[28:]), SendBytes: be.Uint32(p[44:]),
		Services: int(p[54]), Text: decodeText(p[64:128]),
	}, nil
}

// Services reads as many of a controller's service entries as fit one reply, from index first,
// which must be below ioc.Services. It returns at least one.
func (c *Client) Services(ctx context.Context, to Path, ioc Controller, first int) ([]Service, error) {
	count := min(servicesAtOne, ioc.Services-first)
	if first < 0 || count < 1 {
		return nil, fmt.Errorf("controller %v has no service entry %d", ioc.GUID, first)
	}
	modifier := uint32(ioc.Slot)<<16 | uint32(first+count-1)<<8 | uint32(first)
	reply, err := c.askDM(ctx, to, newMAD(classDM, methodGet, attrServices, modifier))
	if err != nil {
		return nil, err
	}
	return decodeServices(reply, count)
}

func decodeServices(m mad, count int) ([]Service, error) {
	entries, err := m.payload(dmData, count*serviceBytes)
	if err != nil {
		return nil, err
	}
	var services []Service
	for e := range slices.Chunk(entries, serviceBytes) {
		services = append(services, Service{Name: decodeText(e[:40]), ID: transport.ServiceID(be.Uint64(e[40:]))})
	}
	return services, nil
}
