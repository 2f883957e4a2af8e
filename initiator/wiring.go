package initiator

import (
	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/identity"
	"srpd/initiator/internal/path"
	"srpd/initiator/internal/scsi"
)

// wiring is the disk as its parts see it. Each declares the interface that it needs, and each method
// here only passes a question or an event on to the parts that it concerns.
type wiring struct{ d *Disk }

// For the paths.

func (w wiring) HasName(p *path.Path) bool      { return w.d.member.HasName(p) }
func (w wiring) NameChange(p *path.Path) string { return w.d.member.NameChange(p) }
func (w wiring) Veto(p *path.Path) path.Veto    { return w.d.member.Veto(p) }
func (w wiring) Vetting(p *path.Path) bool      { return w.d.member.Vetting(p) }
func (w wiring) ResetDue() bool                 { return w.d.store.Fence.AtOnce() }
func (w wiring) Inspected(*path.Path)           { w.d.member.VetPaths() }
func (w wiring) ChannelLost(p *path.Path)       { w.d.store.Fence.ChannelLost(p) }
func (w wiring) ResponseLost(p *path.Path)      { w.d.store.CacheMayBeLost(p) }
func (w wiring) CacheCameOn()                   { w.d.store.CacheCameOn() }
func (w wiring) Grew()                          { w.d.member.Samples().Resize(w.d.g.Info.SizeBytes) }

func (w wiring) Admits(p *path.Path) bool {
	return w.d.store.Linked(p) && w.d.member.Veto(p) == path.Vetted && w.d.keys.Admits(p)
}

func (w wiring) InDemand() bool {
	return w.d.queue.InDemand() || w.d.store.Keeping() || w.d.keys.CallsWait()
}

func (w wiring) Holding() bool {
	_, holding := w.d.queue.HeldFor()
	return holding
}

func (w wiring) Interrupted(p *path.Path) {
	w.d.store.Interrupted(p)
	w.d.member.Unvet(p)
	w.d.keys.Recheck(p)
}

func (w wiring) Sense(p *path.Path, sense scsi.Sense) {
	w.d.keys.Sense(p, sense)
	w.d.store.Sense(p, sense)
}

// For the queue.

func (w wiring) HoldReason() string { return w.d.holdReason() }
func (w wiring) HoldEnded()         { w.d.store.DropKept("an outage outlasted the hold time") }

func (w wiring) Overwriting(start, end int64, data bool) {
	w.d.member.Samples().Overwrite(start, end, data)
}

func (w wiring) FreeQuarantine(memory *buffers.Account) {
	for _, s := range w.d.in.set.All() {
		if s.Up() && s.Channels().Quarantines(memory) {
			s.Renew()
		}
	}
}

// For the store.

func (w wiring) inUse() (inUse, known bool) {
	use := w.d.member.Users()
	return use == identity.Used, use != identity.UseUnknown
}

// For identity.

func (w wiring) Unstored(start, end int64) bool { return w.d.store.Unstored(start, end) }
func (w wiring) CacheSuspect() bool             { return w.d.store.Suspect() }
func (w wiring) Keeping() bool                  { return w.d.store.Keeping() }
func (w wiring) WantsUse() bool                 { return w.d.store.Saved() }
func (w wiring) Held() bool                     { return w.d.queue.Held() }
func (w wiring) AskInUse(answer func(bool))     { w.d.in.opts.InUse(w.d, answer) }
func (w wiring) Vetted()                        { w.d.store.LinkPaths() }

func (w wiring) Gone() {
	if w.Holding() && w.d.queue.Len() == 0 {
		w.d.queue.EndHold(ErrGone)
	}
}

// For reservations.

func (w wiring) RefuseWrites(err error) { w.d.store.RefuseWrites(err) }
func (w wiring) PendingMemory() []byte  { return w.d.store.KeyMemory() }
func (w wiring) Writing() bool          { return w.d.queue.Writing() }

// For holes.

func (w wiring) WritesSent() uint64 { return w.d.queue.WritesSent() }

func (w wiring) Quiet() bool {
	d := w.d
	return !d.g.Closed && !d.queue.Held() && d.store.AllStored() && !d.queue.Writing() && !d.queue.HasWrites()
}
