package main

// The comparison on one target: in the lab, or on real hardware.

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"srpd/config"
	"srpd/initiator"
	"srpd/reactor"
	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/verbs"
)

const (
	kernelName = "ib_srp"
	sysfs      = ports.Sysfs("/sys")
)

// A labFabric is a way to the lab's target. Soft-RoCE's own work is most of a request's cost, so the
// software subnet shows more of an initiator's.
type labFabric struct {
	script string // With the commands "up" and "spec".
	port   string
}

var labFabrics = map[string]labFabric{"subnet": {"fabric", "softib0:1"}, "roce": {"target", "rxe0:1"}}

// labTarget makes a LUN whose file is fully allocated, so that a write costs the same every time.
func labTarget(o options) (spec string, err error) {
	if err := os.Setenv("CACHE", fmt.Sprint(o.cache)); err != nil { // For every "target lun".
		return "", err
	}
	return shell(fmt.Sprintf(`%[1]s up
		dd if=/dev/zero of=/dev/shm/lun0 bs=1M count=%[2]d status=none
		target lun 0 %[2]dM
		%[1]s spec`, o.fabric.script, spanBytes>>20))
}

func runLab(o options) (err error) {
	if o, err = inTheLab(o); err != nil {
		return err
	}
	return runTarget(o)
}

// runTarget gives each initiator an initiator_ext of its own, or each login would evict the last.
func runTarget(o options) error {
	target, _, err := config.ParseTarget(o.spec)
	if err != nil {
		return err
	}
	forKernel, forDirect := target, target
	forKernel.InitiatorExt++
	forDirect.InitiatorExt += 2

	daemon, ours, err := logIn(o)
	if err != nil {
		return err
	}
	defer daemon.logOutAndStop(o.spec)
	loop, err := reactor.Start()
	if err != nil {
		return err
	}
	direct, err := openDirect(loop, verbs.NewDialer(loop, sysfs), forDirect, initiator.Settings{ReadOnly: !o.write})
	if err != nil {
		return err
	}
	defer direct.close()
	disk, logout, err := kernelLogin(forKernel, direct.port, direct.lun)
	if err != nil {
		return err
	}
	defer logout()
	behind, qemu, err := behindQemu(disk, o)
	if err != nil {
		return err
	}
	defer qemu.stop()

	work := slices.DeleteFunc(slices.Clone(workloads), func(w workload) bool { return w.write && !o.write })
	races, err := runRounds(o, work, append(ours,
		throughFio(kernelName, disk, nil),
		throughFio("ib_srp behind qemu-nbd", behind, &qemu),
		contender{"srpd's initiator alone", direct.measure},
	))
	return errors.Join(err, report("One target", o, races))
}

// kernelLogin gives ib_srp its best settings, unless the target's string has others.
func kernelLogin(t initiator.Target, port string, lun initiator.LUN) (disk string, logout func(), err error) {
	if _, err := output("modprobe", "-a", "ib_srp", "sd_mod"); err != nil {
		return "", nil, err
	}
	before, _ := filepath.Glob("/sys/class/srp_remote_ports/*")
	t.QueueSize, t.MaxTransferBytes = cmp.Or(t.QueueSize, 127), cmp.Or(t.MaxTransferBytes, 1<<20)
	t.Address.Port, t.Address.PortGUID = transport.PortName{}, 0 // The kernel takes the port from the file's name.
	if err := os.WriteFile("/sys/class/infiniband_srp/srp-"+strings.Replace(port, ":", "-", 1)+"/add_target", []byte(config.FormatTarget(t)), 0); err != nil {
		return "", nil, fmt.Errorf("log in with ib_srp: %w", err)
	}
	after, _ := filepath.Glob("/sys/class/srp_remote_ports/*")
	if after = slices.DeleteFunc(after, func(p string) bool { return slices.Contains(before, p) }); len(after) != 1 {
		return "", nil, errors.New("cannot tell which session of ib_srp is the new one")
	}
	logout = func() { _ = os.WriteFile(after[0]+"/delete", []byte("1"), 0) }
	host, _, _ := strings.Cut(strings.TrimPrefix(filepath.Base(after[0]), "port-"), ":")
	if err := await(func() bool {
		found, _ := filepath.Glob(fmt.Sprintf("/sys/class/scsi_device/%s:0:0:%v/device/block/*", host, lun))
		if len(found) == 1 {
			disk = "/dev/" + filepath.Base(found[0])
		}
		_, err := os.Stat(disk)
		return err == nil
	}); err != nil {
		logout()
		return "", nil, fmt.Errorf("ib_srp found no disk: %w", err)
	}
	if err := os.WriteFile("/sys/block/"+filepath.Base(disk)+"/queue/scheduler", []byte("none"), 0); err != nil {
		logout()
		return "", nil, err
	}
	return disk, logout, nil
}

func behindQemu(disk string, o options) (device string, s server, err error) {
	free, _ := filepath.Glob("/sys/block/nbd*")
	free = slices.DeleteFunc(free, func(dir string) bool { _, err := os.Stat(dir + "/pid"); return err == nil })
	if len(free) == 0 {
		return "", s, errors.New("no NBD device is free for qemu-nbd")
	}
	device = "/dev/" + filepath.Base(free[0])
	// --verbose keeps it in the foreground.
	args := []string{"--verbose", "--format=raw", "--cache=none", "--aio=native", "--socket=" + o.dir + "/qemu", "--connect=" + device, disk}
	if !o.write {
		args = append(args, "--read-only")
	}
	s, err = startServer(free[0]+"/pid", "qemu-nbd", args...)
	return device, s, err
}
