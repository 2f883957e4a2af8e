package simtarget

// The SCSI commands that describe a target and its LUNs, answered as LIO answers them.

import (
	"encoding/hex"
	"math"
	"slices"
	"strings"
)

const (
	vendor = "LIO-ORG "
	model  = "simulated       "
)

func (k *task) report() Sense {
	var data []byte
	var allocation int
	switch cdb := &k.CDB; {
	case k.Op == OpInquiry:
		data, allocation = k.inquiry(), int(be.Uint16(cdb[3:]))
	case k.Op == OpReportLUNs:
		data, allocation = k.Port.target.reportLUNs(), int(be.Uint32(cdb[6:]))
	case k.Op == OpReadCapacity10:
		data = be.AppendUint32(nil, uint32(min(k.lun.blocks()-1, math.MaxUint32)))
		data, allocation = be.AppendUint32(data, uint32(k.lun.config.BlockBytes)), 8
	case k.Op == OpReadCapacity16 && cdb[1] == 0x10:
		data, allocation = k.lun.capacity(), int(be.Uint32(cdb[10:]))
	case k.Op == OpReadCapacity16 && cdb[1] == 0x12 && k.lun.config.BlockStatus:
		data, allocation = k.lun.blockStatus(be.Uint64(cdb[2:])), int(be.Uint32(cdb[10:]))
	case k.Op == OpModeSense6:
		data, allocation = k.lun.modeSense(cdb[2], cdb[1]&0x08 == 0), int(cdb[4])
	case k.Op == OpReportGroups && cdb[1]&0x1f == 0x0a && k.Port.target.config.ALUA:
		data, allocation = k.Port.target.reportGroups(cdb[1]>>5 == 1), int(be.Uint32(cdb[6:]))
	case k.Op == OpReserveIn && cdb[1] == 0x00:
		data, allocation = k.lun.readKeys(), int(be.Uint16(cdb[7:]))
	case k.Op == OpReserveIn && cdb[1] == 0x01:
		data, allocation = k.lun.readReservation(), int(be.Uint16(cdb[7:]))
	default:
		return SenseBadOpcode
	}
	if allocation > k.Bytes {
		return k.misuse("the allocation length exceeds the buffer")
	}
	if data == nil {
		return SenseBadField
	}
	if k.fault.Data != nil {
		k.channel.lied = true
		data = k.fault.Data(data)
	}
	// Only the start of the residual is spoiled, to keep large buffers cheap.
	n := min(len(data), allocation)
	k.data, k.residual = k.scratch(min(k.Bytes, n+64)), k.Bytes-n
	junk(k.data[copy(k.data, data[:n]):])
	return Sense{}
}

// blockStatus goes by the medium, as a target may that allocates only when it empties its cache.
func (l *LUN) blockStatus(lba uint64) []byte {
	const mostBlocks = 1 << 16
	data, block := make([]byte, 8), make([]byte, l.config.BlockBytes)
	for end := min(lba+mostBlocks, l.blocks()); lba < end; lba++ {
		l.PeekMedium(block, int64(lba)*int64(len(block)))
		status := 1 - min(slices.Max(block), 1)
		if last := data[max(len(data)-16, 0):]; len(data) > 8 && last[12] == status {
			be.PutUint32(last[8:], be.Uint32(last[8:])+1)
		} else {
			data = append(be.AppendUint32(be.AppendUint64(data, lba), 1), status, 0, 0, 0)
		}
	}
	be.PutUint32(data, uint32(len(data)-4))
	return data
}

func (t *Target) reportLUNs() []byte {
	data := make([]byte, 8+8*max(len(t.mapped), 1)) // With nothing mapped, a placeholder LUN 0.
	be.PutUint32(data, uint32(len(data)-8))
	for i, m := range t.mapped {
		putLUN(data[8+8*i:], m.number)
	}
	return data
}

func (t *Target) reportGroups(extended bool) []byte {
	data := make([]byte, 4, 64)
	if extended {
		data = append(data, 0x10, 0, 0, 0)
	}
	for _, p := range t.ports {
		data = append(data, byte(p.access), 0xcf, 0, p.group(), 0, 0, 0, 1, 0, 0, 0, byte(p.index+1))
	}
	be.PutUint32(data, uint32(len(data)-4))
	return data
}

func (k *task) setGroups() Sense {
	t := k.Port.target
	if !t.config.ExplicitALUA || k.CDB[1] != 0x0a || be.Uint32(k.CDB[6:]) != 8 || len(k.data) != 8 || Access(k.data[4]) != Optimized {
		return k.misuse("SET TARGET PORT GROUPS is malformed, or the target has not offered it")
	}
	for _, p := range t.ports {
		if be.Uint16(k.data[6:]) == uint16(p.group()) {
			p.SetAccess(Optimized)
		} else {
			p.SetAccess(Standby)
		}
	}
	return Sense{}
}

// group differs from the relative port number, so that mixing them up shows.
func (p *Port) group() byte { return byte(0x10 + p.index) }

func (k *task) inquiry() []byte {
	if k.CDB[1]&1 == 0 && k.CDB[2] == 0 {
		data := append(k.standard[:0], "\x3f\x00\x06\x02\x1f\x00\x00\x02"+vendor+model+"4.0 "...)
		copy(data[8:], [...]string{SCST: "SCST_FIO", Illumos: "SUN     "}[k.Port.target.config.Kind])
		if k.lun != nil {
			data[0] = k.peripheral()
			copy(data[16:32], k.lun.config.Model)
		}
		if k.Port.target.config.ALUA {
			data[5] = 0x10
		}
		if k.Port.target.config.ExplicitALUA {
			data[5] = 0x20
		}
		return data
	}
	if k.CDB[1]&1 == 0 {
		return nil
	}
	if k.lun == nil {
		return []byte{0x3f, k.CDB[2], 0, 0}
	}
	page := k.lun.vitalData(k.CDB[2], k.Port)
	if page == nil {
		return nil
	}
	page[0], page[1] = k.peripheral(), k.CDB[2]
	be.PutUint16(page[2:], uint16(len(page)-4))
	return page
}

// peripheral is byte 0 of INQUIRY. SCST says "not connected" on a port that cannot reach the LUN.
func (k *task) peripheral() byte {
	if p := k.Port; p.target.config.Kind == SCST && (p.access == Unavailable || p.access == Offline) {
		return 0x20 | k.lun.config.DeviceType
	}
	return k.lun.config.DeviceType
}

// vitalData returns a page with room for its header, or nil.
func (l *LUN) vitalData(code byte, p *Port) []byte {
	c := &l.config
	page := make([]byte, 4, 128)
	switch code {
	case 0x00:
		if !c.NoIdentity {
			page = append(page, 0x00, 0x80, 0x83, 0xb0, 0xb1, 0xb2)
		}
	case 0x80:
		if !c.NoIdentity {
			page = append(append(page, c.Serial...), 0)
		}
	case 0x83:
		page = l.designators(page, p)
	case 0xb0:
		page = page[:20]
		be.PutUint32(page[8:], uint32(c.MaxTransfer))
		if c.Thin {
			page = page[:64]
			be.PutUint32(page[20:], uint32(c.MaxUnmap))
			be.PutUint32(page[24:], 1)
			be.PutUint32(page[28:], uint32(max(c.UnmapGranule, 1)))
			be.PutUint64(page[36:], uint64(c.MaxWriteSame))
		}
	case 0xb1:
		page = page[:64]
		if page[5] = 1; c.Rotational {
			be.PutUint16(page[4:], 7200)
		}
	case 0xb2:
		if page = page[:8]; c.Thin && c.NoUnmap {
			page[5] = 0x64
		} else if c.Thin {
			page[5] = 0xe4
		}
	default:
		return nil
	}
	return page
}

func (l *LUN) designators(page []byte, p *Port) []byte {
	add := func(codeSet, kind byte, value ...byte) {
		page = append(append(page, codeSet, kind, 0, byte(len(value))), value...)
	}
	t10 := vendor + strings.TrimSpace(model)
	if !l.config.NoIdentity {
		// LIO builds the NAA from the serial's hex digits alone, so different serials can share one.
		digits := strings.Map(func(r rune) rune {
			if strings.ContainsRune("0123456789abcdefABCDEF", r) {
				return r
			}
			return -1
		}, l.config.Serial)
		naa, _ := hex.DecodeString(("6001405" + digits + strings.Repeat("0", 25))[:32])
		add(0x01, 0x03, naa...)
		t10 += ":" + l.config.Serial
	}
	add(0x02, 0x01, []byte(t10+"\x00")...)
	add(0x41, 0x94, 0, 0, 0, byte(p.index+1))
	add(0x41, 0x95, 0, 0, 0, p.group())
	add(0x01, 0x06, 0, 0, 0, 0) // The logical unit group, which all LUNs share.
	add(0x43, 0x98, []byte("0x"+p.gid.String()+",t,0x0001\x00")...)
	return page
}

func (l *LUN) readKeys() []byte {
	data := be.AppendUint32(be.AppendUint32(nil, l.Reservations.generation), uint32(8*(len(l.Keys)+len(l.Reservations.registrants))))
	for _, g := range l.Reservations.registrants {
		data = be.AppendUint64(data, g.key)
	}
	for _, key := range l.Keys {
		data = be.AppendUint64(data, key)
	}
	return data
}

func (l *LUN) capacity() []byte {
	data := make([]byte, 32)
	be.PutUint64(data, l.blocks()-1)
	be.PutUint32(data[8:], uint32(l.config.BlockBytes))
	if l.config.Thin {
		data[14] = 0xc0
	}
	if l.config.KeepsUnmapped {
		data[14] &^= 0x40
	}
	return data
}

func (l *LUN) modeSense(page byte, withDescriptor bool) []byte {
	if page != 0x08 && page != 0x3f {
		return nil
	}
	c := &l.config
	data := make([]byte, 4, 32)
	if c.ReadOnly {
		data[2] |= 0x80
	}
	if c.WriteCache {
		data[2] |= 0x10
	}
	if withDescriptor {
		data[3] = 8
		data = be.AppendUint32(be.AppendUint32(data, uint32(min(l.blocks(), math.MaxUint32))), uint32(c.BlockBytes))
	}
	caching := [20]byte{0x08, 0x12}
	if c.WriteCache {
		caching[2] = 0x04
	}
	data = append(data, caching[:]...)
	data[0] = byte(len(data) - 1)
	return data
}
