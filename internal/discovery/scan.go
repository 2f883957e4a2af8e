package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/subnet"
)

// ErrNoInfiniBand means that there is no subnet to scan.
var ErrNoInfiniBand = errors.New("no InfiniBand port")

const loginByAddress = "RoCE and iWARP have no discovery, so log in by address: " +
	"srpd login id_ext=GUID,ioc_guid=GUID,dest=ADDRESS:PORT"

// parseDevice reads "mlx5_0", "mlx5_0:1", "mlx5_0/1", or a umad file as ibsrpdm takes it.
func parseDevice(sysfs ports.Sysfs, device string) (transport.PortName, error) {
	name, number, numbered := strings.Cut(strings.Replace(device, "/", ":", 1), ":")
	if umad, ok := strings.CutPrefix(device, "/dev/infiniband/"); ok {
		dir := filepath.Join(string(sysfs), "class/infiniband_mad", filepath.Base(umad))
		if name, number = attribute(dir, "ibdev"), attribute(dir, "port"); name == "" {
			return transport.PortName{}, fmt.Errorf("%q belongs to no port; is ib_umad loaded?", device)
		}
	}
	n, err := strconv.ParseUint(number, 10, 8)
	if numbered && (err != nil || n == 0 || name == "") {
		return transport.PortName{}, fmt.Errorf("%q is not a device such as mlx5_0 or mlx5_0:1", device)
	}
	return transport.PortName{Device: name, Number: int(n)}, nil
}

// ChoosePorts returns the InfiniBand ports of a device, or with a number, or both; "" and 0 stand
// for any. It never returns none.
func ChoosePorts(sysfs ports.Sysfs, device string, number int) ([]ports.Port, error) {
	want, err := parseDevice(sysfs, device)
	if err != nil {
		return nil, err
	}
	if want.Number = cmp.Or(want.Number, number); number != 0 && number != want.Number {
		return nil, fmt.Errorf("%q is port %d, not port %d", device, want.Number, number)
	}
	var chosen []ports.Port
	var all, ethernet []string
	for _, p := range sysfs.List() {
		all = append(all, p.Port.String())
		switch {
		case want.Device != "" && want.Device != p.Port.Device, want.Number != 0 && want.Number != p.Port.Number:
		case p.InfiniBand:
			chosen = append(chosen, p)
		default:
			ethernet = append(ethernet, p.Port.String())
		}
	}
	switch {
	case len(chosen) > 0:
		return chosen, nil
	case len(all) == 0:
		return nil, fmt.Errorf("%w: this host has no RDMA device. %s", ErrNoInfiniBand, loginByAddress)
	case len(ethernet) > 0:
		return nil, fmt.Errorf("%w, only Ethernet (%s). %s", ErrNoInfiniBand, strings.Join(ethernet, ", "), loginByAddress)
	}
	return nil, fmt.Errorf("no such port; this host has %s", strings.Join(all, ", "))
}

// A Scan is one look at the subnets of some local ports. Its callbacks all run on the goroutine
// that calls Run.
type Scan struct {
	Sysfs   ports.Sysfs
	Ports   []ports.Port
	Timeout time.Duration // For each request; zero means DefaultTimeout.

	// Remote hears of every port that offers device management: by local port, then in the subnet
	// administrator's order. Those that are slow to answer are left for last.
	Remote func(*Remote)
	// Failed hears of a local port that could not be scanned, or not to the end.
	Failed func(local ports.Port, err error)
	// Settled is called once, when only the slow ones are left.
	Settled func()

	asked, finished atomic.Int64
}

// Progress counts remote ports. Any goroutine may call it.
func (s *Scan) Progress() (finished, total int) {
	return int(s.finished.Load()), int(s.asked.Load())
}

// A portScan is one local port's share of a Scan.
type portScan struct {
	local  ports.Port
	listed chan struct{} // Closed once probes is set.
	probes []*probe
	ended  chan struct{} // Closed once err is set.
	err    error
}

// Run scans all the local ports at once. It fails only if ctx ends.
func (s *Scan) Run(ctx context.Context) error {
	var scans []*portScan
	for _, local := range s.Ports {
		ps := &portScan{local: local, listed: make(chan struct{}), ended: make(chan struct{})}
		scans = append(scans, ps)
		go func() {
			ps.err = s.scanPort(ctx, ps)
			close(ps.ended)
		}()
	}

	// A port whose subnet manager is slow must not hold up the next one either.
	impatient, cancel := context.WithTimeout(ctx, 2*patience)
	defer cancel()
	late := make(chan *probe)
	var waiting sync.WaitGroup
	leaveForLast := func(p *probe) { waiting.Go(func() { <-p.done; late <- p }) }
	for _, ps := range scans {
		if !closedBefore(ps.listed, impatient.Done()) && len(scans) > 1 {
			waiting.Go(func() {
				<-ps.listed
				for _, p := range ps.probes {
					leaveForLast(p)
				}
			})
			continue
		}
		<-ps.listed
		for _, p := range ps.probes {
			if <-p.settled; p.isDone() {
				s.report(p)
			} else {
				leaveForLast(p)
			}
		}
	}
	s.Settled()

	go func() { waiting.Wait(); close(late) }()
	for p := range late {
		s.report(p)
	}
	for _, ps := range scans {
		if <-ps.ended; ps.err != nil && ctx.Err() == nil {
			s.Failed(ps.local, ps.err)
		}
	}
	return ctx.Err()
}

func (s *Scan) report(p *probe) {
	if p.result.LID != 0 { // Otherwise its sweep failed.
		s.Remote(&p.result)
	}
	p.result = Remote{}
}

func closedBefore(c, limit <-chan struct{}) bool {
	select {
	case <-c:
	case <-limit:
	}
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (s *Scan) scanPort(ctx context.Context, ps *portScan) error {
	listed := sync.OnceFunc(func() { close(ps.listed) })
	defer listed()
	client, err := subnet.Open(s.Sysfs, ps.local, cmp.Or(s.Timeout, DefaultTimeout))
	if err != nil {
		return err
	}
	defer client.Close()
	lids, err := client.IOPorts(ctx)
	if err != nil {
		return err
	}
	for _, lid := range lids {
		ps.probes = append(ps.probes, newProbe(client, ps.local.Endpoint, lid))
	}
	s.asked.Add(int64(len(lids)))
	listed()
	return sweep(ctx, ps.probes, func(*Remote) { s.finished.Add(1) })
}
