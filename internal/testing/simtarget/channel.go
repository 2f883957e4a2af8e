package simtarget

// The target's end of a connection: it decodes IUs into tasks, and keeps the books on credits and tags.

import (
	"slices"

	"srpd/initiator"
)

const (
	iuTaskManagement = 0x01
	iuCommand        = 0x02
	iuLogout         = 0x03
	iuCredRsp        = 0x41
	iuAERRsp         = 0x42
)

// A message is an IU on its way to the host.
type message struct {
	iu      [64]byte
	length  int
	raw     []byte // Replaces iu.
	credits int
	errorOf *LUN // Whose failed write-back it reports.
}

func (m *message) bytes() []byte {
	if m.raw != nil {
		return m.raw
	}
	return m.iu[:m.length]
}

type descriptor struct {
	addr        uint64
	key, length uint32
}

type channel struct {
	conn  *conn
	port  *Port
	nexus *nexus

	maxIU, maxResponse int
	immediateAt        int // Zero if not granted.

	credits int  // What the host has been told of and has not spent.
	owed    int  // What the target has yet to return.
	lied    bool // A test has sent bytes of its own, so the books are off.
	asking  bool // A CRED_REQ or AER_REQ is open.
	askedIn CreditCarrier
	askTag  uint64
	// recentTags remembers tags by hash, which finds nearly any reuse in bounded memory.
	recentTags [256]uint64

	outbox queue[message]
	parked []taskRef // Their RDMA waits for the wire.
	heldBy *task
	unread queue[[]byte]

	loggedOut, closed bool
	disconnected      bool // The host is to hear that the channel has closed.
}

// close ends what needs the connection. Commands that have their data run on.
func (ch *channel) close(tell bool) {
	if ch.closed {
		return
	}
	ch.closed, ch.disconnected = true, tell
	for _, k := range ch.port.target.tasks {
		if k.channel == ch {
			k.loseError()
		}
	}
	ch.resumeTransfers()
	ch.conn.kick()
}

func (ch *channel) send(m message) {
	if !ch.closed && !ch.loggedOut {
		ch.outbox.push(m)
		ch.conn.kick()
	}
}

// spend checks the credit rule at the moment an IU is posted.
func (ch *channel) spend(opcode byte) {
	if opcode != iuCommand && opcode != iuTaskManagement {
		return
	}
	if !ch.lied && (ch.credits < 1 || opcode == iuCommand && ch.credits < 2) {
		ch.conn.violate("IU %#x was sent with %d credits in hand", opcode, ch.credits)
	}
	ch.credits--
}

// repay returns the credits for a response to carry.
func (ch *channel) repay() (credits int) {
	if t := ch.port.target; t.config.CreditsIn == InResponse && !t.withholding {
		credits, ch.owed = ch.owed, 0
	}
	return credits
}

func (ch *channel) offerCredits() {
	if t := ch.port.target; ch.owed > 0 && !ch.asking && !t.withholding {
		var lun initiator.LUN
		if len(t.mapped) > 0 {
			lun = t.mapped[0].number
		}
		ch.ask(max(t.config.CreditsIn, InCredReq), lun, SenseThinThreshold)
	}
}

func (ch *channel) ask(in CreditCarrier, lun initiator.LUN, s Sense) {
	ch.asking, ch.askedIn = true, in
	ch.askTag++ // Small numbers, so that they collide with a careless host's own tags.
	m := message{length: 16}
	if !ch.port.target.withholding {
		m.credits, ch.owed = ch.owed, 0
	}
	m.iu[0] = 0x81
	be.PutUint32(m.iu[4:], uint32(m.credits))
	be.PutUint64(m.iu[8:], ch.askTag)
	if in == InAERReq {
		m.iu[0] = 0x82
		putLUN(m.iu[20:], lun)
		n := s.put(m.iu[36:], false)
		be.PutUint32(m.iu[28:], uint32(n))
		m.length = 36 + n
	}
	ch.send(m)
}

func (ch *channel) receive(iu []byte) {
	c := ch.conn
	if ch.heldBy != nil {
		ch.unread.push(slices.Clone(iu))
		return
	}
	if len(iu) < 16 || len(iu) > ch.maxIU && !ch.lied {
		c.violate("an IU of %d bytes, where the limit is %d", len(iu), ch.maxIU)
		return
	}
	switch tag := be.Uint64(iu[8:]); iu[0] {
	case iuCommand, iuTaskManagement:
		if len(iu) < 48 {
			c.violate("IU %#x has only %d bytes", iu[0], len(iu))
		} else if !ch.loggedOut {
			ch.noteTag(tag)
			ch.accept(iu)
		}
	case iuCredRsp, iuAERRsp:
		if ch.asking && tag == ch.askTag && (iu[0] == iuAERRsp) == (ch.askedIn == InAERReq) {
			ch.asking = false
			ch.offerCredits()
		} else if !ch.lied {
			c.violate("IU %#x with tag %#x answers no request", iu[0], tag)
		}
	case iuLogout:
		if ch.port.target.config.Kind == Illumos {
			ch.close(true)
		}
	default:
		c.violate("unknown IU %#x", iu[0])
	}
}

func (ch *channel) release() {
	for ch.heldBy = nil; ch.heldBy == nil && ch.unread.len() > 0; {
		ch.receive(ch.unread.pop())
	}
}

func (ch *channel) noteTag(tag uint64) {
	slot := &ch.recentTags[tag*0x9e3779b97f4a7c15>>56]
	if *slot == ^tag || ch.find(tag) != nil {
		ch.conn.violate("tag %#x was used twice", tag)
	}
	*slot = ^tag
}

func (ch *channel) find(tag uint64) *task {
	tasks := ch.port.target.tasks
	if i := slices.IndexFunc(tasks, func(k *task) bool { return k.Tag == tag && k.channel == ch }); i >= 0 {
		return tasks[i]
	}
	return nil
}

func (ch *channel) accept(iu []byte) {
	k := ch.newTask()
	k.Channel, k.Tag, k.LUN = ch.conn.id, be.Uint64(iu[8:]), getLUN(iu[20:])
	k.lun = ch.port.target.lookup(k.LUN)
	if iu[0] == iuTaskManagement {
		k.Op = opManagement | Op(iu[30])
		k.manage(be.Uint64(iu[32:]))
		return
	}
	k.CDB = [16]byte(iu[32:])
	if k.lun == nil && k.LUN == 0 && Op(k.CDB[0]).IsRead() {
		k.lun = ch.port.target.dummy(k)
	}
	if problem := k.parseDescriptor(iu); problem != "" {
		if !ch.lied {
			ch.conn.violate("command % x: %s", k.CDB, problem)
		}
		k.status = StatusBusy // As LIO does.
		k.respond()
		return
	}
	k.arrive()
}

func (k *task) parseDescriptor(iu []byte) (problem string) {
	ch, rest := k.channel, iu[48:]
	if iu[29] > 2 || iu[31] != 0 {
		return "unexpected task attribute or CDB length"
	}
	switch format := iu[5]; format {
	case 0x00:
	case 0x01, 0x10:
		if len(rest) < 16 {
			return "the descriptor is cut short"
		}
		k.buffer = descriptor{be.Uint64(rest), be.Uint32(rest[8:]), be.Uint32(rest[12:])}
		k.out, k.Bytes = format == 0x10, int(k.buffer.length)
		if k.Bytes == 0 || !ch.closed && ch.conn.remote(k.buffer) == nil {
			return "the descriptor is empty, has a wrong key or leaves its region"
		}
	case 0x02, 0x20:
		return "indirect descriptors are not simulated"
	case 0x30:
		if ch.immediateAt < 52 || len(iu) < ch.immediateAt {
			return "immediate data was not granted, or is missing"
		}
		k.out, k.Immediate, k.Bytes = true, true, int(be.Uint32(rest))
		if k.Bytes == 0 || k.Bytes > len(iu)-ch.immediateAt {
			return "immediate data is empty or longer than the send"
		}
		k.data = iu[ch.immediateAt:][:k.Bytes]
	default:
		return "unknown descriptor format"
	}
	return ""
}

// resumeTransfers continues the tasks whose RDMA was waiting, if it can now succeed or fail.
func (ch *channel) resumeTransfers() {
	if len(ch.parked) == 0 || ch.port.wire != Open && !ch.closed {
		return
	}
	parked := ch.parked
	ch.parked = nil
	for _, r := range parked {
		switch {
		case !r.alive():
		case r.task.stage == fetching:
			r.task.fetch()
		default:
			r.task.reply()
		}
	}
}

// Linux's number for a LUN has the first two bytes on the wire as its low 16 bits, and so on.
func getLUN(b []byte) (lun initiator.LUN) {
	for i := range 4 {
		lun |= initiator.LUN(be.Uint16(b[2*i:])) << (16 * i)
	}
	return lun
}

func putLUN(b []byte, lun initiator.LUN) {
	for i := range 4 {
		be.PutUint16(b[2*i:], uint16(lun>>(16*i)))
	}
}
