package simtarget

// What goes wrong behind a LUN, as it does behind a buffered file: a write goes to the cache, and
// the failure of its write-back is reported to one flush, after which the block still
// reads right and is never stored.

import "slices"

// A Damage says what bad blocks fail.
type Damage uint8

// The kinds of damage, which combine.
const (
	Unreadable Damage = 1 << iota
	Unwritable
)

type backend struct {
	bad  []badRange
	full bool
	// unreported says that a write-back has failed, and that no command has been told.
	unreported bool
}

type badRange struct {
	start, end int64
	damage     Damage
}

// Damage spoils the blocks in a range of bytes, until Mend.
func (l *LUN) Damage(offset, length int64, how Damage) {
	l.backend.bad = append(l.backend.bad, badRange{offset, offset + length, how})
}

// Fill uses up the pool or the filesystem behind the LUN, until Mend. A write then fails if any of
// its blocks is a hole, which here means all zeroes.
func (l *LUN) Fill() { l.backend.full = true }

// Mend ends Damage and Fill. What was not stored meanwhile stays so.
func (l *LUN) Mend() { l.backend.bad, l.backend.full = nil, false }

// FailWriteBack fails, once, to store all that the cache holds now.
func (l *LUN) FailWriteBack() {
	if l.store.drop(func(int64) bool { return true }) {
		l.backend.unreported = true
	}
}

// SetBackendDead makes every read, write and flush through the port fail, as on a head that has lost
// its way to the disks. All other commands work.
func (p *Port) SetBackendDead(dead bool) { p.backendDead = dead }

func (b *backend) damaged(offset, length int64, how Damage) bool {
	return slices.ContainsFunc(b.bad, func(r badRange) bool { return r.damage&how != 0 && r.start < offset+length && offset < r.end })
}

// dropUnwritable is the write-back of the cached blocks that cannot be stored.
func (l *LUN) dropUnwritable() {
	b, block := &l.backend, int64(l.config.BlockBytes)
	if len(b.bad) > 0 && l.store.drop(func(offset int64) bool { return b.damaged(offset, block, Unwritable) }) {
		b.unreported = true
	}
}

func (k *task) takeError() (failed bool) {
	b := &k.lun.backend
	failed, k.tookError, b.unreported = b.unreported, b.unreported, false
	if k.channel.closed {
		k.loseError()
	}
	return failed
}

func (k *task) loseError() {
	if k.tookError {
		k.tookError = false
		k.lun.errorLost()
	}
}

func (l *LUN) errorLost() {
	if l.ErrorLost != nil {
		l.ErrorLost()
	}
}

func (l *LUN) flush() {
	l.Flushes++
	l.dropUnwritable()
	l.store.flush()
}

func (l *LUN) loseCache() {
	l.dropUnwritable()
	l.store.settle(l.Survives)
	l.backend.unreported = false
}

func (l *LUN) hasHole(offset, length int64) bool {
	block := make([]byte, l.config.BlockBytes)
	for end := offset + length; offset < end; offset += int64(len(block)) {
		if l.Peek(block, offset); slices.Max(block) == 0 {
			return true
		}
	}
	return false
}

// backendError says how the backend fails a read or a write, if it does.
func (k *task) backendError() Sense {
	l := k.lun
	b, block := &l.backend, int64(l.config.BlockBytes)
	offset, length := int64(k.LBA)*block, int64(k.Blocks)*block
	switch {
	case k.Op.IsRead() && b.damaged(offset, length, Unreadable):
		return k.failure(SenseReadError)
	case !k.Op.Modifies():
	case b.full && k.Op.IsWrite() && l.hasHole(offset, length):
		return k.failure(SenseNoSpace)
	case !l.config.WriteCache && b.damaged(offset, length, Unwritable):
		return k.failure(SenseWriteError)
	}
	return Sense{}
}

// failure is how the target words an error of its backend. LIO has one sense for all.
func (k *task) failure(exact Sense) Sense {
	if k.Port.target.config.Kind == LIO {
		return SenseBackendFailed
	}
	return exact
}
