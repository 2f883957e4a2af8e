package initiator

// The reads that tell whether a path leads to the disk. They go to the channel's scratch memory, so
// a LUN that may be a stranger is shown none of the disk's.

import (
	"bytes"
	"slices"
	"time"

	"srpd/initiator/internal/channel"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/witness"
)

// guardFor is how long a check may hold back a write to the block that it is reading.
const guardFor = 100 * time.Millisecond

// A check is one attempt to learn something about a path. It is a chain of callbacks, which ends
// unheard if either of its paths stops answering.
type check struct {
	disk         *Disk
	path, anchor *lunPath // anchor may be nil.
	began        time.Duration
	// then runs once when holds.
	when func() bool
	then func()

	// The guarded block, and what has happened to it.
	offset     int64
	guardUntil time.Duration
	guard      guard
	before     uint32 // A trial's sum of it.
}

type guard uint8

const (
	unguarded guard = iota
	guarded
	awaitingWrite // A trial's: it lets one through.
	spoiled       // A write has come between its reads.
)

func (d *Disk) newCheck(p, anchor *lunPath) *check {
	p.proof.check = &check{disk: d, path: p, anchor: anchor, began: d.in.now()}
	return p.proof.check
}

func (k *check) live() bool { return k.path.proof.check == k }

func (k *check) end() {
	k.path.proof.check = nil
	k.path.s.concludeSoon()
	k.disk.work.Soon()
}

// retry ends a comparison that showed nothing.
func (k *check) retry() {
	proof := &k.path.proof
	proof.compareAt = k.disk.in.now() + min(retrySoon<<min(proof.misses, 6), scanEvery)
	proof.misses++
	k.end()
}

func (k *check) poll() {
	switch age := k.disk.in.now() - k.began; {
	case !k.path.responsive() || k.anchor != nil && !k.anchor.anchors():
		k.end()
	case age > 2*k.disk.policy.CommandTimeout, k.guard == awaitingWrite && age > guardFor && len(k.disk.queues.writing) == 0:
		k.retry()
	case k.when != nil && k.when():
		k.when = nil
		k.then()
	}
}

func (k *check) await(when func() bool, then func()) {
	k.when, k.then = when, then
	k.disk.work.Soon()
}

func (p *lunPath) sampleBytes() int64 {
	return min(channel.QueryBytes, p.transferBytes())
}

// readSample reads the blocks at an offset. It gives nil if that fails.
func (p *lunPath) readSample(offset int64, done func([]byte)) {
	block := int64(p.disk.info.BlockBytes)
	length := min(p.sampleBytes(), p.disk.info.SizeBytes-offset)
	p.query(scsi.Read(scsi.LBA(offset/block), uint32(length/block)), int(length), func(data []byte, r scsi.Result) {
		if r.Action() != scsi.Done || len(data) != int(length) {
			data = nil
		}
		done(data)
	})
}

// read gives what could be read at the offsets, of which there must be some.
func (k *check) read(on *lunPath, offsets []int64, done func(map[int64][]byte)) {
	k.await(on.freshen, func() {
		got, left := map[int64][]byte{}, len(offsets)
		for _, offset := range offsets {
			on.readSample(offset, func(data []byte) {
				if data != nil {
					got[offset] = data
				}
				if left--; left == 0 && k.live() {
					k.await(func() bool { return true }, func() { done(got) })
				}
			})
		}
	})
}

func (k *check) readGuarded(on *lunPath, done func([]byte)) {
	k.read(on, []int64{k.offset}, func(got map[int64][]byte) { done(got[k.offset]) })
}

func (k *check) startGuard(offset int64) {
	k.offset, k.guard, k.guardUntil = offset, guarded, k.disk.in.now()+guardFor
}

func (k *check) overlaps(c *command) bool {
	return c.offset+c.done < k.offset+channel.QueryBytes && k.offset < c.offset+c.length
}

func (k *check) guards(c *command) bool {
	return k.guard == guarded && k.disk.in.now() < k.guardUntil && k.overlaps(c)
}

func (k *check) writeSent(c *command) {
	if k.guard == guarded && k.overlaps(c) {
		k.guard = spoiled
	}
}

// sampleOffsets are the witnesses, and where partition tables and superblocks are.
func (d *Disk) sampleOffsets() []int64 {
	size := d.info.SizeBytes
	offsets := append(d.witnessOffsets(), 0, 4<<10, 64<<10, 1<<20, size/2&^4095, (size-1)&^4095)
	slices.Sort(offsets)
	return slices.DeleteFunc(slices.Compact(offsets), func(offset int64) bool { return offset >= size })
}

func (d *Disk) witnessOffsets() (offsets []int64) {
	for _, b := range d.proof.witnesses.Blocks() {
		if !slices.Contains(offsets, b.Offset) {
			offsets = append(offsets, b.Offset)
		}
	}
	return offsets
}

// differ compares as much as two paths have both read.
func differ(a, b []byte) bool {
	n := min(len(a), len(b))
	return !bytes.Equal(a[:n], b[:n])
}

func (d *Disk) compare(p, anchor *lunPath) {
	k, offsets := d.newCheck(p, anchor), d.sampleOffsets()
	k.read(anchor, offsets, func(there map[int64][]byte) {
		if len(there) == 0 && p.proof.state == nominated && len(d.queues.writing) == 0 { // The proven path fails every read.
			d.askWitnesses(p)
			return
		}
		k.read(p, offsets, func(here map[int64][]byte) {
			compared := false
			for _, offset := range offsets {
				if differ(here[offset], there[offset]) {
					k.confirm(offset, 2)
					return
				}
				compared = compared || here[offset] != nil && there[offset] != nil
			}
			if !compared {
				k.retry()
				return
			}
			k.end()
			// Once this host has written, equal samples count only if they show some of that.
			current := !d.proof.outOfDate && (d.proof.writes == 0 ||
				p.proof.writes == d.proof.writes && d.proof.witnesses.Judge(here, true) == witness.Same)
			if p.proof.compared = true; p.proof.state == sampled || current {
				p.conclude(sampled)
			} else {
				p.conclude(outdated)
			}
		})
	})
}

// confirm reads a block on the proven path, the other one and the first again, so that no write of
// any host can pass for a difference.
func (k *check) confirm(offset int64, rounds int) {
	d, p := k.disk, k.path
	if p.proof.compared = false; p.proof.state == sampled {
		p.conclude(outdated)
	}
	k.startGuard(offset)
	k.await(func() bool { return k.guard != guarded || !d.queues.overlapsWriting(offset, offset+channel.QueryBytes) }, func() {
		k.readGuarded(k.anchor, func(first []byte) {
			k.readGuarded(p, func(here []byte) {
				k.readGuarded(k.anchor, func(second []byte) {
					switch {
					case k.guard != guarded || !bytes.Equal(first, second) || !differ(here, first):
						k.retry()
					case rounds > 1:
						// Either LUN may have been swapped, which is no reason to export this disk twice.
						p.goStale()
						k.anchor.goStale()
						k.confirm(offset, rounds-1)
					default:
						k.end()
						d.separate(p)
					}
				})
			})
		})
	})
}

// separate sends a twin off to become a disk of its own.
func (d *Disk) separate(p *lunPath) {
	d.in.logf(LevelWarn, p.s, d, "LUN %v has this disk's serial and designators, but other data, so it gets a device of its own; %s", p.lun, TwinCure)
	for _, o := range d.paths {
		if o.proof.state == proven && o.fingerprint == p.fingerprint {
			d.in.recordTwin(o)
		}
	}
	p.proof.notDisks = append(slices.DeleteFunc(p.proof.notDisks, func(o *Disk) bool { return o.closed }), d)
	p.unbind()
	p.inspectForScan()
}

// TwinCure says what to do about two disks of one name.
const TwinCure = "give each its own serial on the target (SCST: usn or setup_id; LIO: wwn/vpd_unit_serial)"

// startTrial reads the block that c is about to write, to see afterwards whether it has changed here.
func (d *Disk) startTrial(p *lunPath, c *command) {
	k, sum := d.newCheck(p, nil), witness.Sum(c.firstBlock())
	k.startGuard(c.offset + c.done)
	k.readGuarded(p, func(before []byte) {
		if before == nil || k.guard != guarded || witness.Sum(before) == sum {
			k.endIdleTrial()
			return
		}
		k.guard, k.before = awaitingWrite, witness.Sum(before)
	})
}

func (k *check) endIdleTrial() {
	proof := &k.path.proof
	proof.trialAt = k.disk.in.now() + min(time.Microsecond<<min(proof.idleTrials, 20), retryLate)
	proof.idleTrials++
	k.end()
}

func (k *check) writeSucceeded(offset int64, block []byte) {
	if k.guard != awaitingWrite || offset != k.offset {
		return
	}
	written := witness.Sum(block)
	k.startGuard(offset)
	k.readGuarded(k.path, func(after []byte) {
		switch k.anchor = k.disk.anchor(); {
		case after == nil || written == k.before:
			k.endIdleTrial()
		case witness.Sum(after) == written:
			k.end()
			k.path.conclude(proven)
		case k.anchor == nil:
			k.endIdleTrial()
		default:
			k.confirm(offset, 2)
		}
	})
}

func (d *Disk) askWitnesses(p *lunPath) {
	k, writes := d.newCheck(p, nil), d.proof.writes
	k.read(p, d.sampleOffsets(), func(got map[int64][]byte) {
		switch verdict := d.proof.witnesses.Judge(got, d.policy.Sharing == SharingShared); {
		case len(got) == 0 || writes != d.proof.writes:
			k.retry()
		case verdict > witness.Silent, verdict == witness.Silent && (!d.proof.outOfDate || slices.Contains(d.proof.homes, p.s)):
			k.end()
			p.proof.compared = false
			p.conclude(sampled)
		default:
			k.retry()
			p.proof.compared = false
			p.conclude(contradicted)
		}
	})
}

// vetAnchor lets p stand in only if the proven path cannot even read. Otherwise the error is the disk's.
func (d *Disk) vetAnchor(p, anchor *lunPath) {
	k := d.newCheck(p, anchor)
	k.read(anchor, d.sampleOffsets(), func(got map[int64][]byte) {
		if k.end(); len(got) > 0 {
			d.proof.anchorReadAt = d.in.now()
		} else if p.proof.state == sampled && d.needsStandIn(false) {
			d.standIn(p)
		}
	})
}

func (d *Disk) refreshWitnesses(anchor *lunPath) {
	writes := d.proof.writes
	for _, offset := range d.sampleOffsets() {
		anchor.readSample(offset, func(data []byte) {
			if data != nil && writes == d.proof.writes && anchor.disk == d && anchor.anchors() {
				d.proof.witnesses.Saw(offset, data)
				d.noteStage()
			}
		})
	}
}
