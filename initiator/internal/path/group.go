package path

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"time"

	"srpd/initiator/internal/buffers"
	"srpd/initiator/internal/env"
	"srpd/initiator/internal/policy"
	"srpd/initiator/internal/scsi"
	"srpd/initiator/internal/step"
)

const (
	// minSegmentBytes keeps a target with a tiny transfer limit from splitting a request into
	// thousands of commands at once. A command then takes several rounds.
	minSegmentBytes = 64 << 10
	// OtherPathWait is how long anything waits for a path that is being checked.
	OtherPathWait = 1500 * time.Millisecond
)

// A Phase is a state of a disk's recovery. Outside Serving, no request's command is sent on any path.
type Phase uint8

// The phases. The disk moves between them.
const (
	Serving Phase = iota
	Settling
	Fencing
	Replaying
)

// A Veto is what a path's data says about its name.
type Veto uint8

// The findings.
const (
	Unvetted Veto = iota
	Vetted
	Differing // It is not yet known whether that matters.
	Vetoed
)

// An Owner is the disk of a group.
type Owner interface {
	// HasName reports whether the LUN has the disk's name, and NameChange says why not.
	HasName(*Path) bool
	NameChange(*Path) string
	Veto(*Path) Veto
	// Vetting reports whether a login should wait for the veto's outcome.
	Vetting(*Path) bool
	// Admits reports whether every part of the disk lets a path that is up carry I/O.
	Admits(*Path) bool
	// Holding reports whether I/O has been waiting since the last tick, and ResetDue whether a LUN RESET is coming.
	Holding() bool
	ResetDue() bool
	// InDemand reports whether somebody wants I/O of the disk.
	InDemand() bool

	// Inspected says that the path is up, and Interrupted that it has not been so throughout.
	Inspected(*Path)
	Interrupted(*Path)
	ChannelLost(*Path)
	Sense(*Path, scsi.Sense)
	// ResponseLost says that a command was given up. Its response may have carried a unit attention.
	ResponseLost(*Path)
	CacheCameOn()
	Grew()
}

// A Group is the paths of one disk, and what follows from them. Every part of the disk reads its
// fields, and none changes them.
type Group struct {
	*env.Env
	Paths  []*Path
	Info   Info
	Policy policy.Policy
	// Conflicts lists the settings in force that some of its sessions ask to be otherwise.
	Conflicts string
	// SegmentBytes is the most that one command of a read or a write carries.
	SegmentBytes int64
	Phase        Phase
	Closed       bool
	// Changed tells the caller that the disk has changed state.
	Changed step.Step

	owner      Owner
	log        func(env.Level, string)
	work       step.Step
	served     bool // Some path has been up.
	protected  bool // As the target last said.
	turn       int  // Rotates the choice among equal paths.
	complaints complaints
}

// NewGroup returns one with no paths. Wake has it call step.
func NewGroup(e *env.Env, info Info, initial policy.Policy, owner Owner, step func(), log func(env.Level, string)) *Group {
	g := &Group{Env: e, Info: info, Policy: initial, SegmentBytes: buffers.ChunkBytes, owner: owner, log: log, protected: info.ReadOnly}
	g.work.Bind(e.Sched, step)
	g.Changed.Bind(e.Sched, func() {
		if e.DiskChanged != nil {
			e.DiskChanged(info.ID)
		}
	})
	return g
}

// Wake has the disk take a step later in this turn.
func (g *Group) Wake() { g.work.Soon() }

// Bind gives the disk a path that has none.
func (g *Group) Bind(p *Path) {
	p.group = g
	p.Unit.PauseQueries(g.Phase == Fencing)
	g.Paths = append(slices.Clone(g.Paths), p)
	g.Refresh()
	p.Changed()
}

// Close lets the paths go. The LUN may still be there, and is then found as a new disk.
func (g *Group) Close() {
	g.Closed = true
	g.Changed.Soon()
	for _, p := range g.Paths {
		p.Unbind()
		p.InspectSoon()
	}
	g.Wake()
}

// SetPhase keeps queries back during a reset, which might swallow them.
func (g *Group) SetPhase(next Phase) {
	g.Phase = next
	if next == Serving {
		g.Changed.Soon()
	}
	for _, p := range g.Paths {
		p.Unit.PauseQueries(next == Fencing)
	}
	g.Wake()
}

// Any reports whether some path matches.
func (g *Group) Any(match func(*Path) bool) bool { return slices.ContainsFunc(g.Paths, match) }

// First returns the oldest path that matches, or nil.
func (g *Group) First(match func(*Path) bool) *Path {
	if i := slices.IndexFunc(g.Paths, match); i >= 0 {
		return g.Paths[i]
	}
	return nil
}

// Best returns the oldest path of the best rank among those that match, or nil.
func (g *Group) Best(match func(*Path) bool) (best *Path) {
	for _, p := range g.Paths {
		if match(p) && (best == nil || p.Rank() < best.Rank()) {
			best = p
		}
	}
	return best
}

// Pick chooses among the best paths that match one that takes a command now. If it finds none, it has
// arranged for the disk to be woken.
func (g *Group) Pick(match func(*Path) bool) *Path {
	first := g.Best(match)
	if first == nil || len(g.Paths) == 1 || g.Policy.Paths == policy.Failover {
		if first != nil && first.TakesCommand() {
			return first
		}
		return nil
	}
	var best *Path
	g.turn++
	for i := range g.Paths {
		p := g.Paths[(g.turn+i)%len(g.Paths)]
		if match(p) && p.Rank() == first.Rank() &&
			(best == nil || p.Session.Channels().InFlight() < best.Session.Channels().InFlight()) && p.TakesCommand() {
			best = p
		}
	}
	return best
}

// StalledPath is the last resort: a target that will not abort a command may yet end it for a reset.
func (g *Group) StalledPath() *Path {
	return g.First(func(p *Path) bool {
		return p.state == Up && p.Vetted() && !p.Session.Stopping() && p.Unit.Stalled() && p.TakesCommand()
	})
}

// InspectAll takes a fresh look on every path but one, without stopping I/O.
func (g *Group) InspectAll(except *Path) {
	for _, p := range g.Paths {
		if p != except {
			p.InspectSoon()
		}
	}
}

// Tick asks often after the paths that take no I/O, if the disk has no other.
func (g *Group) Tick(now time.Duration) {
	g.logComplaints(now)
	if !g.owner.Holding() || g.Any((*Path).Usable) {
		return
	}
	for _, p := range g.Paths {
		switch {
		case p.state == NotReady && p.inspectAt > now+env.RetryLate:
			p.InspectSoon()
		case p.state == Refused && p.standing == Candidate && now-p.seenAt >= env.RetryLate:
			p.Freshen()
		}
	}
}

// Refresh derives the disk's settings and description from its paths.
func (g *Group) Refresh() {
	g.Wake()
	if len(g.Paths) > 0 {
		g.refreshPolicy()
		g.refreshInfo()
	}
}

func (g *Group) refreshPolicy() {
	asked := func(p *Path) policy.Policy { return p.Session.Settings().PolicyFor(p.LUN, g.Info.WWID) }
	g.Policy = asked(g.Paths[0])
	for _, p := range g.Paths[1:] {
		g.Policy = g.Policy.Safer(asked(p))
	}
	var overruled []string
	for _, p := range g.Paths {
		overruled = append(overruled, g.Policy.Overruled(asked(p))...)
	}
	slices.Sort(overruled)
	if conflicts := strings.Join(slices.Compact(overruled), ", "); conflicts != g.Conflicts {
		g.Conflicts = conflicts
		if conflicts != "" {
			g.Logf(env.Warn, "its targets' settings disagree, so the safer ones hold: %s", conflicts)
		}
		g.Changed.Soon()
	}
}

func (g *Group) refreshInfo() {
	info, size, transfer := g.Info, int64(0), int64(buffers.ChunkBytes)
	var protected, cached, trims bool
	for _, p := range g.Paths {
		if !p.Live() || p.info.Capacity.Bytes == 0 || !p.Vetted() || !g.owner.HasName(p) {
			continue
		}
		if size == 0 || p.info.Capacity.Bytes < size {
			size = p.info.Capacity.Bytes
		}
		transfer = min(transfer, p.TransferBytes())
		protected = protected || p.info.Mode.ReadOnly
		cached = cached || p.mayCache()
		trims = trims || p.Trims()
		info.Rotational, info.Geometry = p.info.Rotational, geometryOf(&p.info)
	}
	if size > 0 {
		if cached && !info.WriteCache {
			g.owner.CacheCameOn()
		}
		g.protected, info.WriteCache, info.CanTrim = protected, cached, trims
		g.SegmentBytes = max(int64(1)<<(bits.Len64(uint64(transfer))-1), minSegmentBytes)
	}
	info.ReadOnly = g.protected || g.Policy.ReadOnly
	if size > info.SizeBytes && !g.Any(func(p *Path) bool { return p.state == Checking }) {
		g.Logf(env.Info, "grew from %d to %d bytes", info.SizeBytes, size)
		info.SizeBytes = size
		defer g.owner.Grew()
	}
	if info != g.Info {
		g.Info = info
		g.Changed.Soon()
	}
}

// Disagreement says why a LUN cannot be this disk whatever its name, or "" if it can.
func (g *Group) Disagreement(c scsi.Capacity) string {
	switch {
	case c.BlockBytes != g.Info.BlockBytes:
		return fmt.Sprintf("the LUN has blocks of %d bytes, but the disk has blocks of %d", c.BlockBytes, g.Info.BlockBytes)
	case c.Bytes < g.Info.SizeBytes:
		return fmt.Sprintf("the LUN has %d bytes, but the disk has %d", c.Bytes, g.Info.SizeBytes)
	}
	return ""
}

// HoldsBlocks reports whether a range is whole blocks of the disk.
func (g *Group) HoldsBlocks(offset, length int64) bool {
	return length > 0 && offset >= 0 && offset <= g.Info.SizeBytes-length && (offset|length)&int64(g.Info.BlockBytes-1) == 0
}
