package queue

// Which SCSI command carries a round, given what the LUN offers on a path.

import (
	"cmp"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

const (
	// These keep one command well inside its timeout. The first is also LIO's limit for a file,
	// which it does not always state.
	unstatedWriteSameBlocks = 4096
	maxWriteSameBytes       = 32 << 20
	// An UNMAP takes as much as the LUN allows, as under Linux, until one has been slow.
	maxUnmapBytes, slowUnmapBytes = 4 << 30, 256 << 20
	// trimCommands is how many a long trim keeps in flight.
	trimCommands = 8
)

type form uint8

const (
	formRead form = iota
	formWrite
	formWriteSame
	formUnmap
	formUnmapBit // WRITE SAME with the UNMAP bit.
	formSync
)

// zeroesByUnmapping asks what Linux does. UNMAP would not do, since it is only a hint.
func zeroesByUnmapping(p *path.Path) bool {
	return p.Info().Capacity.UnmappedIsZero && p.Info().Provisioning.WriteSame && !p.Quirks.NoUnmapBit
}

// unmapRound gives as much of a range as one command may take. If more follows it ends with a granule,
// since one that two commands share is unmapped by neither.
func unmapRound(p *path.Path, offset, left, mostBytes int64) int64 {
	block := int64(p.Info().Capacity.BlockBytes)
	granule, first := int64(p.Info().Limits.UnmapGranule)*block, int64(p.Info().Limits.UnmapAlignment)*block
	if left <= mostBytes || granule == 0 {
		return min(left, mostBytes)
	}
	if over := ((offset+mostBytes-first)%granule + granule) % granule; over < mostBytes {
		return mostBytes - over
	}
	return mostBytes
}

func (q *Queue) unmapBytes(p *path.Path) int64 {
	if q.slowUnmaps {
		return p.LimitBytes(p.Info().Limits.Unmap, slowUnmapBytes)
	}
	return p.LimitBytes(p.Info().Limits.Unmap, maxUnmapBytes)
}

// trimPart gives the share of a trim that one command takes, from an offset on. A slow LUN gets one at a time.
func (q *Queue) trimPart(offset, left, whole int64) int64 {
	p := q.g.First((*path.Path).Usable)
	if p == nil || !p.TakesUnmap() || q.slowUnmaps {
		return left
	}
	round := q.unmapBytes(p)
	return unmapRound(p, offset, left, (whole/trimCommands/round+1)*round)
}

// plan chooses the next round's form and length, and returns its CDB and data.
func (c *Command) plan(p *path.Path) (cdb scsi.CDB, data buffers.Buffer) {
	block := int64(c.q.g.Info.BlockBytes)
	lba, left := scsi.LBA((c.Offset+c.done)/block), c.Length-c.done
	sameBytes := p.LimitBytes(cmp.Or(p.Quirks.WriteSameBlocks, p.Info().Limits.WriteSame, unstatedWriteSameBlocks), maxWriteSameBytes)

	switch {
	case c.Op == env.Flush:
		c.form = formSync
		return scsi.SynchronizeCache(), buffers.Buffer{}
	case c.Op == env.Read:
		c.form, c.round = formRead, min(left, p.TransferBytes())
		return scsi.Read(lba, uint32(c.round/block)), c.buf.Slice(c.done, c.round)
	case c.Op == env.Trim && p.TakesUnmap():
		c.form, c.round = formUnmap, unmapRound(p, c.Offset+c.done, left, c.q.unmapBytes(p))
		data = c.buf.Slice(0, scsi.UnmapBytes)
		cdb = scsi.Unmap(data.Bytes(), lba, uint32(c.round/block))
	case c.Op == env.Trim, c.Op == env.Zero && c.request != nil && c.request.mayUnmap && zeroesByUnmapping(p):
		c.form, c.round = formUnmapBit, unmapRound(p, c.Offset+c.done, left, sameBytes)
		cdb, data = scsi.WriteSame(lba, uint32(c.round/block), true), c.buf.Slice(0, block)
		if c.Op == env.Trim {
			clear(data.Bytes()) // A target may write it instead, and an earlier round may have used it.
		}
	case c.Op == env.Zero && !p.Quirks.NoWriteSame:
		c.form, c.round = formWriteSame, min(left, sameBytes)
		cdb, data = scsi.WriteSame(lba, uint32(c.round/block), false), c.buf.Slice(0, block)
	default:
		c.form, c.round = formWrite, min(left, p.TransferBytes(), c.buf.Len())
		data = c.buf.Slice(0, c.round)
		if c.Op == env.Write {
			data = c.buf.Slice(c.done, c.round)
		}
		cdb = scsi.Write(lba, uint32(c.round/block))
	}
	return cdb, data
}

// fallBack notes that the path does not take this form, if there is another way.
func (c *Command) fallBack(r scsi.Result) bool {
	q := &c.Path.Quirks
	switch c.form {
	case formUnmap:
		q.NoUnmap = true
	case formUnmapBit:
		q.NoUnmapBit = true
	case formWriteSame:
		if r.Sense.Code == scsi.InvalidField && c.buf.Len() < c.round/2 {
			q.WriteSameBlocks = uint32(c.round/int64(c.q.g.Info.BlockBytes)) / 2 // It may have a limit that it does not state.
		} else {
			q.NoWriteSame = true
		}
	default:
		return false
	}
	return true
}
