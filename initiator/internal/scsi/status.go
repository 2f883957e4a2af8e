package scsi

const (
	getLBAStatus = 0x12 // A service action of 0x9e.
	deallocated  = 1
)

// GetLBAStatus asks for n bytes of the runs from a block on.
func GetLBAStatus(lba LBA, n int) CDB {
	c := ranged16(0x9e, lba, uint32(n))
	c[1] = getLBAStatus
	return c
}

// A Run is blocks that are all mapped, or all not.
type Run struct {
	Blocks   uint64
	Unmapped bool
}

// ParseLBAStatus gives the runs within so many blocks from first, for as far as each follows the last.
func ParseLBAStatus(data []byte, first LBA, blocks uint64) (runs []Run) {
	if len(data) < 8 {
		return nil
	}
	data = data[:min(uint64(len(data)), 4+uint64(be.Uint32(data)))]
	for at, next := 8, uint64(first); at+16 <= len(data) && blocks > 0; at += 16 {
		start, count := be.Uint64(data[at:]), uint64(be.Uint32(data[at+8:]))
		// The first may begin before the block that was asked about.
		if start > next || next-start >= count || at > 8 && start != next {
			break
		}
		run := Run{min(count-(next-start), blocks), data[at+12]&0x0f == deallocated}
		runs, next, blocks = append(runs, run), next+run.Blocks, blocks-run.Blocks
	}
	return runs
}
