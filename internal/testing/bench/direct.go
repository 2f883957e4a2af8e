package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"srpd/initiator"
	"srpd/reactor"
	"srpd/transport"
)

// A direct drives the initiator with no NBD, no copy and no other process: the most that srpd could do.
type direct struct {
	loop   *reactor.Loop
	engine *initiator.Initiator
	disk   *initiator.Disk
	port   string
	lun    initiator.LUN

	work     workload
	until    time.Duration
	running  int
	finished int
	err      error
	ended    chan struct{}
}

// openDirect takes the loop over.
func openDirect(loop *reactor.Loop, dialer transport.Dialer, t initiator.Target, settings initiator.Settings) (*direct, error) {
	d := &direct{loop: loop, engine: initiator.New(loop, dialer, initiator.Options{})}
	session, disks, err := d.engine.Open(context.Background(), t, settings)
	if err == nil && len(disks) == 0 {
		err = errors.New("the target has no LUN")
	}
	if err != nil {
		d.close()
		return nil, err
	}
	d.disk = disks[0]
	loop.Call(func() { d.port, d.lun = session.Status().Local.Port.String(), d.disk.Status().Paths[0].LUN })
	return d, nil
}

func (d *direct) close() {
	closed := make(chan struct{})
	d.loop.Post(func() { d.engine.Close(func() { close(closed) }) })
	<-closed
	d.loop.Close()
}

func (d *direct) measure(w workload, length time.Duration) (sample, error) {
	d.ended = make(chan struct{})
	began := time.Now()
	d.loop.Post(func() {
		d.work, d.until, d.running, d.finished = w, d.loop.Now()+length, w.depth, 0
		for range w.depth {
			l := &lane{direct: d}
			l.request = d.disk.NewRequest(l)
			l.next()
		}
	})
	<-d.ended
	s := sample{iops: float64(d.finished) / time.Since(began).Seconds()}
	if w.write && d.err == nil {
		return s, d.disk.Sync()
	}
	return s, d.err
}

// A lane keeps one request in flight.
type lane struct {
	*direct
	request *initiator.Request
}

func (l *lane) next() {
	if l.err == nil && l.loop.Now() < l.until {
		var ready bool
		op, size := initiator.OpRead, int64(l.work.bytes)
		if l.work.write {
			op = initiator.OpWrite
		}
		if ready, l.err = l.request.Begin(op, rand.Int64N(spanBytes/size)*size, size, false); ready {
			l.Ready()
		}
		if l.err == nil {
			return
		}
	}
	if l.running--; l.running == 0 {
		close(l.ended)
	}
}

func (l *lane) Ready() { l.request.Start() }

func (l *lane) Done(err error) {
	l.request.Release()
	l.finished++
	l.err = errors.Join(l.err, err)
	l.next()
}
