package main

// The most that one engine can carry: the initiator alone, over an adapter that does nothing.

import (
	"encoding/binary"
	"errors"
	"time"

	"srpd/initiator"
	sim "srpd/internal/testing/simtarget"
	"srpd/reactor"
	"srpd/transport"
)

func runEngine(o options) error {
	var all []contender
	for _, c := range []struct {
		name    string
		cache   bool
		sharing initiator.Sharing
	}{{"exclusive", true, initiator.SharingExclusive}, {"cache off", false, ""}, {"default", true, ""}} {
		loop, err := reactor.Start()
		if err != nil {
			return err
		}
		fabric := sim.NewFabric(loop)
		var spec initiator.Target
		loop.Call(func() {
			target := fabric.AddTarget(sim.TargetConfig{})
			target.AddLUN(0, sim.LUNConfig{SizeBytes: spanBytes, WriteCache: c.cache})
			spec = target.Spec(0)
		})
		d, err := openDirect(loop, nullDialer{loop, fabric}, spec, initiator.Settings{Sharing: c.sharing})
		if err != nil {
			return err
		}
		defer d.close()
		all = append(all, contender{c.name, func(w workload, length time.Duration) (sample, error) {
			var cpu time.Duration
			loop.Call(func() { cpu = -threadCPU() })
			s, err := d.measure(w, length)
			loop.Call(func() { cpu += threadCPU() })
			s.cpuMicros = cpu.Seconds() * 1e6 / float64(d.finished)
			return s, err
		}})
	}
	races, err := runRounds(o, []workload{smallRead, smallWrite}, all)
	return errors.Join(err, report("One engine, over an adapter that does nothing", o, races))
}

type nullDialer struct {
	loop   *reactor.Loop
	fabric *sim.Fabric
}

func (d nullDialer) Dial(r transport.DialRequest, h transport.Handler) transport.Conn {
	c := &nullConn{Handler: h}
	c.stopPolling = d.loop.AddPoller(c)
	c.Conn = d.fabric.Dial(r, c)
	return c
}

// A nullConn answers reads, writes and flushes at once, and moves no data. The simulator answers the rest.
type nullConn struct {
	transport.Conn
	transport.Handler
	local       []localRegion
	recvs       []transport.Work
	done, spare []transport.Completion
	stopPolling func()
}

type localRegion struct {
	transport.Region
	mem []byte
}

func (c *nullConn) Register(mem []byte, access transport.Access) (transport.Region, error) {
	r, err := c.Conn.Register(mem, access)
	if access == transport.LocalWrite {
		c.local = append(c.local, localRegion{r, mem})
	}
	return r, err
}

func (c *nullConn) bytes(w transport.Work) []byte {
	for _, r := range c.local {
		if r.LKey == w.LKey {
			return r.mem[w.Addr-r.Addr:][:w.Length]
		}
	}
	panic("bench: work outside registered memory")
}

func (c *nullConn) PostRecv(work []transport.Work) (int, error) {
	c.recvs = append(c.recvs, work...)
	return len(work), nil
}

func (c *nullConn) PostSend(work []transport.Work) (int, error) {
	const opCommand, opResponse, responseBytes = 0x02, 0xc1, 36
	for _, w := range work {
		iu, recv := c.bytes(w), c.recvs[len(c.recvs)-1]
		c.recvs = c.recvs[:len(c.recvs)-1]
		if w.Signalled {
			c.done = append(c.done, transport.Completion{ID: w.ID, Opcode: transport.OpSend})
		}
		if iu[0] != opCommand || !sim.Op(iu[32]).IsMedia() {
			w.Signalled = true
			_, recvErr := c.Conn.PostRecv([]transport.Work{recv})
			if _, err := c.Conn.PostSend([]transport.Work{w}); err != nil || recvErr != nil {
				return 0, errors.Join(err, recvErr)
			}
			continue
		}
		response := c.bytes(recv)[:responseBytes]
		clear(response)
		response[0] = opResponse
		binary.BigEndian.PutUint32(response[4:], 1) // Credits.
		copy(response[8:], iu[8:16])
		c.done = append(c.done, transport.Completion{ID: recv.ID, Opcode: transport.OpRecv, Length: responseBytes})
	}
	return len(work), nil
}

func (c *nullConn) Completed(done []transport.Completion) {
	for _, d := range done {
		if d.Opcode == transport.OpRecv {
			c.done = append(c.done, d)
		}
	}
}

// Arm implements reactor.Poller.
func (*nullConn) Arm() {}

// Poll implements reactor.Poller.
func (c *nullConn) Poll() bool {
	c.done, c.spare = c.spare[:0], c.done
	if len(c.spare) > 0 {
		c.Handler.Completed(c.spare)
	}
	return len(c.spare) > 0
}

func (c *nullConn) Close(done func()) {
	c.stopPolling()
	c.Conn.Close(done)
}
