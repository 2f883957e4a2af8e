package channel

const (
	// maxExposedBytes bounds the data of a channel's commands. Linux's target needs a place in its send queue
	// for every few pages, and drops a response when that is full. ib_srp's defaults allow 31 MiB.
	maxExposedBytes = 24 << 20
	// unitExposedBytes is every LUN's due, whatever a stuck one holds.
	unitExposedBytes = 1 << 20
)

// A class is a kind of task, by its claim on the last credits.
type class uint8

const (
	management class = iota
	probing
	ordinary
)

// room says how many tasks of a class could be sent now. The last credit is kept for task
// management, and a few before it for probes.
func (ch *Channel) room(c class) int {
	if !ch.Up() {
		return 0
	}
	credits, slots := ch.credits, min(ch.sends.Free(), ch.queues.Room()-len(ch.batch))
	switch c {
	case management:
		slots--
	case probing:
		credits, slots = credits-1, slots-spareDescriptors/2
	case ordinary:
		credits, slots = credits-1, slots-spareDescriptors
		// A target may hold credits back until they run low, so an idle channel keeps none.
		if keep := min(ch.mostCredits/3, 1+ch.mostCredits/32, maxProbes); ch.inFlight > ch.probes {
			credits -= keep
		} else if credits > 0 {
			credits = max(credits-keep, 1)
		}
	}
	return max(min(credits, slots), 0)
}

// wakeStarved lets the units that went without go first, each in its turn.
func (ch *Channel) wakeStarved() {
	if ch.starved.Len() > 1 {
		ch.starved.PushBack(ch.starved.Pop())
	}
	for ch.starved.Len() > 0 {
		u := ch.starved.Pop()
		u.starved = false
		u.owner.Wake()
	}
}

func (ch *Channel) addCredits(delta int32) {
	ch.credits = max(min(ch.credits+int(delta), maxCredits), -maxCredits)
	ch.mostCredits = max(ch.mostCredits, ch.credits)
}

// Room says how many more commands could be sent to a unit now.
func (ch *Channel) Room(u *Unit) int {
	if ch.exposedBytes >= maxExposedBytes && u.exposedBytes >= unitExposedBytes {
		return 0
	}
	return ch.room(ordinary)
}

// AwaitRoom has the unit woken when there may be more.
func (ch *Channel) AwaitRoom(u *Unit) {
	if !u.starved {
		u.starved = true
		ch.starved.PushBack(u)
	}
}
