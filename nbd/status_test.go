package nbd

import (
	"bytes"
	"encoding/hex"
	"io"
	"slices"
	"strings"
	"testing"
)

func TestBlockStatusIsAgreedOnlyWhenAskedForInFull(t *testing.T) {
	query := func(o option, context string) []byte {
		return ask(o, uint32(0), uint32(1), uint32(len(context)), []byte(context))
	}
	structured, choose := ask(optionStructured), query(optionSetContext, allocationContext)
	for name, c := range map[string]struct {
		options [][]byte
		want    Terms
		named   int
	}{
		"both":               {[][]byte{structured, choose}, Terms{true, true}, 1},
		"simple replies":     {[][]byte{choose}, Terms{}, 0},
		"only listed":        {[][]byte{structured, query(optionListContexts, "base:")}, Terms{structured: true}, 1},
		"chosen, then not":   {[][]byte{structured, choose, query(optionSetContext, "qemu:other")}, Terms{structured: true}, 1},
		"a count too large":  {[][]byte{structured, ask(optionSetContext, uint32(0), uint32(1<<32-1))}, Terms{structured: true}, 0},
		"a length too large": {[][]byte{structured, ask(optionSetContext, uint32(1<<32-1), uint32(0))}, Terms{structured: true}, 0},
	} {
		var out bytes.Buffer
		got, err := Negotiate(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(pack(uint32(3), slices.Concat(c.options...), ask(optionExportName))), &out}, testExport)
		if err != nil || got != c.want || strings.Count(out.String(), allocationContext) != c.named {
			t.Errorf("%s: got %+v, %v, after %q", name, got, err, &out)
		}
	}
}

func (m *memory) Extents(offset, length int64, done func([]Extent)) Errno {
	if offset+length > int64(len(m.data)) {
		return EINVAL
	}
	m.loop.Defer(func() { done([]Extent{{512, true, true}, {length - 512, false, false}}) })
	return OK
}

func TestStructuredReplies(t *testing.T) {
	r := newRig(t, 1<<20, 1<<20)
	r.loop.Call(func() { r.conn.Honor(Terms{true, true}) })
	const cookie = " 0000000000000009 "
	for _, c := range []struct {
		request []byte
		want    string
	}{
		{header(opBlockStatus, 0, 9, 0, 2048), "668e33ef 0001 0005" + cookie + "00000014 00000001 00000200 00000003 00000600 00000000"},
		{header(opBlockStatus, commandOneExtent, 9, 0, 2048), "668e33ef 0001 0005" + cookie + "0000000c 00000001 00000200 00000003"},
		{header(opBlockStatus, 0, 9, 1<<20, 512), "668e33ef 0001 8001" + cookie + "00000006 00000016 0000"},
		{append(header(OpWrite, 0, 9, 512, 2), 0xab, 0xcd), "67446698 00000000" + cookie},
		{header(OpRead, 0, 9, 512, 2), "668e33ef 0001 0001" + cookie + "0000000a 0000000000000200 abcd"},
		{header(OpRead, 0, 9, 1<<20, 2), "668e33ef 0001 8001" + cookie + "00000006 00000016 0000"},
	} {
		r.send(c.request)
		want := strings.ReplaceAll(c.want, " ", "")
		got := make([]byte, len(want)/2)
		if _, err := io.ReadFull(r.client, got); err != nil || hex.EncodeToString(got) != want {
			t.Fatalf("% x\n got %x, %v\nwant %s", c.request, got, err, want)
		}
	}
}
