package engine

// A front loop costs a request two more wake-ups, so clients leave the engine's loop only when their
// socket calls crowd it, and return once there is room.

import "slices"

// Clients leave the engine's loop when their socket calls take more than crowded of the time that its
// other work leaves, until that is down to roomy.
const (
	crowded = 0.25
	roomy   = crowded / 2
	minRoom = 0.05
)

// These are shares of one processor, spent in socket calls.
const (
	// A client below quiet is not worth a front loop, however many others there are.
	quiet = 0.002
	// A front above overworked gives a client to another, if that lowers the greater load by minGain.
	overworked = 0.5
	minGain    = 0.1
)

// maxThreads bounds Options.Threads.
const maxThreads = 64

// A load is a client's work in the last period.
type load struct {
	loop   int // 0 is the engine's.
	share  float64
	serial bool
}

// A placement is the loads on all loops.
type placement struct {
	clients []*placedClient
	totals  []float64 // By loop.
	room    float64   // What the engine's loop has for socket calls.
}

// place sets each client's loop, given the share of the period for which the engine's was busy. There
// must be at least two loops.
func place(clients []*placedClient, loops int, engineBusy float64) {
	var totals [maxThreads]float64
	p := placement{clients: clients, totals: totals[:loops]}
	for _, s := range clients {
		p.totals[s.loop] += s.share
	}
	p.room = max(1-max(engineBusy-p.totals[0], 0), minRoom)
	p.takeBack()
	if p.totals[0]/p.room > crowded {
		p.sendOut()
	}
	p.balance()
}

func (p placement) move(s *placedClient, to int) {
	p.totals[s.loop] -= s.share
	p.totals[to] += s.share
	s.loop = to
}

// crowding is the load that the engine's loop would have with s on it, as far as that delays s. A
// serial client never waits behind itself.
func (p placement) crowding(s *placedClient) float64 {
	others := p.totals[0]
	if s.loop == 0 {
		others -= s.share
	}
	if s.serial {
		return others / p.room
	}
	return (others + s.share) / p.room
}

func (p placement) takeBack() {
	for _, s := range p.clients {
		if s.loop != 0 && (s.share < quiet/2 || p.crowding(s) < roomy/2) {
			p.move(s, 0)
		}
	}
}

func (p placement) sendOut() {
	for {
		var heaviest *placedClient
		for _, s := range p.clients {
			if s.loop == 0 && s.share >= quiet && p.crowding(s) > roomy && (heaviest == nil || s.share > heaviest.share) {
				heaviest = s
			}
		}
		if heaviest == nil {
			return
		}
		p.move(heaviest, p.frontWith(slices.Min))
	}
}

// balance moves one client at most, since the others' shares will change with it.
func (p placement) balance() {
	from, to := p.frontWith(slices.Max), p.frontWith(slices.Min)
	if p.totals[from] < overworked {
		return
	}
	var best *placedClient
	bestGain := minGain
	for _, s := range p.clients {
		if gain := min(s.share, p.totals[from]-p.totals[to]-s.share); s.loop == from && gain >= bestGain {
			best, bestGain = s, gain
		}
	}
	if best != nil {
		p.move(best, to)
	}
}

func (p placement) frontWith(extreme func([]float64) float64) int {
	return 1 + slices.Index(p.totals[1:], extreme(p.totals[1:]))
}
