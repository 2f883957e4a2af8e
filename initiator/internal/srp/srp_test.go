package srp

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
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

func wantBytes(t *testing.T, what string, got []byte, want string) {
	t.Helper()
	if !bytes.Equal(got, unhex(want)) {
		t.Errorf("%s:\n got % x\nwant % x", what, got, unhex(want))
	}
}

const (
	initiatorID = "110000eeffc00002 0200c0ffee000021"
	targetID    = "2005c0ffee0046a1 0200c0ffee000010"
)

func TestLoginRequestBytes(t *testing.T) {
	r := LoginRequest{IUBytes: 8260, Initiator: [16]byte(unhex(initiatorID)), Target: [16]byte(unhex(targetID))}
	wantBytes(t, "native", r.Native(), "0000000000000000 0000000000000000 00002044 00000000 0006 00 00 0000 0000"+initiatorID+targetID)
	wantBytes(t, "over IP", r.OverIP(), "0000000000000000 0006 00 00 00002044"+initiatorID+targetID+"0000 000000000000")

	r.IUBytes, r.MultiChannel = 276, true
	wantBytes(t, "native", r.Native(), "0000000000000000 0000000000000000 00000114 00000000 0006 01 00 0000 0000"+initiatorID+targetID)
	wantBytes(t, "over IP", r.OverIP(), "0000000000000000 0006 01 00 00000114"+initiatorID+targetID+"0000 000000000000")
}

func loginResponse(head string) []byte { return append(unhex(head), make([]byte, 196)...)[:196] }

const lioLogin = "c0000000 00000080 0000000000000000 00002054 00002044 0006 81"

func TestParseLoginResponse(t *testing.T) {
	for head, want := range map[string]LoginResponse{
		lioLogin: {Credits: 128, IUBytes: 8276},
		"c0000000 00000000 0000000000000000 000003c0 000003c0 0002 02": {IUBytes: 960},
		"c0000000 7fffffff 0000000000000000 ffffffff 00000000 0006 00": {Credits: 1<<31 - 1, IUBytes: 1 << 20},
	} {
		if got, err := ParseLoginResponse(loginResponse(head)); got != want || err != nil {
			t.Errorf("%s: got %+v, %v; want %+v", head, got, err, want)
		}
	}
	for name, b := range map[string][]byte{
		"empty":            nil,
		"short":            loginResponse(lioLogin)[:51],
		"not SRP":          make([]byte, 196),
		"negative credits": loginResponse("c0000000 ffffffff 0000000000000000 00002054 00002044 0006"),
		"tiny IU":          loginResponse("c0000000 00000080 0000000000000000 0000003f 00002044 0006"),
		"indirect only":    loginResponse("c0000000 00000080 0000000000000000 00002054 00002044 0004"),
	} {
		if _, err := ParseLoginResponse(b); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestParseLoginReject(t *testing.T) {
	if got, ok := ParseLoginReject(unhex("c2000000 00010006 0000000000000000")); got != RejectChannelLimit || !ok {
		t.Errorf("got %#x, %v", got, ok)
	}
	for _, b := range [][]byte{nil, unhex("c2000000 000100"), make([]byte, 148)} {
		if _, ok := ParseLoginReject(b); ok {
			t.Errorf("% x passed for a reject", b)
		}
	}
}

func TestRequestBytes(t *testing.T) {
	const (
		tag, lun = 0x0102030405060708, 0x4100000000000000
		address  = "0102030405060708 00000000 4100000000000000"
		cdb      = "28000000001000000800000000000000"
	)
	iu := make([]byte, 80)
	dirty := func() { copy(iu, bytes.Repeat([]byte{0xff}, len(iu))) } // IUs are reused without clearing.
	command := func() { dirty(); PutCommand(iu, tag, lun, (*[16]byte)(unhex(cdb))) }

	command()
	wantBytes(t, "no data", iu[:48], "0200000000000000"+address+"00000000"+cdb)
	PutDirect(iu, false, 0x1122334455667788, 0xaabbccdd, 4096)
	wantBytes(t, "data in", iu[:64], "0200000000010000"+address+"00000000"+cdb+"1122334455667788 aabbccdd 00001000")
	command()
	PutDirect(iu, true, 1, 2, 3)
	wantBytes(t, "data out", iu[:64], "0200000000100000"+address+"00000000"+cdb+"0000000000000001 00000002 00000003")

	dirty()
	PutTaskManagement(iu, tag, lun, AbortTask, 0x99)
	wantBytes(t, "abort", iu[:48], "0100000000000000"+address+"0000 01 00 0000000000000099 0000000000000000")
	dirty()
	PutTaskManagement(iu, tag, lun, LUNReset, 0)
	wantBytes(t, "reset", iu[:48], "0100000000000000"+address+"0000 08 00 0000000000000000 0000000000000000")
	dirty()
	PutReply(iu, CreditRequest, tag)
	wantBytes(t, "CRED_RSP", iu[:16], "4100000000000000 0102030405060708")
	dirty()
	PutReply(iu, AsyncEvent, tag)
	wantBytes(t, "AER_RSP", iu[:16], "4200000000000000 0102030405060708")
}

// A response is this, then flags, status, both residuals, the sense length and the response length.
const rsp = "c1000000 00000001 0000000000000007 0000"

var messages = map[string]Message{
	rsp + "00 00 00000000 00000000 00000000 00000000":               {},
	rsp + "00 08 ffffffff ffffffff ffffffff ffffffff":               {Status: 8}, // No flag, so no field counts.
	rsp + "20 00 00000009 00000200 00000000 00000000":               {ResidualBytes: 512},
	rsp + "08 00 00000200 00000009 00000000 00000000":               {ResidualBytes: 512},
	rsp + "10 00 00000000 00000200 00000000 00000000":               {Overflow: true},
	rsp + "04 00 00000200 00000000 00000000 00000000":               {Overflow: true},
	rsp + "01 00 00000000 00000000 00000000 00000004 00000005":      {HasCode: true, Code: 5},
	rsp + "02 02 00000000 00000000 00000002 00000000 7206 ffff":     {Status: 2, Sense: []byte{0x72, 6}},
	rsp + "03 02 00000000 00000000 00000002 00000004 00000000 7206": {Status: 2, HasCode: true, Sense: []byte{0x72, 6}},

	"81000000 fffffffe 0000000000000007": {Kind: CreditRequest, Credits: -2},
	"80000000 00000004 0000000000000007": {Kind: Logout, Reason: 4},
	"82000000 00000003 0000000000000007 00000000 0005000000000000 00000002 00000000 7006": {
		Kind: AsyncEvent, Credits: 3, LUN: 5 << 48, Sense: []byte{0x70, 6},
	},
}

func TestParseMessage(t *testing.T) {
	for iu, want := range messages {
		if want.Tag = 7; want.Kind == 0 {
			want.Kind, want.Credits = Response, 1
		}
		got := Message{Status: 0xff, HasCode: true, Sense: []byte{1}, ResidualBytes: 1} // It is reused.
		if err := got.Parse(unhex(iu)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s:\n got %+v, %v\nwant %+v", iu, got, err, want)
		}
	}
}

func TestParseMalformedMessage(t *testing.T) {
	for name, iu := range map[string]string{
		"empty":               "",
		"short header":        "81000000 00000001 00000000000000",
		"unknown opcode":      "c3000000 00000001 0000000000000007",
		"short response":      rsp + "00 00 00000000 00000000 00000000 000000",
		"sense overruns":      rsp + "02 02 00000000 00000000 00000003 00000000 7206",
		"sense of 4 GiB":      rsp + "02 02 00000000 00000000 ffffffff 00000000 7206",
		"short response data": rsp + "01 00 00000000 00000000 00000000 00000003 000000",
		"response of 4 GiB":   rsp + "03 00 00000000 00000000 00000001 ffffffff 00000000",
		"event overruns":      "82000000 00000003 0000000000000007 00000000 0005000000000000 00000012 00000000",
	} {
		if err := new(Message).Parse(unhex(iu)); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func FuzzMessage(f *testing.F) {
	for iu := range messages {
		f.Add(unhex(iu))
	}
	f.Fuzz(func(t *testing.T, iu []byte) {
		var m Message
		if err := m.Parse(iu); err != nil {
			if !errors.Is(err, ErrMalformed) {
				t.Fatal(err)
			}
		} else if len(m.Sense) > max(len(iu)-36, 0) || m.Kind == Logout && (m.Credits != 0 || LogoutReason(m.Reason) == "") {
			t.Fatalf("%+v", m)
		}
	})
}

func FuzzLogin(f *testing.F) {
	f.Add(loginResponse(lioLogin))
	f.Add(unhex("c2000000 00010002"))
	f.Fuzz(func(t *testing.T, b []byte) {
		r, err := ParseLoginResponse(b)
		_, rejected := ParseLoginReject(b)
		if err == nil && (rejected || r.Credits < 0 || r.IUBytes < MinIUBytes || r.IUBytes > 1<<20) {
			t.Fatalf("%+v, rejected %v", r, rejected)
		}
	})
}
