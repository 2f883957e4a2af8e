package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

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

const (
	idleLUNs = 16
	idleTime = 30 * time.Second
)

// serveSimulator is the real daemon with the simulator in place of an adapter, so the time that the
// simulated target takes counts against srpd. It writes its sockets' URIs to the file "ready".
func serveSimulator(o options) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	var spec initiator.Target
	d, err := daemon.Open(daemon.Options{
		StateDir: o.dir, SocketDir: o.dir, Sysfs: ports.Sysfs(o.dir), Log: zap.NewNop(), LogLevel: zap.NewAtomicLevel(),
		LoadConfig: func() (*config.Config, error) { return config.Default(), nil },
		NewDialer: func(loop *reactor.Loop) transport.Dialer {
			fabric := sim.NewFabric(loop)
			loop.Call(func() {
				target := fabric.AddTarget(sim.TargetConfig{})
				for n := range initiator.LUN(o.luns) {
					target.AddLUN(n, sim.LUNConfig{SizeBytes: spanBytes, BlockBytes: 4096, WriteCache: true})
				}
				spec = target.Spec(0)
			})
			return fabric
		},
	})
	if err != nil {
		return err
	}
	defer d.Stop()
	if err := d.Start(); err != nil {
		return err
	}
	result, err := d.Login(ctx, control.LoginRequest{Target: config.FormatTarget(spec), Export: "socket"})
	if err != nil {
		return err
	}
	ready := filepath.Join(o.dir, "ready")
	if err := os.WriteFile(ready+".new", []byte(result.Devices[0].Path), 0o600); err != nil {
		return err
	}
	if err := os.Rename(ready+".new", ready); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func startSimulator(o options, luns int) (s server, uri string, err error) {
	dir, err := os.MkdirTemp(o.dir, "")
	if err != nil {
		return s, "", err
	}
	ready := filepath.Join(dir, "ready")
	if s, err = startServer(ready, "/proc/self/exe", "serve", "-dir", dir, fmt.Sprint("-luns=", luns)); err != nil {
		return s, "", err
	}
	text, _ := os.ReadFile(ready)
	return s, strings.TrimSpace(string(text)), nil
}

func runNative(o options) error {
	ours, uri, err := startSimulator(o, 1)
	if err != nil {
		return err
	}
	defer ours.stop()
	at := func(name string) string { return filepath.Join(o.dir, name) }
	nbdkit, err := startServer(at("nbdkit"), "nbdkit", "--foreground", "--unix", at("nbdkit"), o.plugin, fmt.Sprint(spanBytes))
	if err != nil {
		return err
	}
	defer nbdkit.stop()
	if err := os.WriteFile(at("image"), make([]byte, spanBytes), 0o600); err != nil {
		return err
	}
	qemu, err := startServer(at("qemu"), "qemu-nbd", "--persistent", "--format=raw", "--socket="+at("qemu"), at("image"))
	if err != nil {
		return err
	}
	defer qemu.stop()

	all := []contender{
		throughFio("srpd", uri, &ours),
		throughFio("nbdkit memory", "nbd+unix:///?socket="+at("nbdkit"), &nbdkit),
		throughFio("qemu-nbd on tmpfs", "nbd+unix:///?socket="+at("qemu"), &qemu),
	}
	for _, c := range all { // A hole is cheaper to read than data.
		if _, err := c.measure(workload{write: true, bytes: 1 << 20, depth: 4}, 2*time.Second); err != nil {
			return err
		}
	}
	races, err := runRounds(o, []workload{smallRead, smallWrite}, all)
	if err != nil {
		return err
	}
	if err := report("NBD servers outside emulation", o, races); err != nil || !o.work.MatchString("idle") {
		return err
	}

	idle, _, err := startSimulator(o, idleLUNs)
	if err != nil {
		return err
	}
	defer idle.stop()
	before := idle.cpu()
	time.Sleep(idleTime)
	fmt.Printf("Idle with %d LUNs: %.2f%% of a core over %v\n", idleLUNs, 100*(idle.cpu()-before).Seconds()/idleTime.Seconds(), idleTime)
	return nil
}
