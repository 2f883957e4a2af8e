package initiator_test

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
)

// A script is a hostile target's decisions. It starts again when it runs out, so the target never relents.
type script struct {
	bytes  []byte
	at     int
	events int // Senses given. Each is owed an inspection of every LUN, but no more.
}

func (s *script) next() byte {
	s.at++
	return s.bytes[(s.at-1)%len(s.bytes)]
}

func (s *script) mangle(b []byte) []byte {
	switch how, at := s.next(), int(s.next()); {
	case how%8 == 0:
		return b[:at%(len(b)+1)]
	case how%8 == 1:
		for range at * int(how) / 8 {
			b = append(b, s.next())
		}
	case len(b) > 0:
		at %= min(len(b), 64)
		for i := at; i < min(at+1+int(how/64), len(b)); i++ {
			b[i] = s.next()
		}
	}
	return b
}

func (s *script) sense() sim.Sense {
	s.events++
	codes := []sim.Sense{
		sim.SensePowerOn, sim.SenseLUNsChanged, sim.SenseAccessChanged, sim.SenseNoLUN, sim.SenseBadField,
		sim.SenseNeedsStart, {Key: s.next() % 16, ASC: s.next(), ASCQ: s.next(), Deferred: s.next() > 200},
	}
	return codes[int(s.next())%len(codes)]
}

func (s *script) fault(c sim.Command) (f sim.Fault) {
	switch s.next() {
	case 0, 1, 2, 3:
		f.Response = s.mangle
	case 4, 5, 6, 7, 8, 9:
		f.Data = s.mangle
	case 10, 11, 12:
		f.Sense = s.sense()
	case 13:
		f.Status = sim.Status(s.next())
	case 14:
		f.Drop = true
	case 15:
		f.Repeat, f.ShortBytes = true, int(s.next())
	case 16:
		c.Port.Notify(c.LUN, s.sense())
	case 17, 18:
		// A message of its own, with a tag near to those in flight and any number of credits.
		iu := make([]byte, 40)
		iu[0], iu[4], iu[7], iu[18], iu[35] = []byte{0xc1, 0xc1, 0x80, 0x81, 0x82}[s.next()%5], s.next()&0xc0, s.next(), s.next(), 4
		binary.BigEndian.PutUint64(iu[8:], c.Tag+uint64(s.next()%8)-4)
		for range 1 << (s.next() % 9) {
			c.Port.Inject(iu)
		}
	}
	return f
}

// faceHostileTarget checks that every request ends, that srpd neither spins nor grows, and that
// everything comes back. What the requests return is the target's to decide.
func faceHostileTarget(t *testing.T, decisions []byte) {
	const hold = 2 * time.Second
	s := &script{bytes: decisions}
	clock := sim.NewClock()
	fabric := sim.NewFabric(clock)
	target := fabric.AddTarget(sim.TargetConfig{Ports: 2, ALUA: true, Credits: 16})
	in := initiator.New(clock, fabric, initiator.Options{PoolBytes: 4 * mib})
	for i := range 2 {
		target.AddLUN(initiator.LUN(i), sim.LUNConfig{SizeBytes: 64 * kib, WriteCache: true, Thin: true})
		target.Port(i).Latency = 200 * time.Microsecond
		in.Connect(target.Spec(i), initiator.Settings{Hold: hold, CommandTimeout: 300 * ms})
	}
	if s.next()%4 > 0 {
		clock.Run(100 * ms) // It behaves until it has been trusted.
	}
	commands := 0
	target.Intercept = func(c sim.Command) sim.Fault { commands++; return s.fault(c) }
	target.MangleLogin = func(b []byte) []byte {
		if s.next() < 32 {
			return s.mangle(b)
		}
		return b
	}

	for range 3 {
		clock.Run(300 * ms)
		var all []*io
		for _, d := range in.Disks() {
			for op := range initiator.OpZero + 1 {
				all = append(all, start(d, op, int64(s.next()%4)*4*kib, 16*kib, 1, s.next() < 64))
			}
		}
		if !clock.RunUntil(5*hold, func() bool { return !slices.ContainsFunc(all, func(r *io) bool { return !r.done }) }) {
			t.Fatal("a request outlived the hold time and every timeout")
		}
	}
	// Two paths that did nothing but ask would send 10 commands a millisecond.
	if limit := 5000 + int(clock.Now()/ms) + 20*s.events; commands > limit || fabric.Dials() > 10+int(clock.Now()/(100*ms)) {
		t.Errorf("%d commands and %d dials in %v", commands, fabric.Dials(), clock.Now())
	}
	// Recovery may overdraw a chunk for each disk.
	if _, pool := in.Outstanding(); pool > int64(4+len(in.Disks()))*mib {
		t.Errorf("%d bytes are borrowed", pool)
	}
	closed := false
	in.Close(func() { closed = true })
	clock.Run(time.Second)
	if pages, pool := in.Outstanding(); !closed || pages != 0 || pool != 0 || fabric.Conns() != 0 {
		t.Errorf("closed %v, with %d pages, %d bytes and %d connections out", closed, pages, pool, fabric.Conns())
	}
}

func FuzzHostileTarget(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 1))
	for i := range 300 {
		// Short scripts repeat one trick, and small bytes choose tricks more often.
		decisions := make([]byte, 1+random.IntN(4<<(i%8)))
		for j := range decisions {
			decisions[j] = byte(random.IntN(32 << (i % 4)))
		}
		f.Add(decisions)
	}
	f.Fuzz(func(t *testing.T, decisions []byte) {
		if len(decisions) > 0 {
			faceHostileTarget(t, decisions)
		}
	})
}
