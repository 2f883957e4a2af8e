package nbd

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
)

var testExport = Export{Name: "disk", SizeBytes: 1 << 20, BlockBytes: 512, CanTrim: true}

func ask(o option, data ...any) []byte {
	body := pack(data...)
	return pack(uint64(optionMagic), o, uint32(len(body)), body)
}

func shake(e Export, client []byte) (said string, unread int, err error) {
	var out bytes.Buffer
	in := bytes.NewReader(client)
	_, err = Negotiate(struct {
		io.Reader
		io.Writer
	}{in, &out}, e)
	return hex.EncodeToString(out.Bytes()), in.Len(), err
}

func TestHandshake(t *testing.T) {
	const greeting, reply = "4e42444d41474943 49484156454f5054 0003 ", " 0003e889045565a9 "
	const goReplies = reply + "00000007 00000003 0000000c 0000 0000000000100000 016d" +
		reply + "00000007 00000003 0000000e 0003 00000200 00001000 02000000" + reply + "00000007 00000001 00000000"
	plainGo := ask(optionGo, uint32(0), uint16(0))
	for name, c := range map[string]struct {
		client []byte
		want   string
	}{
		"go by name":  {ask(optionGo, uint32(4), []byte("disk"), uint16(1), uint16(3)), goReplies},
		"export name": {ask(optionExportName), "0000000000100000 016d"},
		"unknown option first": {
			slices.Concat(ask(99, []byte("xx")), plainGo), reply + "00000063 80000001 00000000" + goReplies},
		"bad length first": {
			slices.Concat(ask(optionGo, uint32(1<<32-1), uint16(0)), plainGo), reply + "00000007 80000003 00000000" + goReplies},
		"list first": {
			slices.Concat(ask(optionList), plainGo),
			reply + "00000003 00000002 00000008 00000004 6469736b" + reply + "00000003 00000001 00000000" + goReplies},
	} {
		said, unread, err := shake(testExport, pack(uint32(3), c.client, []byte("request")))
		if want := strings.ReplaceAll(greeting+c.want, " ", ""); said != want || err != nil || unread != len("request") {
			t.Errorf("%s: %v, %d bytes unread\n said %s\n want %s", name, err, unread, said, want)
		}
	}
}

func TestFlagsTellTheTruth(t *testing.T) {
	if got := (Export{ReadOnly: true, Rotational: true}).flags(); got != 0x5f {
		t.Fatalf("flags are %#x", got)
	}
}

func TestHandshakeRefusals(t *testing.T) {
	for want, client := range map[string][]byte{
		"unknown client flags": pack(uint32(7)),
		"no export is named":   pack(uint32(1), ask(optionExportName, []byte("other"))),
		"over 16384 bytes":     pack(uint32(1), uint64(optionMagic), optionGo, uint32(1<<31)),
		"more than 64 options": pack(uint32(1), bytes.Repeat(ask(optionList), 65)),
		ErrAborted.Error():     pack(uint32(1), ask(optionAbort)),
	} {
		if _, _, err := shake(testExport, client); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	said, _, err := shake(testExport, pack(uint32(1), ask(optionGo, uint32(1), []byte("x"), uint16(0))))
	if !errors.Is(err, io.EOF) || !strings.Contains(said, "0000000780000006") {
		t.Errorf("an unknown name got %s, %v", said, err)
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add(pack(uint32(3), ask(optionInfo, uint32(4), []byte("disk"), uint16(0)), ask(optionList), ask(optionExportName)))
	const query = "base:allocation"
	f.Add(pack(uint32(3), ask(optionStructured), ask(optionSetContext, uint32(0), uint32(1), uint32(len(query)), []byte(query)), ask(optionGo, uint32(0), uint16(0))))
	f.Fuzz(func(t *testing.T, client []byte) {
		if said, _, _ := shake(testExport, client); len(said) > 2*maxOptions*200 {
			t.Fatalf("said %d bytes", len(said)/2)
		}
	})
}
