// Package doctor judges whether a host is fit to run srpd, and says how to repair it.
package doctor

import (
	"fmt"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/ublkdev"
	"srpd/internal/sysfs"
	"srpd/transport/ports"
)

// A Level says how bad a finding is.
type Level string

// The levels.
const (
	OK   Level = "ok"
	Warn Level = "warn" // srpd works, or this may be intended.
	Fail Level = "fail"
)

// A Finding is the outcome of one check. Only one that is OK has no Fix.
type Finding struct {
	Check  string `json:"check"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// A Report is healthy if nothing failed.
type Report struct {
	Healthy  bool      `json:"healthy"`
	Findings []Finding `json:"findings"`
}

// A Host is what the checks look at.
type Host struct {
	Root   string // Holds etc and dev.
	Sysfs  ports.Sysfs
	Kernel sysfs.Release

	// The rights of this process, which a daemon started from the same shell would share.
	SysAdmin, IPCLock bool
	MemlockBytes      uint64

	Providers int // The adapter drivers that libibverbs knows.

	UblkErr     error    // Why no ublk device can be made.
	UblkDevices []string // Those of srpd's.

	Version    string
	ConfigFile string
	Config     *config.Config
	ConfigErr  error
	Status     control.Status
	StatusErr  error
	// Unapplied is what a reload would change.
	Unapplied []control.Change
}

// ThisHost fills in what the system can tell. The version, config and status are left to the caller.
func ThisHost(root ports.Sysfs) Host {
	ublk := ublkdev.NewDriver(&blockdev.Host{Sysfs: string(root)})
	h := Host{Root: "/", Sysfs: root, Kernel: sysfs.KernelRelease(), UblkErr: ublk.Available()}
	for _, devices := range ublk.Orphans(nil) {
		h.UblkDevices = append(h.UblkDevices, devices[0].Path)
	}
	slices.Sort(h.UblkDevices)
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) == nil {
		h.SysAdmin = caps[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
		h.IPCLock = caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		h.MemlockBytes = limit.Cur
	}
	drivers, _ := filepath.Glob("/etc/libibverbs.d/*.driver") // The pattern is well formed.
	h.Providers = len(drivers)
	return h
}

// An exam gathers the findings on one host.
type exam struct {
	Host
	ports    []ports.Port
	findings []Finding
}

// Examine runs every check.
func (h Host) Examine() Report {
	e := exam{Host: h, ports: h.Sysfs.List()}
	e.privileges()
	e.memlock()
	e.modules()
	e.deviceDriver()
	e.ublkDriver()
	e.providers()
	e.links()
	e.subnetManagers()
	e.clashes()
	e.evictions()
	e.configFile()
	e.configInForce()
	e.daemon()
	e.speed()
	e.exports()
	e.bootFiles()
	return Report{!slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Level == Fail }), e.findings}
}

func (e *exam) ok(check, format string, args ...any) {
	e.add(OK, check, fmt.Sprintf(format, args...), "")
}

func (e *exam) add(level Level, check, detail, fix string) {
	e.findings = append(e.findings, Finding{check, level, detail, fix})
}

func failIf(bad bool) Level {
	if bad {
		return Fail
	}
	return Warn
}
