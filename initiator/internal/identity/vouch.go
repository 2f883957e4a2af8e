package identity

// A Presence says what a session offers of a disk, at another number than that of the LUN in question.
type Presence uint8

// The presences.
const (
	Absent  Presence = iota // The disk has no path on the session.
	Present                 // It has one, and two LUNs of one session are never merged.
	Gone                    // It had one, which is now missing or is another disk.
	Unsure                  // A path of the disk has yet to say.
)

// A Use says whether anything depends on a disk's data being what it was.
type Use uint8

// The uses.
const (
	UseUnknown Use = iota
	// Unused: nobody has the device open, no write is kept and no path works.
	Unused
	Used
)

// A Namesake is an open disk that has the name of a LUN.
type Namesake struct {
	OnSession Presence
	// Recorded says that the LUN was this disk before, and Excluded that it was another of the name.
	Recorded, Excluded bool
	// SamePlace says that a known path has the LUN's I/O controller and number.
	SamePlace bool
	// SameTarget says that the operator has listed a known path and the LUN's under one target name.
	SameTarget bool
	// LeftController says that the disk has been on the LUN's controller, and is not there now.
	LeftController bool
	Use            Use
}

// A Claim is a LUN that is no disk's path yet.
type Claim struct {
	VendorNAA bool
	// Recorded says that it has been a disk of its own, and WasUnconfirmed that nothing vouched for it once.
	Recorded, WasUnconfirmed bool
	// HasTwin says that its target is known to offer another LUN of the same name.
	HasTwin   bool
	Namesakes []Namesake
}

// A Verdict says what becomes of a LUN.
type Verdict uint8

// The verdicts.
const (
	NewDisk Verdict = iota
	Join
	// Wait is for a fact that is on its way.
	Wait
	// Unconfirmed waits for the operator. The LUN may be a clone, or the other head of a pair.
	Unconfirmed
)

// Decide returns the verdict, and for Join the index of the namesake.
func (c Claim) Decide() (Verdict, int) {
	place := -1
	for i, d := range c.Namesakes {
		switch {
		case d.Excluded, d.OnSession == Present:
		case d.OnSession == Unsure:
			return Wait, 0
		case d.Recorded:
			return Join, i
		case d.SamePlace && place < 0:
			place = i
		}
	}
	switch {
	case place >= 0:
		return Join, place
	case c.Recorded && !c.recordedIsOpen(), len(c.Namesakes) == 0 && !c.WasUnconfirmed:
		return NewDisk, 0
	case len(c.Namesakes) != 1 || c.HasTwin || c.Recorded:
		return Unconfirmed, 0
	}
	switch d := c.Namesakes[0]; {
	case d.OnSession == Present:
	case c.VendorNAA, d.SameTarget && d.OnSession == Absent:
		return Join, 0
	case !d.LeftController || c.WasUnconfirmed:
	case d.Use == Unused:
		return Join, 0
	case d.Use == UseUnknown:
		return Wait, 0
	}
	return Unconfirmed, 0
}

func (c Claim) recordedIsOpen() bool {
	for _, d := range c.Namesakes {
		if d.Recorded {
			return true
		}
	}
	return false
}
