package subnet

// Queries to the subnet administrator (SA), chapter 15. A request holds a template record, and a
// mask of the template's fields that must match.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"srpd/transport"
)

const (
	saData = 56

	attrNodeRecord     attribute = 0x0011
	attrPortInfoRecord attribute = 0x0012
	attrPathRecord     attribute = 0x0035

	// The bytes of each record that are read.
	nodeRecordBytes     = 44
	portInfoRecordBytes = 28
	pathRecordBytes     = 54

	maskLID            = 1 << 0 // Of a NodeRecord or a PortInfoRecord.
	maskCapabilities   = 1 << 7
	maskPathService    = 3 << 0
	maskPathDGID       = 1 << 2
	maskPathSGID       = 1 << 3
	maskPathDLID       = 1 << 4
	maskPathSLID       = 1 << 5
	maskPathReversible = 1 << 11
	maskPathCount      = 1 << 12
	maskPathPKey       = 1 << 13

	// capDeviceManagement marks a port that answers questions about its I/O unit.
	capDeviceManagement = 1 << 19
	// An SA with capMatchBits takes modifierMatchBits to mean "has at least these capabilities".
	capMatchBits      = 1 << 13
	modifierMatchBits = 1 << 31

	nodeTypeSwitch = 2
)

// A Path leads from the local port to another within one partition.
type Path struct {
	GID  transport.GID
	LID  LID
	PKey transport.PKey
	sl   uint8
}

func newSAQuery(m method, a attribute, modifier uint32, mask uint64) (query mad, template []byte) {
	query = newMAD(classSA, m, a, modifier)
	be.PutUint64(query[48:], mask)
	return query, query[saData:]
}

func (c *Client) askSA(ctx context.Context, query mad) (mad, error) {
	select {
	case c.saSlots <- struct{}{}:
		defer func() { <-c.saSlots }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	p := c.manager
	p.mad = query
	reply, err := c.call(ctx, p)
	if errors.Is(err, ErrTimeout) {
		return nil, fmt.Errorf("%w answers at LID %d (waited %v)", ErrNoManager, p.lid, c.timeout)
	}
	return reply, err
}

// table returns the records that match, each cut to size.
func (c *Client) table(ctx context.Context, query mad, size int) ([][]byte, error) {
	reply, err := c.askSA(ctx, query)
	if errors.Is(err, ErrNoRecord) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return decodeTable(reply, size)
}

func decodeTable(m mad, size int) ([][]byte, error) {
	if _, err := m.payload(0, saData); err != nil {
		return nil, err
	}
	stride, data := 8*int(be.Uint16(m[44:])), m[saData:]
	if stride == 0 && !slices.ContainsFunc(data, func(b byte) bool { return b != 0 }) {
		return nil, nil
	}
	if stride < size {
		return nil, malformed("records of %d bytes where %d are needed", stride, size)
	}
	records := make([][]byte, 0, len(data)/stride+1)
	for ; len(data) >= size; data = data[min(stride, len(data)):] {
		records = append(records, data[:size])
	}
	return records, nil
}

// IOPorts lists the ports that offer device management, in the administrator's order.
func (c *Client) IOPorts(ctx context.Context) ([]LID, error) {
	query, _ := newSAQuery(methodGet, attrClassPortInfo, 0, 0)
	reply, err := c.askSA(ctx, query)
	if errors.Is(err, ErrNoManager) {
		return nil, err
	}
	if err == nil && decodeMatchesBits(reply) {
		query, template := newSAQuery(methodGetTable, attrPortInfoRecord, modifierMatchBits, maskCapabilities)
		be.PutUint32(template[24:], capDeviceManagement)
		records, err := c.table(ctx, query, portInfoRecordBytes)
		if refusal := status(0); !errors.As(err, &refusal) {
			return ioPortsIn(records), err
		}
	}
	return c.ioPortsOneByOne(ctx)
}

func decodeMatchesBits(m mad) bool {
	info, err := m.payload(saData, 4)
	return err == nil && be.Uint16(info[2:])&capMatchBits != 0
}

func ioPortsIn(portInfoRecords [][]byte) []LID {
	return lidsOf(portInfoRecords, func(r []byte) bool { return be.Uint32(r[24:])&capDeviceManagement != 0 })
}

// lidsOf returns, once each, the LIDs that begin the wanted records. Padding has LID 0.
func lidsOf(records [][]byte, want func(record []byte) bool) []LID {
	var lids []LID
	seen := map[LID]bool{}
	for _, r := range records {
		if lid := LID(be.Uint16(r)); lid.unicast() && !seen[lid] && want(r) {
			seen[lid] = true
			lids = append(lids, lid)
		}
	}
	return lids
}

func endPortsIn(nodeRecords [][]byte) []LID {
	return lidsOf(nodeRecords, func(r []byte) bool { return r[6] != nodeTypeSwitch })
}

// ioPortsOneByOne serves an administrator that can match only a whole capability mask.
func (c *Client) ioPortsOneByOne(ctx context.Context) ([]LID, error) {
	query, _ := newSAQuery(methodGetTable, attrNodeRecord, 0, 0)
	records, err := c.table(ctx, query, nodeRecordBytes)
	if err != nil {
		return nil, fmt.Errorf("list the subnet's nodes: %w", err)
	}
	lids := endPortsIn(records)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(saWindow)
	for i, lid := range lids {
		group.Go(func() error {
			isIO, err := c.IsIOPort(ctx, lid)
			if !isIO {
				lids[i] = 0
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(lids, func(l LID) bool { return l == 0 }), nil
}

// IsIOPort reports whether there is a port at lid that offers device management.
func (c *Client) IsIOPort(ctx context.Context, lid LID) (bool, error) {
	query, template := newSAQuery(methodGetTable, attrPortInfoRecord, 0, maskLID)
	be.PutUint16(template, uint16(lid))
	records, err := c.table(ctx, query, portInfoRecordBytes)
	return len(ioPortsIn(records)) > 0, err
}

// PathTo finds the way to a port within one of Partitions. It gives ErrNoRecord if the port is
// not in that partition.
func (c *Client) PathTo(ctx context.Context, lid LID, pkey transport.PKey) (Path, error) {
	query, template := newSAQuery(methodGet, attrPathRecord, 0, maskPathDLID|maskPathSLID|maskPathPKey)
	be.PutUint16(template[40:], uint16(lid))
	be.PutUint16(template[42:], c.local.LID)
	be.PutUint16(template[50:], uint16(pkey))
	reply, err := c.askSA(ctx, query)
	if err != nil {
		return Path{}, err
	}
	path, err := decodePath(reply)
	if err == nil && path.PKey.Partition() != pkey.Partition() {
		return Path{}, malformed("asked for a path with P_Key %v and got %v", pkey, path.PKey)
	}
	path.PKey = pkey // Our own membership is what a login must name.
	return path, err
}

// Locate finds a port's LID. It gives ErrNoRecord if no partition leads there.
func (c *Client) Locate(ctx context.Context, gid transport.GID) (LID, error) {
	query, template := newSAQuery(methodGet, attrPathRecord, 0, maskPathDGID|maskPathSGID|maskPathCount)
	copy(template[8:], gid[:])
	copy(template[24:], c.local.GID[:])
	template[49] = 1
	reply, err := c.askSA(ctx, query)
	if err != nil {
		return 0, err
	}
	path, err := decodePath(reply)
	return path.LID, err
}

// A Route is a question for a path that a connection can use.
type Route struct {
	From, To transport.GID
	PKey     transport.PKey
	// Service lets the administrator choose a service level.
	Service transport.ServiceID
}

// A PathRecord is the administrator's answer, as on the wire (15.2.5.16).
type PathRecord [64]byte

// WithPacketLifetime gives the record with a lifetime of 4.096 µs × 2^n.
func (r PathRecord) WithPacketLifetime(n uint8) PathRecord {
	const exactly = 2 << 6
	r[56] = exactly | n
	return r
}

// PathFor finds the path of a route. It gives ErrNoRecord if there is none in that partition.
func (c *Client) PathFor(ctx context.Context, r Route) (PathRecord, error) {
	const reversible = 0x80
	query, template := newSAQuery(methodGet, attrPathRecord, 0,
		maskPathService|maskPathDGID|maskPathSGID|maskPathReversible|maskPathCount|maskPathPKey)
	be.PutUint64(template, uint64(r.Service))
	copy(template[8:], r.To[:])
	copy(template[24:], r.From[:])
	template[49] = reversible | 1
	be.PutUint16(template[50:], uint16(r.PKey))
	reply, err := c.askSA(ctx, query)
	if errors.Is(err, statusUnsupported) {
		// Every administrator has path records. This is the kernel of a host whose manager has ended.
		err = fmt.Errorf("%w answers at LID %d", ErrNoManager, c.manager.lid)
	}
	if err != nil {
		return PathRecord{}, err
	}
	record, err := reply.payload(saData, len(PathRecord{}))
	if err != nil {
		return PathRecord{}, err
	}
	path, err := decodePath(reply)
	switch {
	case err != nil:
	case path.GID.GUID() != r.To.GUID():
		err = malformed("asked for a path to %v and got one to %v", r.To, path.GID)
	case path.PKey.Partition() != r.PKey.Partition():
		err = malformed("the path was resolved in partition %v, not %v", path.PKey, r.PKey)
	}
	return PathRecord(record), err
}

// Ping asks for the path from the port to itself. Any answer of the administrator's will do.
func (c *Client) Ping(ctx context.Context) error {
	_, err := c.PathFor(ctx, Route{From: c.local.GID, To: c.local.GID, PKey: 0x7fff})
	if refusal := status(0); errors.As(err, &refusal) || errors.Is(err, ErrNoRecord) {
		return nil
	}
	return err
}

func decodePath(m mad) (Path, error) {
	r, err := m.payload(saData, pathRecordBytes)
	if err != nil {
		return Path{}, err
	}
	p := Path{GID: transport.GID(r[8:24]), LID: LID(be.Uint16(r[40:])), PKey: transport.PKey(be.Uint16(r[50:])), sl: r[53] & 0xf}
	if !p.LID.unicast() || p.GID.GUID() == 0 {
		return Path{}, malformed("a path to LID %d, GID %v", p.LID, p.GID)
	}
	return p, nil
}
