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
)

const (
	idleLUNs = 16
	idleTime = 30 * time.Second
)

// serveSimulator writes its first socket's URI to the file "ready". The time that the simulated target
// takes counts against srpd.
func serveSimulator(o options) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	d, err := openSimulated(o.dir, o.luns, 0, nil)
	if err != nil {
		return err
	}
	defer d.Stop()
	ready := filepath.Join(o.dir, "ready")
	if err := os.WriteFile(ready+".new", []byte(d.uris[0]), 0o600); err != nil {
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
