package main

import (
	"context"

	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/daemon"
	sim "srpd/internal/testing/simtarget"
	"srpd/reactor"
	"srpd/transport"
	"srpd/transport/ports"
)

// A simulated is the real daemon, with the simulator in place of an adapter and its LUNs on sockets.
type simulated struct {
	*daemon.Daemon
	uris []string
}

// openSimulated has meter, unless it is nil, stand between the daemon and the simulator.
func openSimulated(dir string, luns, threads int, meter *targetMeter) (*simulated, error) {
	var spec initiator.Target
	cfg := config.Default()
	cfg.IOThreads = threads
	d, err := daemon.Open(daemon.Options{
		StateDir: dir, SocketDir: dir, Sysfs: ports.Sysfs(dir), Log: zap.NewNop(), LogLevel: zap.NewAtomicLevel(),
		LoadConfig: func() (*config.Config, error) { return cfg, nil },
		NewDialer: func(loop *reactor.Loop) transport.Dialer {
			fabric := sim.NewFabric(loop)
			var dialer transport.Dialer = fabric
			if meter != nil {
				fabric = sim.NewFabric(meter)
				meter.Loop, meter.dialer, dialer = loop, fabric, meter
			}
			loop.Call(func() {
				target := fabric.AddTarget(sim.TargetConfig{})
				for n := range initiator.LUN(luns) {
					target.AddLUN(n, sim.LUNConfig{SizeBytes: spanBytes, BlockBytes: 4096, WriteCache: true})
				}
				spec = target.Spec(0)
			})
			return dialer
		},
	})
	if err != nil {
		return nil, err
	}
	var result control.LoginResult
	if err = d.Start(); err == nil {
		result, err = d.Login(context.Background(), control.LoginRequest{Target: config.FormatTarget(spec), Export: "socket"})
	}
	if err != nil {
		d.Stop()
		return nil, err
	}
	s := &simulated{Daemon: d}
	for _, device := range result.Devices {
		s.uris = append(s.uris, device.Path)
	}
	return s, nil
}
