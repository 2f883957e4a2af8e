package scsi

import "fmt"

var commandNames = map[byte]string{
	0x00: "TEST UNIT READY", 0x12: "INQUIRY", 0x15: "MODE SELECT", 0x1a: "MODE SENSE", 0x1b: "START STOP UNIT", 0x25: "READ CAPACITY(10)",
	0x28: "READ", 0x2a: "WRITE", 0x35: "SYNCHRONIZE CACHE", 0x42: "UNMAP", 0x5e: "PERSISTENT RESERVE IN",
	0x5f: "PERSISTENT RESERVE OUT", 0x88: "READ", 0x8a: "WRITE", 0x93: "WRITE SAME", 0x9e: "READ CAPACITY(16)",
	0xa0: "REPORT LUNS", 0xa3: "REPORT TARGET PORT GROUPS",
}

// Describe puts a command into words.
func Describe(c CDB) string {
	name, flag := commandNames[c[0]], ""
	if c[0] == 0x93 && c[1]&0x08 != 0 {
		flag = " UNMAP"
	}
	if c[0] == 0x9e && c[1] == getLBAStatus {
		return fmt.Sprintf("GET LBA STATUS block %d", be.Uint64(c[2:]))
	}
	switch c[0] {
	case 0x28, 0x2a:
		return fmt.Sprintf("%s block %d+%d%s", name, be.Uint32(c[2:]), be.Uint16(c[7:]), flag)
	case 0x88, 0x8a, 0x93:
		return fmt.Sprintf("%s block %d+%d%s", name, be.Uint64(c[2:]), be.Uint32(c[10:]), flag)
	case 0x00, 0x35:
		return name
	}
	return fmt.Sprintf("%s [% x]", name, c[:12])
}
