package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const busyCount = 4

func runScale(o options) error {
	spec, err := labTarget(o)
	if err == nil {
		_, err = output("modprobe", "ublk_drv")
	}
	if err != nil {
		return err
	}
	if o.work.MatchString(smallRead.name) || o.work.MatchString(smallWrite.name) {
		if err := scaleBusy(o, spec); err != nil {
			return err
		}
		if _, err := shell(fmt.Sprintf("for ((n = 1; n < %d; n++)); do target unlun $n; done", busyCount)); err != nil {
			return err
		}
	}
	if !o.work.MatchString("idle LUNs") {
		return nil
	}
	return scaleIdle(o, spec, 1)
}

func scaleBusy(o options, spec string) error {
	if err := withLogin(o, spec, peakMemory); err != nil {
		return err
	}
	// The busy LUNs share one file, so that they touch no more of the guest's memory than one does.
	if _, err := shell(fmt.Sprintf("for ((n = 1; n < %d; n++)); do FILE=/dev/shm/lun0 target lun $n %d; done", busyCount, spanBytes)); err != nil {
		return err
	}
	return withLogin(o, spec, func(_ *srpd, devices []string, _ time.Duration) error { return sharing(o, devices) })
}

// scaleIdle shows whether any cost grows faster than the number of LUNs.
func scaleIdle(o options, spec string, have int) error {
	fmt.Println("\nIdle LUNs   login, s   rescan, s   commands   idle CPU, %   resident, MiB   stop and start, s   kill and start, s")
	for _, luns := range []int{25, 250} {
		if _, err := shell(fmt.Sprintf("target luns %d %d 16M", have, luns)); err != nil {
			return err
		}
		have = luns
		if err := withLogin(o, spec, measureIdle); err != nil {
			return err
		}
	}
	return nil
}

func measureIdle(d *srpd, devices []string, login time.Duration) error {
	const idle = 10 * time.Second
	commands, began := targetCommands(), time.Now()
	if _, err := d.run("rescan"); err != nil {
		return err
	}
	rescan, commands := time.Since(began), targetCommands()-commands

	cpu := d.cpu()
	time.Sleep(idle)
	cpu, resident := d.cpu()-cpu, d.mebibytes("VmHWM")

	var pauses [2]time.Duration
	for i, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		var err error
		if pauses[i], err = pauseAtRestart(d, signal, devices); err != nil {
			return err
		}
	}
	fmt.Printf("%9d %10.1f %11.1f %10d %13.1f %15.0f %19.1f %19.1f\n", len(devices), login.Seconds(), rescan.Seconds(), commands,
		100*cpu.Seconds()/idle.Seconds(), resident, pauses[0].Seconds(), pauses[1].Seconds())
	return nil
}

// targetCommands counts those that LIO has run for all its LUNs.
func targetCommands() (total int) {
	files, _ := filepath.Glob("/sys/kernel/config/target/core/*/lun*/statistics/scsi_lu/num_cmds")
	for _, file := range files {
		text, _ := os.ReadFile(file)
		n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		total += n
	}
	return total
}

// pauseAtRestart is the time from the signal until the last device has answered. Each is sent a read at once.
func pauseAtRestart(d *srpd, signal syscall.Signal, devices []string) (time.Duration, error) {
	block, err := syscall.Mmap(-1, 0, 4096, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return 0, err
	}
	defer func() { _ = syscall.Munmap(block) }()
	var files []*os.File
	for _, device := range devices {
		file, err := os.OpenFile(device, os.O_RDONLY|syscall.O_DIRECT, 0)
		if err != nil {
			return 0, err
		}
		defer func() { _ = file.Close() }()
		files = append(files, file)
	}
	began := time.Now()
	if err := d.restart(signal); err != nil {
		return 0, err
	}
	answers := make(chan error, len(files))
	for _, file := range files {
		go func() { _, err := file.ReadAt(block, 0); answers <- err }()
	}
	for range files {
		err = cmp.Or(err, <-answers)
	}
	return time.Since(began), err
}

func withLogin(o options, spec string, use func(d *srpd, devices []string, took time.Duration) error) error {
	d, err := startSrpd(o.dir, o.defaults())
	if err != nil {
		return err
	}
	defer func() { d.stop() }() // It may have been restarted.
	began := time.Now()
	devices, err := d.run("login", "-q", spec)
	if err != nil {
		return err
	}
	if err := use(&d, devices, time.Since(began)); err != nil {
		return err
	}
	_, err = d.run("logout", spec)
	return err
}

// peakMemory asks for far more than a disk may borrow.
func peakMemory(d *srpd, devices []string, _ time.Duration) error {
	for _, w := range []workload{{"", true, 4096, 128}, {"", true, 32 << 20, 8}, {"", false, 32 << 20, 8}, {"", true, 1 << 20, 128}} {
		if _, err := fio(w, 4*time.Second, devices[0]); err != nil {
			return err
		}
	}
	fmt.Printf("One LUN under 256 MiB of requests at once: %.0f MiB resident at the peak\n", d.mebibytes("VmHWM"))
	return nil
}

func sharing(o options, devices []string) error {
	var shares []float64
	together := contender{"four LUNs", func(w workload, length time.Duration) (total sample, err error) {
		samples, err := fio(w, length, devices...)
		if err != nil {
			return total, err
		}
		for _, s := range samples {
			total.iops += s.iops
		}
		slices.SortFunc(samples, func(a, b sample) int { return cmp.Compare(a.iops, b.iops) })
		shares = append(shares, samples[0].iops/samples[len(samples)-1].iops)
		return total, nil
	}}
	races, err := runRounds(o, []workload{smallRead, smallWrite}, []contender{together, throughFio("one LUN", devices[0], nil)})
	if err != nil || len(shares) == 0 {
		return err
	}
	defer fmt.Println("Slowest of the four ÷ fastest:", spreadOf(len(shares), func(i int) float64 { return shares[i] }).format(2))
	return report("Busy LUNs", o, races)
}

func (d *srpd) restart(signal syscall.Signal) (err error) {
	if err := d.Process.Signal(signal); err != nil {
		return err
	}
	_ = d.Wait()
	_ = os.Remove(d.socket) // A killed daemon's would pass for the next one's.
	d.server, err = startServer(d.socket, d.Args[0], d.Args[1:]...)
	return err
}
