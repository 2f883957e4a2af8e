// Command bench measures srpd beside its peers. scripts/bench runs it in the right place.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime/pprof"
	"time"
)

type options struct {
	rounds    int
	time      time.Duration
	work, who *regexp.Regexp
	plugin    string
	spec      string
	export    string
	sharing   string
	fabric    labFabric
	cache     bool
	write     bool
	inLab     bool
	luns      int
	dir       string // Scratch space.
}

var parts = map[string]func(options) error{
	"lab": runLab, "icount": runCount, "target": runTarget, "scale": runScale, "native": runNative,
	"threads": runThreads, "engine": runEngine, "chart": runChart, "serve": serveSimulator,
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(args []string) (err error) {
	if len(args) == 0 || parts[args[0]] == nil {
		return errors.New("run scripts/bench instead")
	}
	o := options{work: regexp.MustCompile(""), who: regexp.MustCompile(""), fabric: labFabrics["subnet"]}
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	flags.IntVar(&o.rounds, "rounds", 9, "rounds of each measurement")
	flags.DurationVar(&o.time, "time", 1500*time.Millisecond, "length of each")
	flags.Func("work", "only the workloads that match", func(s string) (err error) { o.work, err = regexp.Compile(s); return })
	flags.Func("who", "only the contenders that match", func(s string) (err error) { o.who, err = regexp.Compile(s); return })
	flags.StringVar(&o.plugin, "plugin", "memory", "nbdkit's memory plugin")
	flags.StringVar(&o.spec, "spec", "", "the target, as an add_target string")
	flags.StringVar(&o.export, "export", "device", "the kind of device, for scale and target")
	flags.StringVar(&o.sharing, "sharing", "", "srpd's sharing setting, if not the default")
	flags.BoolVar(&o.cache, "cache", true, "whether the lab's LUNs have a write cache")
	flags.Func("fabric", "the lab's fabric: subnet or roce", func(name string) error {
		fabric, known := labFabrics[name]
		if !known {
			return errors.New("choose subnet or roce")
		}
		o.fabric = fabric
		return nil
	})
	flags.BoolVar(&o.write, "write", false, "also write, destroying data")
	flags.IntVar(&o.luns, "luns", 1, "simulated LUNs to serve")
	flags.StringVar(&o.dir, "dir", "", "scratch folder")
	profile := flags.String("profile", "", "write a CPU profile of this process into this file")
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	if o.rounds < 1 || o.time < time.Millisecond || flags.NArg() > 0 {
		return errors.New("-rounds and -time must be positive, and no argument may follow the options")
	}
	if *profile != "" {
		file, err := os.Create(*profile)
		if err != nil {
			return err
		}
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	if o.dir == "" {
		if o.dir, err = os.MkdirTemp("/dev/shm", "srpd-bench"); err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(o.dir) }()
	}
	return parts[args[0]](o)
}
