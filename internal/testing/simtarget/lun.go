package simtarget

import (
	"cmp"
	"fmt"
)

// LUNConfig describes a LUN. The zero value is a writable 64 MiB disk with no write cache.
type LUNConfig struct {
	SizeBytes  int64
	BlockBytes int    // 0 means 512.
	Serial     string // Empty means one of its own.
	Model      string // Empty means "simulated".
	NoIdentity bool   // As LIO with no serial set.
	DeviceType byte   // Byte 0 of INQUIRY.
	ReadOnly   bool
	Rotational bool
	Stopped    bool // It needs START STOP UNIT.

	// WriteCache makes writes volatile until they are flushed.
	WriteCache bool
	// NVCache keeps SCST's LUN RESET from turning WriteCache on.
	NVCache bool

	// Thin offers UNMAP and WRITE SAME with the UNMAP bit; NoUnmap leaves only the second.
	Thin, NoUnmap bool
	// IgnoreDiscards takes both as the hints that they are, while still claiming to zero.
	IgnoreDiscards bool

	// Limits, in blocks. Zero means 8 MiB, 8192 and 4096, as for a file behind LIO. The last is
	// reported only by a thin LUN.
	MaxTransfer, MaxUnmap, MaxWriteSame int

	// UnmapGranule, in blocks, is only reported. Zero means 1.
	UnmapGranule int
	// BlockStatus answers GET LBA STATUS, which LIO does not know. A block of zeroes counts as unmapped.
	BlockStatus bool
	// KeepsUnmapped makes a thin LUN promise nothing of what unmapped blocks read as.
	KeepsUnmapped bool

	// Unsupported operations are refused as unknown, whatever the LUN has advertised.
	Unsupported []Op
}

// A LUN is a medium behind a volatile cache.
type LUN struct {
	// Reads, Writes, Flushes and Resets count what has been carried out. Writes includes UNMAP and WRITE SAME.
	Reads, Writes, Flushes, Resets int
	// Survives says whether a cached block reached the medium before the cache was lost. Nil means none did.
	Survives func(lba int64) bool
	// ErrorLost, if set, is called when the one report of a failed write-back does not reach its host.
	ErrorLost func()
	// Written, if set, is called as a command that changes blocks leaves the backend.
	Written func(*Port)
	// Keys are the persistent reservation keys that hosts outside the simulation have registered.
	Keys []uint64
	// Reservations are what initiators have made by PERSISTENT RESERVE OUT.
	Reservations Reservations

	config          LUNConfig
	dummy           bool // It stands at an unmapped LUN 0.
	backend         backend
	store           store
	targets         []*Target
	stalled, cycled bool
	blockedBy       []taskRef // SCST's resets.
}

// NewLUN makes a LUN full of zeroes, for Target.Map.
func (f *Fabric) NewLUN(c LUNConfig) *LUN {
	f.luns++
	c.SizeBytes = cmp.Or(c.SizeBytes, 64<<20)
	c.BlockBytes = cmp.Or(c.BlockBytes, 512)
	c.Serial = cmp.Or(c.Serial, fmt.Sprintf("51d0%08x", f.luns))
	c.MaxTransfer = cmp.Or(c.MaxTransfer, 8<<20/c.BlockBytes)
	c.MaxUnmap = cmp.Or(c.MaxUnmap, 8192)
	c.MaxWriteSame = cmp.Or(c.MaxWriteSame, 4096)
	return &LUN{config: c, store: newStore(c.SizeBytes, c.BlockBytes)}
}

// Clone makes a LUN with the same names and, for now, the same bytes.
func (f *Fabric) Clone(l *LUN) *LUN {
	clone := f.NewLUN(l.config)
	for _, e := range l.store.extents {
		clone.Poke(e.now, e.start)
	}
	return clone
}

// Config returns the description, with its defaults filled in.
func (l *LUN) Config() LUNConfig { return l.config }

// Change edits the description of a live LUN, but not its block size. Only SCST gives notice, and
// only of a new size.
func (l *LUN) Change(edit func(*LUNConfig)) {
	before := l.config
	edit(&l.config)
	if !l.config.WriteCache {
		l.store.flush()
	}
	for _, t := range l.targets {
		if t.config.Kind == SCST && l.config.SizeBytes != before.SizeBytes {
			t.attention(l, SenseCapacityChanged)
		}
	}
}

// Peek reads what a READ would return.
func (l *LUN) Peek(p []byte, offset int64) { l.store.read(p, offset, false) }

// PeekMedium reads what would be left after a power cut.
func (l *LUN) PeekMedium(p []byte, offset int64) { l.store.read(p, offset, true) }

// Poke writes whole blocks durably, as another host might.
func (l *LUN) Poke(p []byte, offset int64) { l.store.write(p, offset, int64(len(p)), true) }

// Attention raises a unit attention for every initiator on every port.
func (l *LUN) Attention(s Sense) {
	for _, t := range l.targets {
		t.attention(l, s)
	}
}

// Stall holds every read, write and flush in the backend until Target.Unstick.
func (l *LUN) Stall() { l.stalled = true }

// PowerCycle loses the cache while the connections stay up. Commands under way fail with the
// power-on unit attention, and so does the next from each initiator port.
func (l *LUN) PowerCycle() {
	l.loseCache()
	l.cycled = true
	l.Attention(SensePowerOn)
	l.eachTask(func(k *task) {
		if k.stage < waiting {
			k.life++
			k.fault = Fault{}
			k.finish(StatusCheck, SensePowerOn)
		}
	})
}

// Commands counts the commands that the targets are working on for this LUN.
func (l *LUN) Commands() (n int) {
	l.eachTask(func(*task) { n++ })
	return n
}

func (l *LUN) eachTask(visit func(*task)) {
	for _, t := range l.targets {
		t.each(func(k *task) {
			if k.lun == l {
				visit(k)
			}
		})
	}
}

func (l *LUN) blocks() uint64 { return uint64(l.config.SizeBytes) / uint64(l.config.BlockBytes) }
