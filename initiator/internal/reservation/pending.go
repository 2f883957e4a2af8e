package reservation

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
)

// pending is what a kill must not forget about REGISTER commands that may have undone a preemption. It
// is in the disk's record, so it is a stored format: flags in the first two of eight bytes, and then a digest
// for each port that is unsure.
type pending []byte

func (h *Host) pending() pending { return h.owner.PendingMemory() }

// restoring reports whether the key is being put back on a target that lacks it for an innocent reason.
func (m pending) restoring() bool { return m[0] != 0 }

func (m pending) setRestoring(on bool) {
	m[0] = 0
	if on {
		m[0] = 1
	}
}

// claimed reports whether the operator has asked for the key since the record was made.
func (m pending) claimed() bool { return m[1] != 0 }

// claim starts afresh.
func (m pending) claim() {
	clear(m)
	m[1] = 1
}

func digest(ports string) uint64 {
	sum := sha256.Sum256([]byte(ports))
	return binary.NativeEndian.Uint64(sum[:]) | 1
}

// slot returns nil if none holds the value.
func (m pending) slot(value uint64) []byte {
	for slot := range slices.Chunk(m[8:], 8) {
		if binary.NativeEndian.Uint64(slot) == value {
			return slot
		}
	}
	return nil
}

// unsure counts the ports that may have been registered just after a preemption.
func (m pending) unsure() (n int) {
	for slot := range slices.Chunk(m[8:], 8) {
		if binary.NativeEndian.Uint64(slot) != 0 {
			n++
		}
	}
	return n
}

func (m pending) isUnsure(ports string) bool { return m.slot(digest(ports)) != nil }

// setUnsure adds nothing to a full list, whose count no LUN's list of keys can then outdo.
func (m pending) setUnsure(ports string, unsure bool) {
	switch slot, free := m.slot(digest(ports)), m.slot(0); {
	case !unsure:
		clear(slot)
	case slot == nil && free != nil:
		binary.NativeEndian.PutUint64(free, digest(ports))
	}
}
