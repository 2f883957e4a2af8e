package path

import (
	"cmp"

	"srpd/initiator/internal/buffers"
)

// unstatedTransferBytes is what ib_srp sends by default, and so what targets have been tried with.
const unstatedTransferBytes = 512 << 10

// Quirks are what a LUN has turned out not to support. They end with the connection, or when another LUN takes its place.
type Quirks struct {
	NoSync, NoUnmap, NoUnmapBit, NoWriteSame, NoBlockStatus bool
	WriteSameBlocks                                         uint32
}

func (p *Path) mayCache() bool {
	return (p.info.Mode.WriteCache || !p.info.Mode.CacheKnown) && !p.Quirks.NoSync
}

// LimitBytes turns a limit in blocks, of which zero is none, into bytes.
func (p *Path) LimitBytes(blocks uint32, mostBytes int64) int64 {
	if blocks == 0 {
		return mostBytes
	}
	return min(int64(blocks)*int64(p.info.Capacity.BlockBytes), mostBytes)
}

// TransferBytes is the longest read or write.
func (p *Path) TransferBytes() int64 {
	block, most := int64(p.info.Capacity.BlockBytes), int64(buffers.ChunkBytes)
	if p.info.Limits.Transfer == 0 {
		most = unstatedTransferBytes
	}
	asked := cmp.Or(int64(p.Session.Target().MaxTransferBytes), most)
	return p.LimitBytes(p.info.Limits.Transfer, max(min(asked, buffers.ChunkBytes)&^(block-1), block))
}

// TakesUnmap reports whether a trim can be an UNMAP.
func (p *Path) TakesUnmap() bool {
	f := &p.info
	return f.Capacity.Thin && !p.Quirks.NoUnmap && f.Limits.Unmap > 0 && (f.Provisioning.Unmap || !f.Provisioning.Known)
}

// Trims reports whether it can be that, or a WRITE SAME with the UNMAP bit.
func (p *Path) Trims() bool {
	f := &p.info
	return p.TakesUnmap() || f.Capacity.Thin && !p.Quirks.NoUnmapBit && (f.Provisioning.WriteSame || !f.Provisioning.Known)
}
