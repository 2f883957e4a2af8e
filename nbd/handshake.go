package nbd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

const (
	greetingMagic    = 0x4e42444d41474943 // "NBDMAGIC"
	optionMagic      = 0x49484156454f5054 // "IHAVEOPT"
	optionReplyMagic = 0x3e889045565a9

	fixedNewstyle = 1 << 0
	noZeroes      = 1 << 1

	// A name may have 4096 bytes; no option that we know needs more than one.
	maxOptionBytes = 16 << 10
	maxOptions     = 64

	infoExport    = 0
	infoBlockSize = 3
)

type option uint32

const (
	optionExportName   option = 1
	optionAbort        option = 2
	optionList         option = 3
	optionInfo         option = 6
	optionGo           option = 7
	optionStructured   option = 8
	optionListContexts option = 9
	optionSetContext   option = 10
)

type replyKind uint32

const (
	replyAck         replyKind = 1
	replyServer      replyKind = 2
	replyInfo        replyKind = 3
	replyContext     replyKind = 4
	replyUnsupported replyKind = 1<<31 | 1
	replyInvalid     replyKind = 1<<31 | 3
	replyUnknown     replyKind = 1<<31 | 6
)

// ErrAborted is a client that ended the handshake by choice, as one does that only asks about an export.
var ErrAborted = errors.New("the client ended the handshake")

// Negotiate does the server's side of the fixed-newstyle handshake, reading no byte beyond it. The
// export answers to its name and to the empty one. It is offered for use over many connections, so
// a flush on one must cover writes on all. The caller sets any deadline, and has the Conn Honor the terms.
func Negotiate(rw io.ReadWriter, e Export) (Terms, error) {
	h := &handshake{rw: rw, export: e}
	err := h.run()
	return h.terms, err
}

func (h *handshake) run() error {
	h.put(uint64(greetingMagic), uint64(optionMagic), uint16(fixedNewstyle|noZeroes))
	h.get(&h.clientFlags)
	if h.err == nil && h.clientFlags&^(fixedNewstyle|noZeroes) != 0 {
		return fmt.Errorf("NBD handshake: unknown client flags %#x", h.clientFlags)
	}
	for range maxOptions {
		if h.option() || h.err != nil {
			return h.err
		}
	}
	return fmt.Errorf("NBD handshake: more than %d options", maxOptions)
}

// A handshake keeps its first error, and does nothing after it.
type handshake struct {
	rw          io.ReadWriter
	export      Export
	clientFlags uint32
	terms       Terms
	err         error
}

func pack(values ...any) (b []byte) {
	for _, v := range values {
		b, _ = binary.Append(b, binary.BigEndian, v) // Fails only for a type of no fixed size.
	}
	return b
}

func (h *handshake) put(values ...any) {
	if h.err == nil {
		_, h.err = h.rw.Write(pack(values...))
	}
}

func (h *handshake) get(v any) {
	if h.err == nil {
		h.err = binary.Read(h.rw, binary.BigEndian, v)
	}
}

func (h *handshake) reply(o option, kind replyKind, values ...any) {
	data := pack(values...)
	h.put(uint64(optionReplyMagic), o, kind, uint32(len(data)), data)
}

func (h *handshake) knows(name []byte) bool { return len(name) == 0 || string(name) == h.export.Name }

// option handles one, and reports whether requests follow.
func (h *handshake) option() (over bool) {
	var head struct {
		Magic  uint64
		Option option
		Length uint32
	}
	if h.get(&head); h.err == nil && (head.Magic != optionMagic || head.Length > maxOptionBytes) {
		h.err = fmt.Errorf("NBD handshake: an option has bad magic, or over %d bytes", maxOptionBytes)
	}
	if h.err != nil {
		return false
	}
	data := make([]byte, head.Length)
	h.get(data)

	e, o := h.export, head.Option
	flags := e.flags() | flagMultiConn
	switch o {
	case optionExportName:
		if h.err == nil && !h.knows(data) {
			h.err = fmt.Errorf("NBD handshake: no export is named %.64q", data)
		}
		padding := make([]byte, 124)
		if h.clientFlags&noZeroes != 0 {
			padding = nil
		}
		h.put(e.SizeBytes, flags, padding)
		return true
	case optionAbort:
		h.reply(o, replyAck)
		h.err = ErrAborted
	case optionList:
		if len(data) > 0 {
			h.reply(o, replyInvalid)
			break
		}
		h.reply(o, replyServer, uint32(len(e.Name)), []byte(e.Name))
		h.reply(o, replyAck)
	case optionInfo, optionGo:
		name, ok := infoName(data)
		if !ok {
			h.reply(o, replyInvalid)
			break
		}
		if !h.knows(name) {
			h.reply(o, replyUnknown, []byte("this socket has one export; leave the name empty"))
			break
		}
		h.reply(o, replyInfo, uint16(infoExport), e.SizeBytes, flags)
		h.reply(o, replyInfo, uint16(infoBlockSize), uint32(e.BlockBytes), uint32(max(e.BlockBytes, 4096)), uint32(MaxPayloadBytes))
		h.reply(o, replyAck)
		return o == optionGo
	case optionStructured:
		if len(data) > 0 {
			h.reply(o, replyInvalid)
			break
		}
		h.terms.structured = true
		h.reply(o, replyAck)
	case optionListContexts, optionSetContext:
		h.metaContext(o, data)
	default:
		h.reply(o, replyUnsupported)
	}
	return false
}

// infoName takes the name from an INFO or GO option. The list of requests after it changes nothing.
func infoName(data []byte) (name []byte, ok bool) {
	name, requests, ok := cutCounted(data)
	return name, ok && len(requests) >= 2 && len(requests) == 2+2*int(binary.BigEndian.Uint16(requests))
}
