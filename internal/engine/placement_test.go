package engine

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func seatsOf(loads []load) (clients []*placedClient) {
	for _, l := range loads {
		clients = append(clients, &placedClient{load: l})
	}
	return clients
}

func loopsOf(clients []*placedClient) (loops []int) {
	for _, s := range clients {
		loops = append(loops, s.loop)
	}
	return loops
}

func TestPlacement(t *testing.T) {
	const serial = true
	for name, c := range map[string]struct {
		loads []load
		want  []int
	}{
		"light clients stay":                 {[]load{{0, 0.1, false}, {0, 0.1, false}}, []int{0, 0}},
		"a busy one leaves":                  {[]load{{0, 0.6, false}, {0, 0.05, false}, {0, 0, false}}, []int{1, 0, 0}},
		"busy ones are spread":               {[]load{{0, 0.2, false}, {0, 0.3, false}, {0, 0.15, false}}, []int{2, 1, 2}},
		"a lone serial one stays":            {[]load{{0, 0.6, serial}}, []int{0}},
		"serial ones that crowd each other":  {[]load{{0, 0.4, serial}, {0, 0.3, serial}}, []int{1, 0}},
		"a quiet one returns, even to a jam": {[]load{{1, 0, false}, {0, 0.6, serial}}, []int{0, 0}},
		"one that turns serial returns":      {[]load{{1, 0.5, serial}}, []int{0}},
		"one that has slowed a little stays": {[]load{{1, 0.1, false}}, []int{1}},
		"an overworked front sheds one":      {[]load{{1, 0.5, false}, {1, 0.3, false}, {2, 0.1, false}}, []int{1, 2, 2}},
		"but not to swap the overwork":       {[]load{{1, 0.9, false}}, []int{1}},
	} {
		clients := seatsOf(c.loads)
		if place(clients, 3, 0); !slices.Equal(loopsOf(clients), c.want) {
			t.Errorf("%s: placed on %v, want %v", name, loopsOf(clients), c.want)
		}
	}
}

func TestManyLightClientsLeaveToo(t *testing.T) {
	clients := seatsOf(slices.Repeat([]load{{share: 0.01}}, 80))
	place(clients, 3, 0)
	var counts [3]int
	for _, s := range clients {
		counts[s.loop]++
	}
	if counts != [3]int{12, 34, 34} {
		t.Errorf("the loops have %v clients", counts)
	}
}

func TestLightClientsLeaveAnEngineThatIsBusyWithOtherWork(t *testing.T) {
	clients := seatsOf([]load{{0, 0.05, false}, {0, 0.05, false}, {0, 0, false}})
	for range 2 {
		if place(clients, 3, 0.9); !slices.Equal(loopsOf(clients), []int{1, 2, 0}) {
			t.Fatalf("placed on %v", loopsOf(clients))
		}
	}
}

func TestSteadyLoadsComeToRest(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		loops := 2 + random.IntN(4)
		var loads []load
		for range 1 + random.IntN(12) {
			loads = append(loads, load{random.IntN(loops), random.Float64() / float64(int(1)<<random.IntN(10)), random.IntN(3) == 0})
		}
		clients := seatsOf(loads)
		for range 2 * len(clients) {
			place(clients, loops, 0)
		}
		before := loopsOf(clients)
		if place(clients, loops, 0); !slices.Equal(loopsOf(clients), before) {
			t.Fatalf("seed %d: %v still moves from %v to %v", seed, loads, before, loopsOf(clients))
		}
	}
}

func TestDefaultThreads(t *testing.T) {
	for processors, want := range map[int]int{1: 1, 3: 1, 4: 3, 8: 5, 128: 8} {
		if got := defaultThreads(processors); got != want {
			t.Errorf("%d threads for %d processors, want %d", got, processors, want)
		}
	}
}
