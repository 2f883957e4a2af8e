package simtarget

// The SCSI commands that move or change blocks, and the checks that every command passes on arrival.

import "slices"

func (k *task) decode() {
	cdb := &k.CDB
	switch k.Op = Op(cdb[0]); k.Op {
	case OpRead10, OpWrite10:
		k.LBA, k.Blocks = uint64(be.Uint32(cdb[2:])), uint64(be.Uint16(cdb[7:]))
	case OpRead16, OpWrite16, OpWriteSame16:
		k.LBA, k.Blocks = be.Uint64(cdb[2:]), uint64(be.Uint32(cdb[10:]))
	default:
	}
	k.FUA = k.Op.IsWrite() && cdb[1]&0x08 != 0
}

// misuse refuses a command that no correct initiator sends. One that a dead channel left unread may be for a LUN that has changed since.
func (k *task) misuse(problem string) Sense {
	if !k.channel.lied && !k.channel.closed {
		k.channel.conn.violate("command % x with %d bytes: %s", k.CDB, k.Bytes, problem)
	}
	return SenseBadField
}

func (k *task) check() Sense {
	if k.Bytes > 0 && k.out != (k.Op.Modifies() || k.Op == OpReserveOut || k.Op == OpModeSelect6 || k.Op == OpSetGroups) {
		return k.misuse("its data goes the wrong way")
	}
	if k.Op == OpReportLUNs || k.Op == OpInquiry && (k.lun != nil || k.LUN == 0) {
		return Sense{}
	}
	if k.lun == nil {
		return SenseNoLUN
	}
	if s := k.channel.nexus.take(k.lun, k.channel.closed); s != (Sense{}) {
		return s
	}
	if s := k.checkAccess(); s != (Sense{}) {
		return s
	}
	switch c := &k.lun.config; {
	case slices.Contains(c.Unsupported, k.Op):
		return SenseBadOpcode
	case c.Stopped && (k.Op.IsMedia() || k.Op == OpTestUnitReady):
		return SenseNeedsStart
	case c.ReadOnly && k.Op.Modifies():
		return SenseWriteProtected
	case k.Port.backendDead && k.Op.IsMedia():
		return k.failure(SenseHardwareError)
	}
	return k.checkBlocks()
}

func (k *task) checkAccess() Sense {
	notReady := func(qualifier byte) Sense { return Sense{Key: 2, ASC: 0x04, ASCQ: qualifier} }
	switch access := k.Port.access; {
	case access <= NonOptimized || k.Op == OpReportGroups && (access != Offline || k.Port.target.config.Kind == SCST):
	case access == Standby:
		if k.Op != OpSetGroups && k.Op != OpModeSense6 && k.Op != OpReadCapacity10 && k.Op != OpReadCapacity16 {
			return notReady(0x0b)
		}
	case access == Unavailable, access == Offline && k.Port.target.config.Kind == SCST:
		return notReady(0x0c)
	case access == Transitioning:
		return notReady(0x0a)
	default:
		return notReady(0x12)
	}
	return Sense{}
}

func (k *task) checkBlocks() Sense {
	c := &k.lun.config
	switch {
	case k.Op.IsRead() || k.Op.IsWrite():
		k.Port.Transfers++
		switch {
		case k.Blocks == 0 || k.Blocks*uint64(c.BlockBytes) != uint64(k.Bytes):
			return k.misuse("the CDB and the descriptor disagree, or are empty")
		case k.Blocks > uint64(c.MaxTransfer):
			return k.misuse("it is longer than the LUN's limit")
		case k.FUA:
			return k.misuse("the FUA bit cannot be trusted")
		}
	case k.Op == OpWriteSame16:
		switch {
		case k.Blocks == 0 || k.Bytes != c.BlockBytes:
			return k.misuse("it needs a count and one block of data")
		case k.Blocks > uint64(c.MaxWriteSame) && c.Thin:
			return k.misuse("it is longer than the LUN's limit")
		case k.Blocks > uint64(c.MaxWriteSame), k.CDB[1]&^0x08 != 0, k.CDB[1] != 0 && !c.Thin:
			return SenseBadField
		}
	case k.Op == OpUnmap && (!c.Thin || c.NoUnmap):
		return SenseBadOpcode
	}
	return k.lun.checkRange(k.LBA, k.Blocks)
}

func (l *LUN) checkRange(lba, blocks uint64) Sense {
	if lba > l.blocks() || blocks > l.blocks()-lba {
		return SenseOutOfRange
	}
	return Sense{}
}

func (k *task) execute() Sense {
	if k.Op.IsMedia() {
		if s := k.backendError(); s != (Sense{}) {
			return s
		}
	}
	switch {
	case k.flushFailed:
		return k.failure(SenseWriteError)
	case k.Op.IsRead():
		k.read()
	case k.Op.IsWrite():
		l := k.lun
		block := l.config.BlockBytes
		k.residual = min(k.fault.ShortBytes, k.Bytes)
		n := (k.Bytes - k.residual) / block * block
		l.Writes++
		l.store.write(k.data, int64(k.LBA)*int64(block), int64(n), !l.config.WriteCache)
	case k.Op == OpWriteSame16:
		k.writeSame()
	case k.Op == OpUnmap:
		return k.unmap()
	case k.Op == OpSetGroups:
		return k.setGroups()
	case k.Op == OpModeSelect6:
		return k.modeSelect()
	case k.Op == OpStartStop:
		k.lun.config.Stopped = k.CDB[4]&1 == 0
	case k.Op != OpSyncCache && k.Op != OpTestUnitReady:
		return k.report()
	}
	return Sense{}
}

// modeSelect is SCST's, which leaves in the cache what is there. LIO lets nothing be changed.
func (k *task) modeSelect() Sense {
	d := k.data
	if len(d) != 24 || k.CDB[1] != 0x10 || k.CDB[4] != 24 || be.Uint32(d) != 0 || d[4] != 0x08 || d[5] != 0x12 {
		return k.misuse("the parameter list is not a header and the caching page")
	}
	if k.Port.target.config.Kind != SCST {
		return SenseBadParameter
	}
	k.lun.config.WriteCache = d[6]&0x04 != 0
	k.lun.Attention(SenseModeChanged)
	return Sense{}
}

func (k *task) read() {
	ch, l := k.channel, k.lun
	var into []byte
	if k.fault.Reply == 0 && !k.aborted && !ch.closed && ch.port.wire == Open {
		into = ch.conn.remote(k.buffer)
	}
	if into == nil {
		k.data = k.scratch(k.Bytes)
		into = k.data
	}
	l.Reads++
	l.Peek(into, int64(k.LBA)*int64(l.config.BlockBytes))
	k.residual = min(k.fault.ShortBytes, k.Bytes)
	junk(into[k.Bytes-k.residual:])
}

// junk fills the part of a buffer inside a residual, which LIO transfers too.
func junk(b []byte) {
	for i := range b {
		b[i] = 0xa5
	}
}

func (k *task) writeSame() {
	l := k.lun
	block, durable := int64(l.config.BlockBytes), !l.config.WriteCache
	switch {
	case k.CDB[1]&0x08 != 0:
		l.discard(k.LBA, k.Blocks) // LIO ignores the data.
		return
	case slices.Max(k.data) == 0:
		l.store.write(nil, int64(k.LBA)*block, int64(k.Blocks)*block, durable)
	default:
		for i := range k.Blocks {
			l.store.write(k.data, int64(k.LBA+i)*block, block, durable)
		}
	}
	l.Writes++
}

func (k *task) unmap() Sense {
	list := k.data
	if len(list) != 24 || be.Uint16(k.CDB[7:]) != 24 || be.Uint16(list) != 22 || be.Uint16(list[2:]) != 16 {
		return k.misuse("the parameter list is not one descriptor")
	}
	lba, blocks := be.Uint64(list[8:]), uint64(be.Uint32(list[16:]))
	if blocks > uint64(k.lun.config.MaxUnmap) {
		k.misuse("it is longer than the LUN's limit")
		return SenseBadParameter
	}
	sense := k.lun.checkRange(lba, blocks)
	if sense == (Sense{}) {
		k.lun.discard(lba, blocks)
	}
	return sense
}

func (l *LUN) discard(lba, blocks uint64) {
	l.Writes++
	if block := int64(l.config.BlockBytes); !l.config.IgnoreDiscards {
		l.store.write(nil, int64(lba)*block, int64(blocks)*block, !l.config.WriteCache)
	}
}
