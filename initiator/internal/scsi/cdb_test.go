package scsi

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"
)

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	if err != nil {
		panic(err)
	}
	return b
}

func TestCDBBytes(t *testing.T) {
	list := bytes.Repeat([]byte{0xff}, UnmapBytes)
	for want, got := range map[string]CDB{
		"00":                                     TestUnitReady(),
		"1b 01 0000 01":                          StartUnit(),
		"12 00 00 0124":                          Inquiry(292),
		"12 01 83 00ff":                          VPD(PageDesignators, 255),
		"a0 0000000000 00010008":                 ReportLUNs(65544),
		"a3 0a 00000000 00001000":                ReportPortGroups(4096),
		"9e 10 0000000000000000 00000020":        ReadCapacity16(32),
		"25":                                     ReadCapacity10(),
		"1a 00 08 00 ff":                         ModeSenseCaching(255),
		"35":                                     SynchronizeCache(),
		"28 00 01020304 00 ffff":                 Read(0x01020304, 65535),
		"88 00 0000000001020304 00010000":        Read(0x01020304, 65536),
		"88 00 00000000fffffffe 00000004":        Read(0xfffffffe, 4),
		"2a 00 00000010 00 0008":                 Write(16, 8),
		"8a 00 0000000100000000 00000001":        Write(1<<32, 1),
		"93 00 0000000000000010 00001000":        WriteSame(16, 4096, false),
		"93 08 0102030405060708 00000001":        WriteSame(0x0102030405060708, 1, true),
		"42 00 00000000 00 0018 00 000000000000": Unmap(list, 0x0102030405060708, 8192),
	} {
		if got != CDB(append(unhex(want), make([]byte, 16)...)) {
			t.Errorf("got % x, want %s", got, want)
		}
	}
	if want := unhex("0016 0010 00000000 0102030405060708 00002000 00000000"); !bytes.Equal(list, want) {
		t.Errorf("UNMAP list: got % x, want % x", list, want)
	}
}

func TestWriteSameOfNoBlocksIsABug(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("it built a command that runs to the end of the medium")
		}
	}()
	WriteSame(0, 0, false)
}
