package initiator

// Which SCSI command carries a round, given what the LUN offers on a path.

import (
	"cmp"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/scsi"
)

const (
	// unstatedTransferBytes is what ib_srp sends by default, and so what targets have been tried with.
	unstatedTransferBytes = 512 << 10
	// These keep one command well inside its timeout. The first is also LIO's limit for a file,
	// which it does not always state.
	unstatedWriteSameBlocks = 4096
	maxWriteSameBytes       = 32 << 20
	maxUnmapBytes           = 256 << 20
)

type form uint8

const (
	formNone form = iota
	formRead
	formWrite
	formWriteSame
	formUnmap
	formUnmapBit // WRITE SAME with the UNMAP bit.
	formSync
)

// quirks are what a LUN has turned out not to support.
type quirks struct {
	noSync, noUnmap, noUnmapBit, noWriteSame bool
	noBlockStatus                            bool
	writeSameBlocks                          uint32
}

func (p *lunPath) mayCache() bool {
	return (p.info.Mode.WriteCache || !p.info.Mode.CacheKnown) && !p.quirks.noSync
}

// blocks turns a limit in blocks, of which zero is none, into bytes.
func (p *lunPath) blocks(limit uint32, mostBytes int64) int64 {
	if limit == 0 {
		return mostBytes
	}
	return min(int64(limit)*int64(p.info.Capacity.BlockBytes), mostBytes)
}

func (p *lunPath) transferBytes() int64 {
	block, most := int64(p.info.Capacity.BlockBytes), int64(buffers.ChunkBytes)
	if p.info.Limits.Transfer == 0 {
		most = unstatedTransferBytes
	}
	asked := cmp.Or(int64(p.s.target.MaxTransferBytes), most)
	return p.blocks(p.info.Limits.Transfer, max(min(asked, buffers.ChunkBytes)&^(block-1), block))
}

func (p *lunPath) trimForm() form {
	f := &p.info
	switch {
	case !f.Capacity.Thin:
		return formNone
	case !p.quirks.noUnmap && f.Limits.Unmap > 0 && (f.Provisioning.Unmap || !f.Provisioning.Known):
		return formUnmap
	case !p.quirks.noUnmapBit && (f.Provisioning.WriteSame || !f.Provisioning.Known):
		return formUnmapBit
	}
	return formNone
}

// zeroesByUnmapping asks what Linux does. UNMAP would not do, since it is only a hint.
func (p *lunPath) zeroesByUnmapping() bool {
	return p.info.Capacity.UnmappedIsZero && p.info.Provisioning.WriteSame && !p.quirks.noUnmapBit
}

// unmapRound gives as much of a range as one command may take. If more follows it ends with a granule,
// since one that two commands share is unmapped by neither.
func (p *lunPath) unmapRound(offset, left, mostBytes int64) int64 {
	block := int64(p.info.Capacity.BlockBytes)
	granule, first := int64(p.info.Limits.UnmapGranule)*block, int64(p.info.Limits.UnmapAlignment)*block
	if left <= mostBytes || granule == 0 {
		return min(left, mostBytes)
	}
	if over := ((offset+mostBytes-first)%granule + granule) % granule; over < mostBytes {
		return mostBytes - over
	}
	return mostBytes
}

// plan chooses the next round's form and length, and returns its CDB and data.
func (c *command) plan(p *lunPath) (cdb scsi.CDB, data buffers.Buffer) {
	block := int64(c.disk.info.BlockBytes)
	lba, left := scsi.LBA((c.offset+c.done)/block), c.length-c.done
	sameBytes := p.blocks(cmp.Or(p.quirks.writeSameBlocks, p.info.Limits.WriteSame, unstatedWriteSameBlocks), maxWriteSameBytes)

	switch {
	case c.op == OpFlush:
		c.form = formSync
		return scsi.SynchronizeCache(), buffers.Buffer{}
	case c.op == OpRead:
		c.form, c.round = formRead, min(left, p.transferBytes())
		return scsi.Read(lba, uint32(c.round/block)), c.buf.Slice(c.done, c.round)
	case c.op == OpTrim && p.trimForm() == formUnmap:
		c.form, c.round = formUnmap, p.unmapRound(c.offset+c.done, left, p.blocks(p.info.Limits.Unmap, maxUnmapBytes))
		data = c.buf.Slice(0, scsi.UnmapBytes)
		cdb = scsi.Unmap(data.Bytes(), lba, uint32(c.round/block))
	case c.op == OpTrim, c.op == OpZero && c.request != nil && c.request.mayUnmap && p.zeroesByUnmapping():
		c.form, c.round = formUnmapBit, p.unmapRound(c.offset+c.done, left, sameBytes)
		cdb, data = scsi.WriteSame(lba, uint32(c.round/block), true), c.buf.Slice(0, block)
		if c.op == OpTrim {
			clear(data.Bytes()) // A target may write it instead, and an earlier round may have used it.
		}
	case c.op == OpZero && !p.quirks.noWriteSame:
		c.form, c.round = formWriteSame, min(left, sameBytes)
		cdb, data = scsi.WriteSame(lba, uint32(c.round/block), false), c.buf.Slice(0, block)
	default:
		c.form, c.round = formWrite, min(left, p.transferBytes(), c.buf.Len())
		if data = c.buf.Slice(0, c.round); c.op == OpWrite {
			data = c.buf.Slice(c.done, c.round)
		}
		cdb = scsi.Write(lba, uint32(c.round/block))
	}
	return cdb, data
}

// fallBack notes that the path does not take this form, if there is another way.
func (c *command) fallBack(r scsi.Result) bool {
	q := &c.path.quirks
	switch c.form {
	case formUnmap:
		q.noUnmap = true
	case formUnmapBit:
		q.noUnmapBit = true
	case formWriteSame:
		if r.Sense.Code == scsi.InvalidField && c.buf.Len() < c.round/2 {
			q.writeSameBlocks = uint32(c.round/int64(c.disk.info.BlockBytes)) / 2 // It may have a limit that it does not state.
		} else {
			q.noWriteSame = true
		}
	default:
		return false
	}
	return true
}
