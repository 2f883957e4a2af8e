// Package scsi builds the commands of a block device and decodes their results. It is pure: bytes
// in, values out. Decoders take exactly the bytes that were transferred, and check every length.
package scsi

import "encoding/binary"

var be = binary.BigEndian

// A CDB is a command descriptor block, padded with zeroes.
type CDB = [16]byte

// An LBA is a block's number.
type LBA uint64

// A Page is a page of vital product data.
type Page byte

// The pages that a disk is asked for.
const (
	PageList            Page = 0x00
	PageSerial          Page = 0x80
	PageDesignators     Page = 0x83
	PageLimits          Page = 0xb0
	PageCharacteristics Page = 0xb1
	PageProvisioning    Page = 0xb2
)

// TestUnitReady is TEST UNIT READY.
func TestUnitReady() CDB { return CDB{} }

// StartUnit is START STOP UNIT, answered without waiting for the medium.
func StartUnit() CDB { return CDB{0: 0x1b, 1: 0x01, 4: 0x01} }

// Inquiry asks for n bytes of standard INQUIRY data.
func Inquiry(n int) CDB { return CDB{0: 0x12, 3: byte(n >> 8), 4: byte(n)} }

// VPD asks for n bytes of a page.
func VPD(page Page, n int) CDB {
	c := Inquiry(n)
	c[1], c[2] = 0x01, byte(page)
	return c
}

// ReportLUNs asks for n bytes of the LUN list.
func ReportLUNs(n int) CDB {
	c := CDB{0: 0xa0}
	be.PutUint32(c[6:], uint32(n))
	return c
}

// ActivatePortGroup is SET TARGET PORT GROUPS, which makes one group active and optimized.
func ActivatePortGroup(group uint16) (CDB, []byte) {
	return CDB{0: 0xa4, 1: 0x0a, 9: 8}, be.AppendUint16([]byte{0, 0, 0, 0, byte(Optimized), 0}, group)
}

// ReportPortGroups is REPORT TARGET PORT GROUPS, for n bytes.
func ReportPortGroups(n int) CDB {
	c := CDB{0: 0xa3, 1: 0x0a}
	be.PutUint32(c[6:], uint32(n))
	return c
}

// ReadCapacity16 asks for n bytes of capacity data.
func ReadCapacity16(n int) CDB { return CDB{0: 0x9e, 1: 0x10, 13: byte(n)} }

// ReadCapacity10 asks for its fixed eight bytes.
func ReadCapacity10() CDB { return CDB{0: 0x25} }

// ModeSenseCaching asks for n bytes of the caching mode page.
func ModeSenseCaching(n int) CDB { return CDB{0: 0x1a, 2: 0x08, 4: byte(n)} }

// ModeBytes is enough for the caching mode page.
const ModeBytes = 252

// TurnCacheOff makes a MODE SELECT of the answer to ModeSenseCaching, if that has the whole page.
func TurnCacheOff(sensed []byte) (cdb CDB, data []byte, ok bool) {
	if !ParseMode(sensed).CacheKnown {
		return cdb, nil, false
	}
	page := sensed[4+int(sensed[3]):]
	length := 2 + int(page[1])
	if length < 3 || length > len(page) {
		return cdb, nil, false
	}
	data = append(make([]byte, 4), page[:length]...)
	data[4] &^= 0x80 // PS
	data[6] &^= 0x04 // WCE
	return CDB{0: 0x15, 1: 0x10, 4: byte(len(data))}, data, true
}

// SynchronizeCache covers the whole medium.
func SynchronizeCache() CDB { return CDB{0: 0x35} }

// Read is READ(10), or READ(16) where that cannot reach.
func Read(lba LBA, blocks uint32) CDB { return transfer(0x28, lba, blocks) }

// Write is WRITE(10), or WRITE(16) where that cannot reach. It never has the FUA bit, which LIO
// offers for a disk that has none, and answers with success for a block that it could not store.
func Write(lba LBA, blocks uint32) CDB { return transfer(0x2a, lba, blocks) }

func transfer(op10 byte, lba LBA, blocks uint32) CDB {
	if uint64(lba)+uint64(blocks) > 1<<32-1 || blocks > 1<<16-1 {
		return ranged16(op10+0x60, lba, blocks)
	}
	c := CDB{0: op10, 7: byte(blocks >> 8), 8: byte(blocks)}
	be.PutUint32(c[2:], uint32(lba))
	return c
}

// WriteSame is WRITE SAME(16). With unmap set, a target may discard instead of writing, so only
// the plain form is sure to leave the data.
func WriteSame(lba LBA, blocks uint32, unmap bool) CDB {
	if blocks == 0 {
		panic("scsi: WRITE SAME of no blocks would run to the end of the medium")
	}
	c := ranged16(0x93, lba, blocks)
	if unmap {
		c[1] = 0x08
	}
	return c
}

func ranged16(op byte, lba LBA, blocks uint32) CDB {
	c := CDB{0: op}
	be.PutUint64(c[2:], uint64(lba))
	be.PutUint32(c[10:], blocks)
	return c
}

// UnmapBytes is the size of UNMAP's data for one range.
const UnmapBytes = 24

// Unmap is UNMAP of one range. It writes the command's data into list.
func Unmap(list []byte, lba LBA, blocks uint32) CDB {
	clear(list[:UnmapBytes])
	list[1], list[3] = UnmapBytes-2, 16
	be.PutUint64(list[8:], uint64(lba))
	be.PutUint32(list[16:], blocks)
	return CDB{0: 0x42, 8: UnmapBytes}
}
