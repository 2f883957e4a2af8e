package verbs

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"srpd/transport"
	"srpd/transport/ports"
)

func sysfsWith(t *testing.T, linkLayer, state string) ports.Sysfs {
	sysfs := ports.Sysfs(t.TempDir())
	addPort(t, sysfs, "hca0", linkLayer, state)
	return sysfs
}

func addPort(t *testing.T, sysfs ports.Sysfs, device, linkLayer, state string) {
	root := string(sysfs)
	port := filepath.Join(root, "devices", device, "ports/1")
	err := errors.Join(os.MkdirAll(port+"/gids", 0o755), os.MkdirAll(root+"/class/infiniband", 0o755),
		os.Symlink("../../devices/"+device, root+"/class/infiniband/"+device))
	gid := "fe80:0000:0000:0000:0200:c0ff:ee00:" + strings.TrimPrefix(device, "hca") + "021"
	for name, text := range map[string]string{"link_layer": linkLayer, "state": state, "gids/0": gid} {
		err = errors.Join(err, os.WriteFile(filepath.Join(port, name), []byte(text+"\n"), 0o644))
	}
	if err != nil {
		t.Fatal(err)
	}
}

var native = transport.Address{
	DGID: transport.NewGID(0xfe80<<48, 0x0200c0ffee000011), PKey: 0x8001, ServiceID: 0x0102030405060708,
	Port: transport.PortName{Device: "hca0", Number: 1},
}

// The literals are for a little-endian host.
func TestSockaddrs(t *testing.T) {
	sysfs := sysfsWith(t, "InfiniBand", "4: ACTIVE")
	for _, c := range []struct {
		address  transport.Address
		src, dst string
	}{
		{
			native,
			"1b00 8001 00000000 fe800000000000000200c0ffee000021 0000000000000000 0000000000000000 0000000000000000",
			"1b00 8001 00000000 fe800000000000000200c0ffee000011 0102030405060708 ffffffffffffffff 0000000000000000",
		},
		{
			transport.Address{DGID: native.DGID, PKey: 0xffff, Port: transport.PortName{Device: "renamed", Number: 1}, PortGUID: 0x0200c0ffee000021},
			"1b00 ffff 00000000 fe800000000000000200c0ffee000021 0000000000000000 0000000000000000 0000000000000000",
			"1b00 ffff 00000000 fe800000000000000200c0ffee000011 0000000000000000 ffffffffffffffff 0000000000000000",
		},
		{transport.Address{Dest: netip.MustParseAddrPort("192.0.2.1:5555")}, "", "0200 15b3 c0000201" + strings.Repeat("00", 20)},
		{
			transport.Address{Src: netip.MustParseAddrPort("[fe80::2%lo]:0"), Dest: netip.MustParseAddrPort("[fe80::1%7]:5555")},
			"0a00 0000 00000000 fe800000000000000000000000000002 01000000",
			"0a00 15b3 00000000 fe800000000000000000000000000001 07000000",
		},
	} {
		src, dst, err := sockaddrs(c.address, sysfs)
		if got, want := hex.EncodeToString(src)+"/"+hex.EncodeToString(dst), strings.ReplaceAll(c.src+"/"+c.dst, " ", ""); err != nil || got != want {
			t.Errorf("%v: %v\n got %s\nwant %s", c.address, err, got, want)
		}
	}
}

func TestEachLackHasItsOwnMessage(t *testing.T) {
	for words, c := range map[string]struct {
		sysfs ports.Sysfs
		cause error
	}{
		"rdma link add":  {ports.Sysfs(t.TempDir()), transport.ErrNoDevice},
		"dest=ADDRESS":   {sysfsWith(t, "Ethernet", "4: ACTIVE"), transport.ErrNoDevice},
		"hca0:1 is INIT": {sysfsWith(t, "InfiniBand", "2: INIT"), transport.ErrNoRoute},
	} {
		if _, _, err := sockaddrs(native, c.sysfs); !errors.Is(err, c.cause) || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}
}

func TestASourceThatThisHostLacksIsNoPassingFault(t *testing.T) {
	if err := checkSource(netip.MustParseAddr("192.0.2.77")); err == nil || errors.Is(err, transport.ErrNoRoute) || !strings.Contains(err.Error(), "192.0.2.77") {
		t.Errorf("got %v", err)
	}
	if err := errors.Join(checkSource(netip.Addr{}), checkSource(netip.IPv4Unspecified()), checkSource(netip.MustParseAddr("127.0.0.1"))); err != nil {
		t.Error(err)
	}
}
