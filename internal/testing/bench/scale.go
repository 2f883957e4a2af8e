package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

const busyLUNs = 4

func runScale(o options) error {
	spec, err := labTarget(1)
	if err != nil {
		return err
	}
	if err := withLogin(o, spec, peakMemory); err != nil {
		return err
	}
	// The busy LUNs share one file, so that they touch no more of the guest's memory than one does.
	if _, err := shell(fmt.Sprintf("for ((n = 1; n < %d; n++)); do FILE=/dev/shm/lun0 target lun $n %d; done", busyLUNs, spanBytes)); err != nil {
		return err
	}
	if err := withLogin(o, spec, func(_ srpd, devices []string, _ time.Duration) error { return sharing(o, devices) }); err != nil {
		return err
	}
	fmt.Println("\nIdle LUNs   login, s   for each, ms   resident, MiB")
	have := busyLUNs
	for _, luns := range []int{25, 100, 250, 256} {
		if _, err := shell(fmt.Sprintf("for ((n = %d; n < %d; n++)); do target lun $n 16777216; done", have, luns)); err != nil {
			return err
		}
		have = luns
		if err := withLogin(o, spec, func(d srpd, devices []string, took time.Duration) error {
			fmt.Printf("%9d %10.1f %14d %15.0f\n", len(devices), took.Seconds(), took.Milliseconds()/int64(len(devices)), d.mebibytes("VmHWM"))
			return nil
		}); err != nil {
			return err
		}
	}
	return nil
}

func withLogin(o options, spec string, use func(d srpd, devices []string, took time.Duration) error) error {
	d, err := startSrpd(o.dir)
	if err != nil {
		return err
	}
	defer d.stop()
	began := time.Now()
	devices, err := d.run("login", "-q", spec)
	if err != nil {
		return err
	}
	if err := use(d, devices, time.Since(began)); err != nil {
		return err
	}
	_, err = d.run("logout", spec)
	return err
}

// peakMemory asks for far more than a disk may borrow.
func peakMemory(d srpd, devices []string, _ time.Duration) error {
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
