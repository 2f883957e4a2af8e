package scsi

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// ErrMalformed marks data that breaks the standard.
var ErrMalformed = errors.New("malformed reply")

func malformed(what string) error { return fmt.Errorf("%w to %s", ErrMalformed, what) }

// ParseLUNs decodes REPORT LUNS into wire values. listed is how many the target has, which exceeds
// len(luns) if they did not all fit.
func ParseLUNs(b []byte) (luns []uint64, listed int, err error) {
	if len(b) < 8 {
		return nil, 0, malformed("REPORT LUNS")
	}
	listed = int(be.Uint32(b) / 8)
	for b = b[8:]; len(b) >= 8 && len(luns) < listed; b = b[8:] {
		luns = append(luns, be.Uint64(b))
	}
	return luns, listed, nil
}

// SwapLUN turns a LUN's wire value into Linux's number for it, and back.
func SwapLUN(v uint64) uint64 {
	v = bits.RotateLeft64(v, 32)
	return v&0x0000ffff0000ffff<<16 | v>>16&0x0000ffff0000ffff
}

// InquiryData is standard INQUIRY data.
type InquiryData struct {
	Disk bool // A direct-access device.
	// Disconnected says that it cannot be reached by this port, as SCST says of one that is
	// unavailable or offline.
	Disconnected bool
	ALUA         bool
	// ExplicitALUA says that hosts may set the states of port groups.
	ExplicitALUA  bool
	Vendor, Model string
}

// disconnected is the peripheral qualifier 001b.
const disconnected = 0x20

// ParseInquiry decodes standard INQUIRY data.
func ParseInquiry(b []byte) (InquiryData, error) {
	if len(b) > 0 && b[0]&^disconnected != 0 {
		return InquiryData{}, nil
	}
	if len(b) < 32 {
		return InquiryData{}, malformed("INQUIRY")
	}
	return InquiryData{
		Disk: true, Disconnected: b[0] == disconnected, ALUA: b[5]&0x30 != 0, ExplicitALUA: b[5]&0x20 != 0,
		Vendor: Text(b[8:16]), Model: Text(b[16:32]),
	}, nil
}

// NotADisk reports whether b answers an INQUIRY, of any page, for something other than a disk.
func NotADisk(cdb CDB, b []byte) bool {
	return cdb[0] == Inquiry(0)[0] && len(b) > 0 && b[0]&^disconnected != 0
}

func trim(b []byte) []byte { return bytes.Trim(b, " \x00") }

// Text makes a target's bytes safe to show: padding goes, and all but printable ASCII becomes "?".
func Text(b []byte) string {
	b = slices.Clone(trim(b))
	for i, c := range b {
		if c < ' ' || c > '~' {
			b[i] = '?'
		}
	}
	return string(b)
}

// body returns what follows a page's header, and whether all of it arrived.
func body(b []byte, page Page) (data []byte, whole bool) {
	if len(b) < 4 || Page(b[1]) != page {
		return nil, false
	}
	n := int(be.Uint16(b[2:]))
	return b[4:min(4+n, len(b))], 4+n <= len(b)
}

// pageFields is a page with its header, so that offsets are the standard's.
type pageFields []byte

// fields ends where the page says that it does. Targets leave out the fields that they have no use for.
func fields(b []byte, page Page) pageFields { return b[:min(len(b), PageBytes(b, page))] }

// number gives 0 for a field that is not all there.
func (p pageFields) number(offset, length int) (n uint64) {
	if offset+length > len(p) {
		return 0
	}
	for _, b := range p[offset:][:length] {
		n = n<<8 | uint64(b)
	}
	return n
}

// PageBytes is a page's whole length, going by its header; 0 if b does not begin with that.
func PageBytes(b []byte, page Page) int {
	if len(b) < 4 || Page(b[1]) != page {
		return 0
	}
	return 4 + int(be.Uint16(b[2:]))
}

// ParsePageList decodes PageList.
func ParsePageList(b []byte) (pages []Page) {
	data, _ := body(b, PageList)
	for _, page := range data {
		pages = append(pages, Page(page))
	}
	return pages
}

// ParseSerial decodes PageSerial. The serial is empty if the LUN has none.
func ParseSerial(b []byte) ([]byte, error) {
	data, whole := body(b, PageSerial)
	if !whole {
		return nil, malformed("the serial number page")
	}
	return slices.Clone(trim(data)), nil
}

// Designator types.
const (
	designatorEUI       = 2
	designatorNAA       = 3
	designatorPortGroup = 5
	designatorUnitGroup = 6
	designatorName      = 8
	designatorUUID      = 10
)

// Designators is what PageDesignators says.
type Designators struct {
	// Unit holds every name of the logical unit, sorted, each led by its type.
	Unit [][]byte
	// Unique says that one of them is of a type that is meant to be unique. A T10 vendor name is
	// not: LIO gives the same one to every LUN without a serial.
	Unique bool
	// WWID is the best name in the form that udev and multipath print.
	WWID string

	PortGroup    uint16
	HasPortGroup bool
}

// ParseDesignators decodes PageDesignators.
func ParseDesignators(b []byte) (Designators, error) {
	var d Designators
	data, whole := body(b, PageDesignators)
	for whole && len(data) >= 4 && len(data) >= 4+int(data[3]) {
		association, kind, name := data[1]>>4&3, data[1]&0xf, data[4:4+int(data[3])]
		data = data[4+len(name):]
		switch {
		case association == 1 && kind == designatorPortGroup && len(name) == 4:
			d.PortGroup, d.HasPortGroup = be.Uint16(name[2:]), true
		case association == 0 && kind != designatorUnitGroup: // Groups change, and name no unit.
			d.Unit = append(d.Unit, append([]byte{kind}, name...))
		}
	}
	if !whole || len(data) >= 4 && len(trim(data)) > 0 { // Less than a header, or blanks, is padding.
		return Designators{}, malformed("the device identification page")
	}
	slices.SortFunc(d.Unit, bytes.Compare)
	for _, u := range d.Unit {
		if len(trim(u[1:])) == 0 {
			continue
		}
		switch u[0] {
		case designatorEUI, designatorNAA: // In this order, so the longest NAA wins.
			d.WWID, d.Unique = fmt.Sprintf("%x%x", u[0], u[1:min(len(u), 17)]), true
		case designatorName, designatorUUID:
			d.Unique = true
		}
	}
	return d, nil
}

// Capacity is the answer to READ CAPACITY.
type Capacity struct {
	Bytes      int64
	BlockBytes int
	Thin       bool
	// UnmappedIsZero says that a block reads as zeroes once it is unmapped.
	UnmappedIsZero bool
	// A physical block is 2^PhysicalShift blocks, and the first whole one begins at FirstAligned.
	PhysicalShift uint8
	FirstAligned  LBA
}

// ParseCapacity16 decodes READ CAPACITY(16).
func ParseCapacity16(b []byte) (Capacity, error) {
	if len(b) < 16 {
		return Capacity{}, malformed("READ CAPACITY")
	}
	c, err := capacity(be.Uint64(b), be.Uint32(b[8:]), b[14]&0x80 != 0)
	if err == nil {
		c.UnmappedIsZero, c.PhysicalShift, c.FirstAligned = b[14]&0xc0 == 0xc0, b[13]&0xf, LBA(be.Uint16(b[14:])&0x3fff)
	}
	return c, err
}

// ParseCapacity10 decodes READ CAPACITY(10).
func ParseCapacity10(b []byte) (Capacity, error) {
	if len(b) < 8 || be.Uint32(b) == math.MaxUint32 {
		return Capacity{}, malformed("READ CAPACITY")
	}
	return capacity(uint64(be.Uint32(b)), be.Uint32(b[4:]), false)
}

// ValidBlockSize reports whether a block device can have blocks of n bytes.
func ValidBlockSize(n int) bool { return n >= 512 && n <= 4096 && n&(n-1) == 0 }

func capacity(last uint64, block uint32, thin bool) (Capacity, error) {
	if !ValidBlockSize(int(block)) {
		return Capacity{}, fmt.Errorf("its block size is %d bytes; only 512, 1024, 2048 and 4096 work", block)
	}
	if last >= math.MaxInt64/uint64(block) {
		return Capacity{}, malformed("READ CAPACITY")
	}
	return Capacity{Bytes: int64(last+1) * int64(block), BlockBytes: int(block), Thin: thin}, nil
}

// Mode is what MODE SENSE says about writing.
type Mode struct {
	ReadOnly bool
	// CacheKnown is false if the caching page was not there.
	CacheKnown, WriteCache bool
}

// ParseMode decodes as much of MODE SENSE(6) as there is.
func ParseMode(b []byte) Mode {
	if len(b) < 4 {
		return Mode{}
	}
	m := Mode{ReadOnly: b[2]&0x80 != 0}
	b = b[:min(len(b), max(int(b[0])+1, 4))]
	if at := 4 + int(b[3]); at+3 <= len(b) && b[at]&0x7f == 0x08 {
		m.CacheKnown, m.WriteCache = true, b[at+2]&0x04 != 0
	}
	return m
}

// Limits are in blocks. Zero means that the LUN states none.
type Limits struct {
	Transfer, Unmap, WriteSame uint32
	// Transfers should be multiples of TransferGranule, and are fastest at OptimalTransfer.
	TransferGranule, OptimalTransfer uint32
	// Only whole granules are unmapped. The first begins at UnmapAlignment.
	UnmapGranule, UnmapAlignment uint32
}

// ParseLimits decodes as much of PageLimits as there is.
func ParseLimits(b []byte) Limits {
	page := fields(b, PageLimits)
	l := Limits{
		TransferGranule: uint32(page.number(6, 2)),
		Transfer:        uint32(page.number(8, 4)),
		OptimalTransfer: uint32(page.number(12, 4)),
		UnmapGranule:    uint32(page.number(28, 4)),
		WriteSame:       uint32(min(page.number(36, 8), math.MaxUint32)),
	}
	if descriptors := page.number(24, 4); descriptors > 0 {
		l.Unmap = uint32(page.number(20, 4))
	}
	const valid = 1 << 31
	if alignment := page.number(32, 4); alignment&valid != 0 {
		l.UnmapAlignment = uint32(alignment &^ valid)
	}
	return l
}

// ParseRotational reports whether PageCharacteristics names a speed of rotation.
func ParseRotational(b []byte) bool {
	return fields(b, PageCharacteristics).number(4, 2) > 1
}

// Provisioning lists the ways to discard.
type Provisioning struct {
	Known, Unmap, WriteSame bool
}

// ParseProvisioning decodes PageProvisioning.
func ParseProvisioning(b []byte) Provisioning {
	data, _ := body(b, PageProvisioning)
	if len(data) < 2 {
		return Provisioning{}
	}
	return Provisioning{Known: true, Unmap: data[1]&0x80 != 0, WriteSame: data[1]&0x40 != 0}
}

// An AccessState is a port group's ALUA state.
type AccessState byte

// The states that an initiator tells apart.
const (
	Optimized     AccessState = 0x0
	NonOptimized  AccessState = 0x1
	Standby       AccessState = 0x2
	Unavailable   AccessState = 0x3
	LBADependent  AccessState = 0x4
	Offline       AccessState = 0xe
	Transitioning AccessState = 0xf
)

// ParsePortGroups finds one group's state in REPORT TARGET PORT GROUPS.
func ParsePortGroups(b []byte, group uint16) (AccessState, error) {
	if len(b) >= 4 {
		b = b[4:min(uint64(len(b)), 4+uint64(be.Uint32(b)))]
		for ; len(b) >= 8; b = b[min(len(b), 8+4*int(b[7])):] {
			if state := AccessState(b[0] & 0xf); be.Uint16(b[2:]) == group && (state <= LBADependent || state >= Offline) {
				return state, nil
			}
		}
	}
	return 0, malformed("REPORT TARGET PORT GROUPS")
}
