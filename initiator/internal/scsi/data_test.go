package scsi

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"
)

const (
	lunList     = "00000018 00000000 0005000000000000 0000000000000000 4100000000000000"
	inquiryData = "00 00 06 02 1f 10 00 02 4c494f2d4f524720 46494c45494f1b0a0000000000000000 342e3020"
	serialPage  = "00 80 0008 206c756e2d312000"
	naa         = "01 03 00 10 60014051000000000000000000000000"
	t10         = "02 01 00 08 4c494f2d4f524700"
	portNames   = "41 94 00 04 00000001  41 95 00 04 00000102  01 06 00 04 00000007"
	capacity16  = "000000017fffffff 00001000 00 00 c0 00 00000000000000000000000000000000"
	modeData    = "1f 00 10 08 0000080000000200 08 12 04 0000000000000000000000000000000000"
	limitsPage  = "00 b0 003c 00 00 0001 00004000 00000800 00000000 00002000 00000001 00000001 00000000 0000000000001000"
	groupsData  = "0000001c 80cf0001 00000002 00000001 00000002 02cf0102 00000001 00000003"
)

func page83(designators string) []byte {
	b := unhex(designators)
	return append([]byte{0, 0x83, byte(len(b) >> 8), byte(len(b))}, b...)
}

func padded(s string, n int) []byte { return append(unhex(s), make([]byte, n)...)[:n] }

func printable(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' })
}

func want[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// good drops a decoder's error, which shows as a wrong value instead.
func good[T any](value T, err error) T {
	if err != nil {
		var none T
		return none
	}
	return value
}

func refused[T any](_ T, err error) bool { return errors.Is(err, ErrMalformed) }

func TestParseLUNs(t *testing.T) {
	luns, listed, err := ParseLUNs(append(unhex(lunList), unhex("0009000000000000")...))
	want(t, []any{luns, listed, err}, []any{[]uint64{5 << 48, 0, 0x41 << 56}, 3, nil})
	luns, listed, err = ParseLUNs(unhex(lunList)[:23])
	want(t, []any{luns, listed, err}, []any{[]uint64{5 << 48}, 3, nil})
	_, _, err = ParseLUNs(unhex("00000008"))
	want(t, errors.Is(err, ErrMalformed), true)

	for wire, linux := range map[uint64]uint64{5 << 48: 5, 0x01 << 56: 256, 0x41 << 56: 16640, 0x0001000200030004: 0x0004000300020001} {
		want(t, []uint64{SwapLUN(wire), SwapLUN(linux)}, []uint64{linux, wire})
	}
}

func TestParseInquiry(t *testing.T) {
	want(t, good(ParseInquiry(unhex(inquiryData))), InquiryData{Disk: true, ALUA: true, Vendor: "LIO-ORG", Model: "FILEIO??"})
	for _, notADisk := range []byte{0x3f, 0x7f, 0x25, 0x05} {
		got, err := ParseInquiry([]byte{notADisk})
		want(t, []any{got, err}, []any{InquiryData{}, nil})
	}
	want(t, good(ParseInquiry(unhex("20"+inquiryData[2:]))).Disconnected, true)
	absent := unhex("3f b0 0000")
	want(t, []bool{NotADisk(VPD(PageLimits, 64), absent), NotADisk(ModeSenseCaching(64), absent), NotADisk(Inquiry(0), nil)}, []bool{true, false, false})
	want(t, refused(ParseInquiry(nil)) && refused(ParseInquiry(unhex(inquiryData)[:31])), true)
}

func TestParseSerial(t *testing.T) {
	want(t, string(good(ParseSerial(unhex(serialPage+"ffff")))), "lun-1")
	serial, err := ParseSerial(unhex("00 80 0000"))
	want(t, []any{len(serial), err}, []any{0, nil})
	for _, b := range []string{"", "00 80 00", "00 83 0000", "00 80 0008 6c756e"} {
		want(t, refused(ParseSerial(unhex(b))), true)
	}
}

func TestParseDesignators(t *testing.T) {
	lio := Designators{
		Unit:   [][]byte{unhex("01 4c494f2d4f524700"), unhex("03 60014051000000000000000000000000")},
		Unique: true, WWID: "360014051000000000000000000000000", PortGroup: 0x102, HasPortGroup: true,
	}
	want(t, good(ParseDesignators(page83(naa+t10+portNames))), lio)
	want(t, good(ParseDesignators(page83(portNames+t10+naa))), lio)
	for _, padding := range []string{"00", "02 01", "000000", "20202020"} {
		want(t, good(ParseDesignators(page83(naa+t10+portNames+padding))), lio)
	}
	want(t, good(ParseDesignators(page83(t10))), Designators{Unit: lio.Unit[:1]})
	want(t, good(ParseDesignators(page83("01 02 00 08 0200c0ffee000010"))).WWID, "20200c0ffee000010")
	want(t, good(ParseDesignators(page83("01 03 00 08 0000000000000000"))).Unique, false)
	want(t, good(ParseDesignators(page83("01 93 00 08 5001405100000000"))).Unique, false) // A port's name.
	for _, b := range [][]byte{nil, page83(naa)[:20], page83(naa + "02 01 00 08"), page83("01 03 00 10 6001"), unhex(serialPage)} {
		want(t, refused(ParseDesignators(b)), true)
	}
}

func TestParseKeys(t *testing.T) {
	want(t, good(ParseKeys(unhex("00000005 00000010 0000000000000007 00000000000000ff ffff"))), []uint64{7, 255})
	keys, err := ParseKeys(unhex("00000005 00000000 0000000000000007"))
	want(t, []any{len(keys), err}, []any{0, nil})
	want(t, refused(ParseKeys(unhex("00000005 0000"))) && refused(ParseKeys(unhex("00000005 00000008"))), true)
}

func TestParseCapacity(t *testing.T) {
	want(t, good(ParseCapacity16(unhex(capacity16))), Capacity{Bytes: 24 << 40, BlockBytes: 4096, Thin: true, UnmappedIsZero: true})
	want(t, good(ParseCapacity10(unhex("000007ff 00000200"))), Capacity{Bytes: 1 << 20, BlockBytes: 512})
	want(t, refused(ParseCapacity16(unhex(capacity16)[:15])), true)
	want(t, refused(ParseCapacity16(unhex("ffffffffffffffff 00000200 00000000"))), true)
	want(t, refused(ParseCapacity10(unhex("ffffffff 00000200"))), true) // It is too large for this command.
	want(t, refused(ParseCapacity10(unhex("000007ff 000002"))), true)
	for _, block := range []string{"00000000", "00000100", "00000208", "00002000"} {
		if _, err := ParseCapacity10(unhex("000007ff" + block)); err == nil || !strings.Contains(err.Error(), "block size") {
			t.Errorf("block size %s: got %v", block, err)
		}
	}
}

func TestParseMode(t *testing.T) {
	for b, mode := range map[string]Mode{
		modeData:                {CacheKnown: true, WriteCache: true},
		"06 00 80 00 88 12 00":  {ReadOnly: true, CacheKnown: true},
		"03 00 80 00 08 12 00":  {ReadOnly: true}, // The page lies past the stated length.
		"1f 00 00 ff 08 12 00":  {},
		"06 00 10 00 0a 0a 00":  {},
		"06 00 00 00 48 01 00 ": {}, // A subpage.
		"1f 00":                 {},
	} {
		want(t, ParseMode(unhex(b)), mode)
	}
}

func TestParseLimitsAndCharacteristics(t *testing.T) {
	want(t, ParseLimits(padded(limitsPage, 64)),
		Limits{Transfer: 16384, Unmap: 8192, WriteSame: 4096, TransferGranule: 1, OptimalTransfer: 2048, UnmapGranule: 1})
	want(t, ParseLimits(unhex("00 b0 0010 00 00 0001 00004000 00000800 00000000")), Limits{Transfer: 16384, TransferGranule: 1, OptimalTransfer: 2048})
	want(t, ParseLimits(padded("00 b0 003c 00000000 00000000 00000000 00000000 00002000 00000000 0000000000000000 0000000100000000", 64)),
		Limits{WriteSame: 1<<32 - 1})
	want(t, ParseLimits(unhex(serialPage)), Limits{})

	// Each field counts as soon as the page's own length covers it, whatever follows. Linux 7.3's LIO says 40.
	whole := unhex("00 b0 003c 00 00 0002 00004000 00000800 00000000 00002000 00000001 00000080 80000008 0000000000001000")
	var l Limits
	added := map[int]func(){
		4: func() { l.TransferGranule = 2 }, 8: func() { l.Transfer = 16384 }, 12: func() { l.OptimalTransfer = 2048 },
		24: func() { l.Unmap = 8192 }, 28: func() { l.UnmapGranule = 128 }, 32: func() { l.UnmapAlignment = 8 }, 40: func() { l.WriteSame = 4096 },
	}
	for length := range 61 {
		if add := added[length]; add != nil {
			add()
		}
		whole[3] = byte(length)
		want(t, ParseLimits(whole), l)
	}

	for b, rotational := range map[string]bool{"00 b1 003c 0001": false, "00 b1 003c 1c20": true, "00 b1 003c 0000": false, "": false} {
		want(t, ParseRotational(unhex(b)), rotational)
	}
	want(t, ParseProvisioning(unhex("00 b2 0004 00 84 02 00")), Provisioning{Known: true, Unmap: true})
	want(t, ParseProvisioning(unhex("00 b2 0004 00 60 02 00")), Provisioning{Known: true, WriteSame: true})
	want(t, ParseProvisioning(unhex("00 b2 0004 00")), Provisioning{})
}

func TestParsePortGroups(t *testing.T) {
	for group, state := range map[uint16]AccessState{1: Optimized, 0x102: Standby} {
		got, err := ParsePortGroups(unhex(groupsData), group)
		want(t, []any{got, err}, []any{state, nil})
	}
	for _, b := range []string{"", groupsData, "00000000 00cf0007 00000000", "ffffffff 00cf0001 000000ff 00cf0007 00000000", "00000008 07cf0007 00000000"} {
		want(t, refused(ParsePortGroups(unhex(b), 7)), true)
	}
}

func fuzz(f *testing.F, sound func(b []byte) bool, seeds ...[]byte) {
	for _, b := range seeds {
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		// With no spare capacity, a decoder that reslices past the end panics.
		if input := slices.Clip(slices.Clone(b)); !sound(input) || !slices.Equal(input, b) {
			t.Fatal("the result is unsound, or the input was changed")
		}
	})
}

func FuzzLUNs(f *testing.F) {
	fuzz(f, func(b []byte) bool {
		luns, listed, _ := ParseLUNs(b)
		return len(luns) <= min(listed, len(b)/8) && !slices.ContainsFunc(luns, func(l uint64) bool { return SwapLUN(SwapLUN(l)) != l })
	}, unhex(lunList))
}

func FuzzInquiry(f *testing.F) {
	fuzz(f, func(b []byte) bool {
		d := good(ParseInquiry(b))
		return printable(d.Vendor+d.Model) && (!d.Disk || b[0] == 0)
	}, unhex(inquiryData))
}

func FuzzIdentity(f *testing.F) {
	fuzz(f, func(b []byte) bool {
		d := good(ParseDesignators(b))
		return printable(d.WWID+Text(good(ParseSerial(b)))) && len(d.WWID) <= 33 && len(d.Unit) <= len(b)/4 && (!d.Unique || len(d.Unit) > 0)
	}, unhex(serialPage), page83(naa+t10+portNames))
}

func FuzzCapacity(f *testing.F) {
	fuzz(f, func(b []byte) bool {
		return !slices.ContainsFunc([]Capacity{good(ParseCapacity16(b)), good(ParseCapacity10(b))}, func(c Capacity) bool {
			return c != Capacity{} && (c.Bytes <= 0 || c.BlockBytes < 512 || 4096%c.BlockBytes != 0 || c.Bytes%int64(c.BlockBytes) != 0)
		})
	}, unhex(capacity16), unhex("000007ff 00000200"))
}

func FuzzMode(f *testing.F) {
	fuzz(f, func(b []byte) bool { m := ParseMode(b); return m.CacheKnown || !m.WriteCache }, unhex(modeData))
}

func FuzzBlockPages(f *testing.F) {
	fuzz(f, func(b []byte) bool {
		return (ParseLimits(b) == Limits{} || Page(b[1]) == PageLimits) &&
			(!ParseRotational(b) || Page(b[1]) == PageCharacteristics) &&
			(ParseProvisioning(b) == Provisioning{} || Page(b[1]) == PageProvisioning)
	}, padded(limitsPage, 64), unhex("00 b1 003c 1c20"), unhex("00 b2 0004 00 84 02 00"))
}

func FuzzPortGroups(f *testing.F) {
	fuzz(f, func(b []byte) bool {
		state := good(ParsePortGroups(b, 0x102))
		return state <= LBADependent || state == Offline || state == Transitioning
	}, unhex(groupsData))
}
