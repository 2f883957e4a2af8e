package inspect

// What a LUN says about itself, spelled out for a person. Nothing here is acted on, so an answer that
// is cut short gives the fields that it has.

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	"srpd/initiator/internal/scsi"
)

var be = binary.BigEndian

// A Field is one thing that an answer says. Its texts are printable ASCII.
type Field struct{ Name, Value string }

// A Topic is a command that only reads a description, and the way to spell its answer out.
type Topic struct {
	Name   string
	CDB    scsi.CDB
	Length int
	Decode func([]byte) []Field
	// Page is set for vital product data, which is asked for only if the LUN lists it.
	Page scsi.Page
}

// pageBytes suits a device that reads only one byte of the length.
const pageBytes = 255

func vpd(name string, page scsi.Page, decode func([]byte) []Field) Topic {
	return Topic{name, scsi.VPD(page, pageBytes), pageBytes, decode, page}
}

// Topics are in the order shown.
var Topics = []Topic{
	{Name: "inquiry", CDB: scsi.Inquiry(36), Length: 36, Decode: inquiryFields},
	vpd("pages", scsi.PageList, func(b []byte) []Field { return []Field{{"supported", fmt.Sprintf("% x", scsi.ParsePageList(b))}} }),
	vpd("serial number", scsi.PageSerial, func(b []byte) []Field { return []Field{{"serial", scsi.Text(b[min(4, len(b)):])}} }),
	vpd("device identification", scsi.PageDesignators, designatorFields),
	vpd("block limits", scsi.PageLimits, layout{
		{"maximum compare and write blocks", 5, 1, 0}, {"optimal transfer granularity blocks", 6, 2, 0},
		{"maximum transfer blocks", 8, 4, 0}, {"optimal transfer blocks", 12, 4, 0}, {"maximum unmap blocks", 20, 4, 0},
		{"maximum unmap descriptors", 24, 4, 0}, {"optimal unmap granularity blocks", 28, 4, 0}, {"maximum write same blocks", 36, 8, 0},
	}.fields),
	vpd("block device characteristics", scsi.PageCharacteristics, layout{{"rotation rate", 4, 2, 0}, {"form factor", 7, 1, 0x0f}}.fields),
	vpd("logical block provisioning", scsi.PageProvisioning, layout{
		{"unmap (LBPU)", 5, 1, 0x80}, {"write same 16 (LBPWS)", 5, 1, 0x40}, {"reads zeroes (LBPRZ)", 5, 1, 0x04}, {"provisioning type", 6, 1, 0x07},
	}.fields),
	{Name: "capacity", CDB: scsi.ReadCapacity16(32), Length: 32, Decode: layout{
		{"last block", 0, 8, 0}, {"block bytes", 8, 4, 0}, {"protection (PROT_EN)", 12, 1, 0x01}, {"physical block exponent", 13, 1, 0x0f},
		{"thin (LBPME)", 14, 1, 0x80}, {"reads zeroes (LBPRZ)", 14, 1, 0x40}, {"lowest aligned block", 14, 2, 0x3fff},
	}.fields},
	{Name: "target port groups", CDB: scsi.ReportPortGroups(maxBytes), Length: maxBytes, Decode: groupFields},
}

// A layout lists numbers by where they are. A mask of 0 takes every bit.
type layout []struct {
	name      string
	at, bytes int
	mask      uint64
}

func (l layout) fields(b []byte) (fields []Field) {
	for _, f := range l {
		if f.at+f.bytes > len(b) {
			continue
		}
		var n uint64
		for _, c := range b[f.at:][:f.bytes] {
			n = n<<8 | uint64(c)
		}
		if f.mask != 0 {
			n = n & f.mask / (f.mask & -f.mask)
		}
		fields = append(fields, Field{f.name, strconv.FormatUint(n, 10)})
	}
	return fields
}

func inquiryFields(b []byte) (fields []Field) {
	if len(b) >= 36 {
		fields = []Field{{"vendor", scsi.Text(b[8:16])}, {"product", scsi.Text(b[16:32])}, {"revision", scsi.Text(b[32:36])}}
	}
	return append(fields, layout{
		{"qualifier", 0, 1, 0xe0}, {"device type", 0, 1, 0x1f}, {"version", 2, 1, 0}, {"ALUA (TPGS)", 5, 1, 0x30},
		{"third-party copy (3PC)", 5, 1, 0x08}, {"protection", 5, 1, 0x01}, {"several ports (MULTIP)", 6, 1, 0x10}, {"queuing (CMDQUE)", 7, 1, 0x02},
	}.fields(b)...)
}

var (
	associations    = [4]string{"unit", "port", "target", "reserved"}
	designatorKinds = [16]string{
		"vendor-specific", "T10 vendor ID", "EUI-64", "NAA", "relative port", "port group", "unit group", "MD5", "SCSI name", "protocol port", "UUID",
	}
)

func designatorFields(b []byte) (fields []Field) {
	for b = b[min(4, len(b)):]; len(b) >= 4 && len(b) >= 4+int(b[3]); b = b[4+int(b[3]):] {
		name := b[4:][:b[3]]
		value := "0x" + hex.EncodeToString(name)
		if binaryCodeSet := b[0]&0xf == 1; !binaryCodeSet {
			value = scsi.Text(name)
		}
		fields = append(fields, Field{strings.TrimSpace(associations[b[1]>>4&3] + " " + designatorKinds[b[1]&0xf]), value})
	}
	return fields
}

func groupFields(b []byte) (fields []Field) {
	if len(b) < 4 {
		return nil
	}
	for b = b[4:min(uint64(len(b)), 4+uint64(be.Uint32(b)))]; len(b) >= 8; {
		value := string(accessOf[scsi.AccessState(b[0]&0xf)])
		if value == "" {
			value = fmt.Sprint("state ", b[0]&0xf)
		}
		if b[0]&0x80 != 0 {
			value += ", preferred"
		}
		name, ports := fmt.Sprint("group ", be.Uint16(b[2:])), int(b[7])
		for b = b[8:]; ports > 0 && len(b) >= 4; b, ports = b[4:], ports-1 {
			value += fmt.Sprint(", port ", be.Uint16(b[2:]))
		}
		fields = append(fields, Field{name, value})
	}
	return fields
}
