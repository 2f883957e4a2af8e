package discovery

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"srpd/config"
	"srpd/transport"
	"srpd/transport/ports"
)

type fakeSysfs struct {
	*testing.T
	ports.Sysfs
}

func newFakeSysfs(t *testing.T) fakeSysfs { return fakeSysfs{t, ports.Sysfs(t.TempDir())} }

func (s fakeSysfs) write(dir string, files map[string]string) {
	for name, text := range files {
		path := filepath.Join(string(s.Sysfs), dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text+"\n"), 0o644)); err != nil {
			s.Fatal(err)
		}
	}
}

// setPort adds or changes a port of the adapter mlx5_0.
func (s fakeSysfs) setPort(number, layer, state string) {
	s.write("devices/mlx5_0", map[string]string{"node_guid": "0200:c0ff:ee00:0020"})
	s.write("devices/mlx5_0/ports/"+number, map[string]string{
		"link_layer": layer, "state": state, "gids/0": "fe80:0000:0000:0000:0200:c0ff:ee00:002" + number,
	})
	class := filepath.Join(string(s.Sysfs), "class/infiniband")
	err := errors.Join(os.MkdirAll(class, 0o755), os.Symlink("../../devices/mlx5_0", class+"/mlx5_0"))
	if err != nil && !errors.Is(err, os.ErrExist) {
		s.Fatal(err)
	}
}

func TestKernelHolds(t *testing.T) {
	s := newFakeSysfs(t)
	s.setPort("1", "InfiniBand", "4: ACTIVE")
	s.setPort("2", "InfiniBand", "4: ACTIVE")
	s.write("class/scsi_host/host0", map[string]string{"proc_name": "ahci"})
	session := func(host, guid, dgid string) {
		files := map[string]string{"id_ext": "0x0000000000000001", "ioc_guid": guid, "local_ib_device": "mlx5_0", "local_ib_port": "1"}
		if dgid != "" { // On a login by IP address, reading these fails.
			files["orig_dgid"], files["dgid"] = dgid, "fe80:0000:0000:0000:0000:0000:0000:0099"
		}
		s.write("class/scsi_host/"+host, files)
	}
	session("host1", "0x0200c0ffee000010", "fe80:0000:0000:0000:0200:c0ff:ee00:0011")
	session("host2", "0x0200c0ffee000030", "")
	session("host3", "0x0005ad0000000040", "fe80:0000:0000:0000:0005:ad00:0000:0041")
	if got := KernelSessions(s.Sysfs); len(got) != 3 || got[0].DGID != sampleGID || got[1].DGID != (transport.GID{}) {
		t.Errorf("sessions %+v", got)
	}

	const native = "id_ext=1,ioc_guid=0200c0ffee000010,service_id=66,dgid=fe80::200:c0ff:ee00:"
	const byIP = "id_ext=1,ioc_guid=0200c0ffee000030,dest=192.0.2.1:5555"
	for _, c := range []struct {
		spec string
		port int
		want string
	}{
		{native + "11", 1, "host1"},
		{native + "11,initiator_ext=reversed", 1, "host1"},
		{native + "12,initiator_ext=0", 1, "host1"},
		{native + "12", 1, ""},
		{native + "11", 2, ""},
		{native + "11,initiator_ext=7", 1, ""},
		{strings.Replace(native, "id_ext=1", "id_ext=2", 1) + "11", 1, ""},
		{byIP, 1, "host2"},
		{byIP, 2, ""},
		{byIP + ",initiator_ext=7", 1, ""},
		{"id_ext=1,ioc_guid=0005ad0000000040,service_id=66,dgid=fe80::1,initiator_ext=7", 2, "host3"},
	} {
		target, _, err := config.ParseTarget(c.spec)
		local, _ := s.Find(transport.PortName{Device: "mlx5_0", Number: c.port})
		if host, held := KernelHolds(s.Sysfs, target, local.Endpoint); err != nil || host != c.want || held != (c.want != "") {
			t.Errorf("%s from port %d: %q, %t, %v", c.spec, c.port, host, held, err)
		}
	}
}

func TestWatcherFollowsPortsQuietly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeSysfs(t)
		core, logs := observer.New(zap.InfoLevel)
		var changes atomic.Int32
		w := Watch(Options{Sysfs: s.Sysfs, Log: zap.New(core), Changed: func() { changes.Add(1) }})
		defer w.Close()
		expect := func(what string, wantChanges int32, wantLogs int, wantError string) {
			t.Helper()
			time.Sleep(10*time.Minute + pollInterval/2)
			if err := w.Rescan(t.Context()); err != nil {
				t.Fatal(err)
			}
			synctest.Wait()
			lastError := ""
			for _, p := range w.Ports() {
				lastError += p.LastError
			}
			if n, said := changes.Swap(0), logs.TakeAll(); n != wantChanges || len(said) != wantLogs ||
				!strings.Contains(lastError, wantError) || (lastError == "") != (wantError == "") {
				t.Errorf("%s: %d changes, error %q, log %v", what, n, lastError, said)
			}
		}
		expect("no adapter", 0, 0, "")
		s.setPort("1", "Ethernet", "1: DOWN")
		expect("an Ethernet port comes", 1, 0, "")
		s.write("", map[string]string{"devices/mlx5_0/ports/1/gid_attrs/ndevs/0": "eth0", "class/net/eth0/operstate": "up"})
		expect("it comes up", 1, 0, "")
		s.setPort("1", "InfiniBand", "1: DOWN")
		expect("it turns into InfiniBand", 1, 1, "ib_umad")
		s.write("class/infiniband_mad", map[string]string{"abi_version": "5"})
		expect("ib_umad is loaded", 0, 1, "link is down")
		s.setPort("1", "InfiniBand", "2: INIT")
		expect("it gets a cable", 1, 1, "no subnet manager")
		if err := os.Remove(filepath.Join(string(s.Sysfs), "class/infiniband/mlx5_0")); err != nil {
			t.Fatal(err)
		}
		expect("the adapter leaves", 1, 1, "")
	})
}
