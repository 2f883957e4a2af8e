package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"srpd/config"
	"srpd/internal/control"
	"srpd/transport/ports"
)

const spec = "id_ext=10,ioc_guid=10,dgid=fe80::11,service_id=10"

// A patient is a healthy host for a test to spoil.
type patient struct {
	Host
	t *testing.T
}

func (p *patient) must(err error) {
	if err != nil {
		p.t.Fatal(err)
	}
}

// write takes pairs of a name and its content.
func (p *patient) write(dir string, files ...string) {
	for ; len(files) > 0; files = files[2:] {
		path := filepath.Join(string(p.Sysfs), dir, files[0])
		p.must(os.MkdirAll(filepath.Dir(path), 0o755))
		p.must(os.WriteFile(path, []byte(files[1]+"\n"), 0o644))
	}
}

func (p *patient) remove(name string) { p.must(os.RemoveAll(filepath.Join(string(p.Sysfs), name))) }

func (p *patient) port(n int, layer, state, smLID string) {
	p.write(fmt.Sprint("devices/hca/ports/", n), "link_layer", layer, "state", "0: "+state, "sm_lid", smLID, "gids/0", fmt.Sprint("fe80::2", n))
}

func (p *patient) kernelSession(id string) {
	p.write("class/scsi_host/host7", "id_ext", id, "ioc_guid", id, "local_ib_device", "hca", "local_ib_port", "1", "orig_dgid", "fe80::11")
}

func (p *patient) stopDaemon() { p.Status, p.StatusErr = control.Status{}, control.ErrNoDaemon }

// writeFor has 1,000 writes take that long together, of which each waits 4 ms for its flush.
func (p *patient) writeFor(seconds float64) {
	d := &p.Status.Devices[0]
	d.UnflushedWrites, d.IO = "fua", map[string]control.IO{"write": {Requests: 1000, Seconds: seconds}}
	d.FlushWait, d.Flushes = control.IO{Requests: 1000, Seconds: 4}, control.IO{Requests: 1000, Seconds: 4}
}

func newPatient(t *testing.T) *patient {
	p := &patient{t: t, Host: Host{
		Sysfs: ports.Sysfs(t.TempDir()), SysAdmin: true, IPCLock: true, Providers: 1, Config: config.Default(),
		Status: control.Status{
			Targets: []control.Target{{Name: "a", State: control.TargetUp, Paths: []control.Path{{Name: "a/1", Spec: spec, State: "up"}}}},
			Devices: []control.Device{{Path: "/dev/nbd0", State: control.DeviceUp}},
		},
	}}
	p.Root = string(p.Sysfs)
	for _, dir := range []string{"module/nbd", "class/infiniband_verbs", "class/misc/rdma_cm", "class/infiniband_mad"} {
		p.write(dir, "x", "")
	}
	p.port(1, "InfiniBand", "ACTIVE", "0x1")
	p.must(os.Mkdir(filepath.Join(string(p.Sysfs), "class/infiniband"), 0o755))
	p.must(os.Symlink("../../devices/hca", filepath.Join(string(p.Sysfs), "class/infiniband/hca")))
	return p
}

func TestFindings(t *testing.T) {
	const stopped = "\nwarn daemon: not running.*"
	for name, c := range map[string]struct {
		spoil func(*patient)
		want  string // Every finding that is not OK.
	}{
		"healthy":              {func(*patient) {}, ""},
		"no privilege":         {func(p *patient) { p.SysAdmin = false; p.stopDaemon() }, "fail privileges: .*as root.*" + stopped},
		"privileged daemon":    {func(p *patient) { p.SysAdmin = false }, "warn privileges: .*"},
		"low memlock":          {func(p *patient) { p.IPCLock, p.MemlockBytes = false, 64<<10; p.stopDaemon() }, "fail memlock: .* 64 KiB.*ulimit -l.*" + stopped},
		"memlock for the pool": {func(p *patient) { p.IPCLock, p.MemlockBytes, p.Config.BufferBytes = false, 1<<28, 1<<28 }, ""},
		"no nbd":               {func(p *patient) { p.remove("module/nbd") }, "fail module: .*modprobe nbd"},
		"no nbd for sockets":   {func(p *patient) { p.remove("module/nbd"); p.Config.Defaults.Export = config.ExportSocket }, "warn module: .*"},
		"no umad":              {func(p *patient) { p.remove("class/infiniband_mad") }, "warn module: .*modprobe ib_umad"},
		"RoCE":                 {func(p *patient) { p.remove("class/infiniband_mad"); p.port(1, "Ethernet", "ACTIVE", "0x0") }, ""},
		"no providers":         {func(p *patient) { p.Providers = 0 }, "fail libibverbs: .*ibverbs-providers.*"},
		"only port down":       {func(p *patient) { p.port(1, "InfiniBand", "DOWN", "0x0") }, "fail port: hca:1 is DOWN.*cable.*"},
		"spare port down":      {func(p *patient) { p.port(2, "InfiniBand", "DOWN", "0x0") }, "warn port: hca:2 is DOWN.*"},
		"no subnet manager":    {func(p *patient) { p.port(1, "InfiniBand", "INIT", "0x0") }, "fail subnet manager: .*opensm.*"},
		"ib_srp elsewhere":     {func(p *patient) { p.kernelSession("0x99") }, "warn ib_srp: .*host7.*"},
		"ib_srp clash":         {func(p *patient) { p.kernelSession("0x10") }, "fail ib_srp: .*evict.*port-7:1/delete.*"},
		"ib_srp clash to come": {func(p *patient) {
			p.kernelSession("0x10")
			p.stopDaemon()
			path, _, err := config.ParseTarget(spec)
			p.must(err)
			p.Config.Targets = make([]config.Target, 1)
			p.Config.Targets[0].Paths = append(p.Config.Targets[0].Paths, path)
		}, "fail ib_srp: .*" + stopped},
		"old kernel":          {func(p *patient) { p.Kernel = "5.10.0-30-amd64" }, "warn kernel: .*5.14.*"},
		"oldest kernel":       {func(p *patient) { p.Kernel = "5.14.0-427.el9" }, ""},
		"no partitions":       {func(p *patient) { p.write("module/nbd/parameters", "max_part", "0") }, "warn module: .*max_part=0.*"},
		"partitions":          {func(p *patient) { p.write("module/nbd/parameters", "max_part", "31") }, ""},
		"SELinux":             {func(p *patient) { p.Kernel = "6.9.1"; p.write("fs/selinux", "enforce", "1") }, "warn selinux: .*"},
		"SELinux, fixed":      {func(p *patient) { p.Kernel = "7.0.0"; p.write("fs/selinux", "enforce", "1") }, ""},
		"SELinux, permissive": {func(p *patient) { p.Kernel = "6.9.1"; p.write("fs/selinux", "enforce", "0") }, ""},
		"device with no daemon": {func(p *patient) {
			p.stopDaemon()
			p.write("block", "nbd3/backend", "srpd1-x", "nbd4/backend", "other")
		}, "warn daemon: .*\nfail device: /dev/nbd3 has no daemon.*"},
		"unserved device": {func(p *patient) {
			p.Status.Unserved = []control.UnservedDevice{{ID: "x", Path: "/dev/nbd3"}}
		}, "warn device: /dev/nbd3 .*log in.*"},
		"troubled export":  {func(p *patient) { p.Status.Devices[0].Warning = "read-only" }, "warn device: /dev/nbd0: read-only.*"},
		"evicted":          {func(p *patient) { p.Status.Targets[0].Paths[0].Evictions = 3 }, "warn identity: .*a/1.*another host.*"},
		"target restarted": {func(p *patient) { p.Status.Targets[0].Paths[0].Evictions = 1 }, ""},
		"bad config":       {func(p *patient) { p.Config, p.ConfigErr = nil, errors.New("f:1: a\nf:2: b") }, "fail config: f:1: a => .*"},
		"stuck daemon":     {func(p *patient) { p.StatusErr = errors.New("does not answer") }, "fail daemon: does not answer.*"},
		"maintenance":      {func(p *patient) { p.Status.Targets[0].Paths[0].State = "disabled" }, "warn path: .*srpd path up a/1"},
		"swapped LUN": {func(p *patient) {
			p.Status.Targets[0].Paths[0].LUNs = []control.PathLUN{{LUN: 2, State: "refused", Reason: "another disk"}}
		}, "fail path: LUN 2 on a/1 is refused: another disk.*"},
		"edit not applied": {func(p *patient) { p.Unapplied = []control.Change{{Of: "defaults", Key: "hold", From: "1s", To: "2s"}} }, "warn config: .*defaults: hold goes from 1s to 2s.*"},
		"restart due":      {func(p *patient) { p.Status.Config.AwaitRestart = []string{"io_threads"} }, "warn config: .*io_threads.*restart.*"},
		"no metrics":       {func(p *patient) { p.Status.MetricsError = "taken" }, "warn metrics: taken.*"},
		"fstab, by mount point": {func(p *patient) {
			p.Status.Devices[0].Mounts = []string{"/srv/a b"}
			p.write("etc", "fstab", "# /dev/srpd/db /a ext4 defaults\r\nLABEL=data /srv/a\\040b/ ext4 defaults 0 2\r\n/dev/sda1 / ext4 defaults")
		}, "fail boot: /etc/fstab:2: LABEL=data .*_netdev.*"},
		"fstab, by name": {func(p *patient) {
			p.write("etc", "fstab", "/dev/srpd/a /a xfs _netdev\n/dev/srpd/b /b xfs noauto\n/dev/disk/by-id/srpd1-x /c xfs nofail")
		}, "warn boot: /etc/fstab:3: .*"},
		"crypttab, on a volume on a partition": {func(p *patient) {
			p.write("", "dev/dm-0", "", "dev/sda", "", "class/block/dm-0/slaves/nbd0p1", "", "block/nbd0/nbd0p1/partition", "1")
			p.must(os.MkdirAll(p.Root+"/dev/disk/by-uuid", 0o755))
			p.must(os.Symlink("../../dm-0", p.Root+"/dev/disk/by-uuid/12ab"))
			p.must(os.Symlink("../../block/nbd0/nbd0p1", p.Root+"/class/block/nbd0p1"))
			p.write("etc", "crypttab", "local /dev/sda none luks\nsecret UUID=\"12ab\"")
		}, "fail boot: /etc/crypttab:2: .*"},
		"stuck LUN":                    {func(p *patient) { p.Status.Devices[0].OldestSeconds = 15 }, "warn speed: .* unanswered for 15 s.*"},
		"writes that wait for flushes": {func(p *patient) { p.writeFor(5) }, "warn speed: .*4ms each.*exclusive.*"},
		"writes that are slow anyway":  {func(p *patient) { p.writeFor(20) }, ""},
		"unconfirmed LUN": {func(p *patient) {
			p.Status.Targets[0].Paths[0].LUNs = []control.PathLUN{{LUN: 2, State: "unconfirmed", Reason: "accept or attach"}}
		}, "warn path: LUN 2 on a/1 is unconfirmed.* => accept or attach"},
		"held device": {func(p *patient) { p.Status.Devices[0].State = control.DeviceHolding }, "fail device: /dev/nbd0 is holding.*"},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPatient(t)
			c.spoil(p)
			report := p.Examine()
			var lines []string
			for _, f := range report.Findings {
				if (f.Fix == "") != (f.Level == OK) {
					t.Errorf("a fix belongs to every fault, and only to faults: %+v", f)
				}
				if f.Level != OK {
					lines = append(lines, fmt.Sprintf("%s %s: %s => %s", f.Level, f.Check, f.Detail, f.Fix))
				}
			}
			if got := strings.Join(lines, "\n"); !regexp.MustCompile("^" + c.want + "$").MatchString(got) {
				t.Errorf("got\n%s\nwant\n%s", got, c.want)
			}
			if report.Healthy == strings.Contains(c.want, "fail ") {
				t.Errorf("healthy is %v", report.Healthy)
			}
		})
	}
}
