package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"srpd/config"
	"srpd/internal/discovery"
	"srpd/transport/ports"
	"srpd/transport/subnet"
)

// defaultPoolBytes is the initiator's pool when the config names no size.
const defaultPoolBytes = 1 << 30

// needsDevices reports whether anything is, or by default would be, exported as /dev/nbdX.
func (e *exam) needsDevices() bool { return e.ConfigErr != nil || e.exportsAs(config.ExportDevice) }

func (e *exam) exportsAs(kind config.Export) bool {
	if e.ConfigErr != nil {
		return false
	}
	for _, l := range e.Config.LUNs {
		if l.Apply(e.Config.Defaults).Export == kind {
			return true
		}
	}
	return e.Config.Defaults.Export == kind || slices.ContainsFunc(e.Config.Targets, func(t config.Target) bool { return t.Options.Export == kind })
}

func (e *exam) privileges() {
	if e.SysAdmin {
		e.ok("privileges", "may attach devices (CAP_SYS_ADMIN)")
		return
	}
	// A daemon that is already running has rights of its own.
	e.add(failIf((e.needsDevices() || e.exportsAs(config.ExportUblk)) && e.StatusErr != nil), "privileges", "this process lacks CAP_SYS_ADMIN, which attaching /dev/nbdX needs",
		"run srpd as root; in a container, add the capability or log in with --export socket")
}

func (e *exam) memlock() {
	const least = 128 << 20 // One busy disk.
	pool := int64(defaultPoolBytes)
	if e.ConfigErr == nil {
		pool = cmp.Or(e.Config.BufferBytes, pool)
	}
	switch {
	case e.IPCLock || e.MemlockBytes == unix.RLIM_INFINITY:
		e.ok("memlock", "may pin any amount of memory")
	case e.MemlockBytes >= uint64(pool):
		e.ok("memlock", "may pin %d MiB", e.MemlockBytes>>20)
	default:
		e.add(failIf(e.MemlockBytes < least && e.StatusErr != nil), "memlock",
			fmt.Sprintf("this process may pin %d KiB, and the buffers can take %d MiB", e.MemlockBytes>>10, pool>>20),
			`run srpd as root, or after "ulimit -l unlimited"; in a unit, set LimitMEMLOCK=infinity`)
	}
}

func (e *exam) modules() {
	// Each is known by what it makes in sysfs, which also finds it when it is built in.
	e.module("nbd", "module/nbd", "/dev/nbdX", failIf(e.needsDevices()))
	e.module("ib_uverbs", "class/infiniband_verbs", "RDMA", Fail)
	e.module("rdma_ucm", "class/misc/rdma_cm", "logins", Fail)
	if slices.ContainsFunc(e.ports, func(p ports.Port) bool { return p.InfiniBand }) {
		e.module("ib_umad", "class/infiniband_mad", "discovery", Warn)
	}
}

func (e *exam) module(name, sign, purpose string, missing Level) {
	if _, err := os.Stat(filepath.Join(string(e.Sysfs), sign)); err != nil {
		e.add(missing, "module", fmt.Sprintf("%s is not loaded; it is needed for %s", name, purpose), "modprobe "+name)
		return
	}
	e.ok("module", "%s is loaded", name)
}

func (e *exam) providers() {
	if e.Providers == 0 {
		e.add(Fail, "libibverbs", "no adapter driver is listed in /etc/libibverbs.d", "install ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)")
		return
	}
	e.ok("libibverbs", "adapter drivers are installed")
}

func (e *exam) links() {
	if len(e.ports) == 0 {
		e.add(Fail, "port", "there is no RDMA device",
			`load the adapter's driver, such as mlx5_ib; or, for Soft-RoCE, "rdma link add rxe0 type rxe netdev eth0"`)
	}
	// A spare port with no cable is common, so one that is down matters only if none works.
	idle := failIf(!slices.ContainsFunc(e.ports, ports.Port.Active))
	for _, p := range e.ports {
		layer, fix := "Ethernet", `check the cable, and bring its interface up with "ip link set DEVICE up"`
		if p.InfiniBand {
			layer, fix = "InfiniBand", "check the cable and the switch port"
		}
		switch {
		case p.Active():
			e.ok("port", "%s is active: %s, %s", p.Port, layer, cmp.Or(e.Sysfs.Rate(p.Port), "unknown rate"))
		case p.State == ports.Unresponsive:
			e.add(Fail, "port", fmt.Sprintf("the adapter of %s does not answer", p.Port), "read the kernel's log, and reset the adapter")
		case !p.InfiniBand || p.State == "DOWN": // Other states are the subnet manager's to mend.
			e.add(idle, "port", fmt.Sprintf("%s is %s (%s)", p.Port, p.State, layer), fix)
		}
	}
}

// subnetManagers asks each port's manager, since a port stays active when its manager dies.
func (e *exam) subnetManagers() {
	const check, start = "subnet manager", "start opensm on one host of this fabric, or turn on the switch's subnet manager"
	answers := make([]error, len(e.ports))
	var asking sync.WaitGroup
	for i, p := range e.ports {
		if p.InfiniBand && p.Active() && p.SMLID != 0 {
			asking.Go(func() { answers[i] = askManager(e.Sysfs, p) })
		}
	}
	asking.Wait()
	for i, p := range e.ports {
		switch err := answers[i]; {
		case !p.InfiniBand || p.State == "DOWN" || p.State == ports.Unresponsive:
		case !p.Active() || p.SMLID == 0:
			e.add(Fail, check, fmt.Sprintf("%s has a link (%s), but no subnet manager has set it up", p.Port, p.State), start)
		case err == nil:
			e.ok(check, "%s is managed from LID %d, which answers", p.Port, p.SMLID)
		case errors.Is(err, subnet.ErrNoManager):
			e.add(Fail, check, fmt.Sprintf("%s: %v", p.Port, err), start)
		case errors.Is(err, subnet.ErrNoUMAD): // The modules' check says so.
		default:
			e.add(Warn, check, fmt.Sprintf("%s: the manager at LID %d could not be asked: %v", p.Port, p.SMLID, err),
				"run this command as root, with the port's /dev/infiniband/umad* file in reach")
		}
	}
}

func askManager(sysfs ports.Sysfs, port ports.Port) error {
	client, err := subnet.Open(sysfs, port, discovery.DefaultTimeout)
	if err != nil {
		return err
	}
	defer client.Close()
	return client.Ping(context.Background())
}
