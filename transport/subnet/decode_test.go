package subnet

import (
	"encoding/hex"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"srpd/transport"
)

// literal makes a MAD of the given size, with hex digits at the given offsets.
func literal(size int, fields map[int]string) mad {
	m := make(mad, size)
	for offset, digits := range fields {
		b, err := hex.DecodeString(strings.ReplaceAll(digits, " ", ""))
		if err != nil {
			panic(err)
		}
		copy(m[offset:], b)
	}
	return m
}

var (
	sampleGID = transport.NewGID(0xfe80<<48, 0x0200c0ffee000011)

	sampleUnit    = literal(256, map[int]string{64: "73b0 05 00 10 f1 11"})
	sampleProfile = literal(256, map[int]string{64: "0200c0ffee000010", 92: "ff00", 108: "000003e4", 118: "02", 128: "4c494f 00 41"})
	sampleEntries = literal(256, map[int]string{64: "535250", 104: "0000000000000066", 112: strings.Repeat("41", 40) + "0000000000000067"})
	samplePath    = literal(256, map[int]string{64: sampleGID.String(), 96: "0009 0002", 106: "8001 fff5"})
	sampleNotice  = literal(256, map[int]string{0: "01030206", 16: "0002", 56: "84000001 0090", 68: "0009 0000 0258486a"})
	// Three records, of which the second is no I/O port and the last lacks its padding.
	sampleTable = literal(56+2*72+68, map[int]string{44: "0009", 56: "0009", 80: "00080000", 128: "0004", 200: "0003", 224: "0258486a"})
)

func TestDecoders(t *testing.T) {
	check := func(what string, got, want any, err error) {
		t.Helper()
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v; want %+v", what, got, err, want)
		}
	}
	slots, err := decodeSlots(sampleUnit)
	check("slots", slots, []Slot{1, 4, 5}, err)
	ioc, err := decodeController(sampleProfile, 4)
	check("profile", ioc, Controller{Slot: 4, GUID: 0x0200c0ffee000010, IOClass: 0xff00, SendBytes: 996, Services: 2, Text: Text{Value: "LIO"}}, err)
	services, err := decodeServices(sampleEntries, 2)
	check("services", services, []Service{{Text{Value: "SRP"}, 0x66}, {Text{strings.Repeat("A", 40), true}, 0x67}}, err)
	path, err := decodePath(samplePath)
	check("path", path, Path{GID: sampleGID, LID: 9, PKey: 0x8001, sl: 5}, err)
	notice, err := decodeNotice(sampleNotice)
	check("trap 144", notice, Notice{Trap: TrapCapabilities, LID: 9, IOPort: true}, err)
	notice, err = decodeNotice(literal(256, map[int]string{0: "01030206", 16: "0002", 56: "83000004 0041", 72: sampleGID.String()}))
	check("trap 65", notice, Notice{Trap: TrapPortDown, GID: sampleGID}, err)
	records, err := decodeTable(sampleTable, portInfoRecordBytes)
	check("table", ioPortsIn(records), []LID{9, 3}, err)
	for _, size := range []int{saData, madBytes} {
		records, err = decodeTable(make(mad, size), portInfoRecordBytes)
		check("empty table", len(records), 0, err)
	}
}

func TestTableWithImpossibleStride(t *testing.T) {
	for _, stride := range []string{"0000", "0001"} {
		if _, err := decodeTable(literal(256, map[int]string{44: stride, 56: "0009"}), portInfoRecordBytes); !errors.Is(err, ErrMalformed) {
			t.Errorf("stride %s: %v", stride, err)
		}
	}
}

// fuzzDecoder requires that a decoder never panics, and that it fails only with ErrMalformed.
func fuzzDecoder(f *testing.F, seed mad, decode func(*testing.T, mad) error) {
	for _, size := range []int{0, headerBytes, saData, dmData + 1, len(seed)} {
		f.Add([]byte(seed[:size]))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if err := decode(t, slices.Clip(b)); err != nil && !errors.Is(err, ErrMalformed) {
			t.Fatal(err)
		}
	})
}

func FuzzReply(f *testing.F) {
	request := newMAD(classDM, methodGet, attrProfile, 1)
	fuzzDecoder(f, literal(256, map[int]string{0: "01060181", 16: "0011"}), func(t *testing.T, m mad) error {
		if checkReply(request, m) == nil && (m.status() != 0 || m.attribute() != attrProfile || len(m) > madBytes) {
			t.Fatal("accepted")
		}
		return nil
	})
}

func FuzzTable(f *testing.F) {
	fuzzDecoder(f, sampleTable, func(t *testing.T, m mad) error {
		decodeMatchesBits(m)
		ports, portsErr := decodeTable(m, portInfoRecordBytes)
		nodes, nodesErr := decodeTable(m, nodeRecordBytes)
		for _, lids := range [][]LID{ioPortsIn(ports), endPortsIn(nodes)} {
			if slices.Contains(lids, 0) || len(slices.Compact(slices.Sorted(slices.Values(lids)))) != len(lids) {
				t.Fatalf("LIDs %v", lids)
			}
		}
		return errors.Join(portsErr, nodesErr)
	})
}

func FuzzPath(f *testing.F) {
	fuzzDecoder(f, samplePath, func(t *testing.T, m mad) error {
		p, err := decodePath(m)
		if err == nil && (!p.LID.unicast() || p.sl > 15) {
			t.Fatalf("%+v", p)
		}
		return err
	})
}

func FuzzNotice(f *testing.F) {
	fuzzDecoder(f, sampleNotice, func(t *testing.T, m mad) error {
		n, err := decodeNotice(m)
		if err == nil && (n.Trap == TrapCapabilities) != n.LID.unicast() {
			t.Fatalf("%+v", n)
		}
		return err
	})
}

func FuzzSlots(f *testing.F) {
	fuzzDecoder(f, sampleUnit, func(t *testing.T, m mad) error {
		slots, err := decodeSlots(m)
		if slices.Contains(slots, 0) || !slices.IsSorted(slots) {
			t.Fatalf("slots %v", slots)
		}
		return err
	})
}

func FuzzController(f *testing.F) {
	fuzzDecoder(f, sampleProfile, func(t *testing.T, m mad) error {
		ioc, err := decodeController(m, 1)
		if strings.Contains(ioc.Text.Value, "\x00") || ioc.Text.Cut != (len(ioc.Text.Value) == 64) {
			t.Fatalf("%+v", ioc)
		}
		return err
	})
}

func FuzzServices(f *testing.F) {
	fuzzDecoder(f, sampleEntries, func(t *testing.T, m mad) error {
		services, err := decodeServices(m, servicesAtOne)
		if err == nil && len(services) != servicesAtOne {
			t.Fatalf("%+v", services)
		}
		return err
	})
}
