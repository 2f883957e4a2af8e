//go:build lab

package lab

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"go.uber.org/zap"

	"srpd/initiator"
	"srpd/internal/engine"
	"srpd/internal/export"
	"srpd/internal/export/socket"
	sim "srpd/internal/testing/simtarget"
	"srpd/reactor"
	"srpd/transport"
)

func TestSocketExport(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M 4096")
	uri := l.Login("--export", "socket", Spec)[0]
	if !strings.HasPrefix(uri, "nbd+unix://") || len(kernelDevices()) > 0 {
		t.Fatalf("login printed %q and made the devices %v", uri, kernelDevices())
	}
	_, path, _ := strings.Cut(uri, "socket=")
	stat, err := os.Stat(path)
	l.Must(err)
	if stat.Mode().Perm()&0o077 != 0 {
		t.Errorf("%s has mode %v, want it for root alone", path, stat.Mode())
	}

	info := l.Sh(`nbdinfo --no-content "$1"`, uri)
	for _, want := range []string{
		"newstyle-fixed", "export-size: 16777216", "block_size_minimum: 4096", "is_read_only: false",
		"can_flush: true", "can_fua: true", "can_trim: true", "can_zero: true", "can_multi_conn: true", "base:allocation",
	} {
		if !strings.Contains(info, want) {
			t.Errorf("nbdinfo does not say %q:\n%s", want, info)
		}
	}

	l.Sh(`cd /dev/shm
		head -c 3M /dev/urandom >lun-a; truncate -s 16M lun-a
		head -c 5M /dev/urandom >lun-b; truncate -s 16M lun-b
		qemu-img convert -n -f raw -O raw lun-b "$1"; cmp lun-b lun0
		nbdcopy --flush lun-a "$1"; cmp lun-a lun0
		nbdcopy "$1" lun-copy; cmp lun-a lun-copy
		qemu-img compare -f raw -F raw lun-a "$1"
		for image in "$1" lun-a; do
			qemu-io -f raw -c 'write -P 0xa5 1M 2M' -c 'write -f -P 0x5a 513 1000' -c 'write -z 1536k 64k' \
				-c flush -c 'read -P 0x5a 513 1000' -c 'read -P 0 1536k 64k' -c 'discard 8M 1M' "$image"
		done
		cmp lun-a lun0`, uri)
}

// LIO does not say where its holes are, so the simulator stands behind the real clients here.
func TestSocketClientsSkipHoles(t *testing.T) {
	l := Start(t, Local)
	var target *sim.Target
	e, err := engine.Start(engine.Options{Log: zap.NewNop(), NewDialer: func(loop *reactor.Loop) transport.Dialer {
		fabric := sim.NewFabric(loop)
		loop.Call(func() {
			target = fabric.AddTarget(sim.TargetConfig{})
			lun := target.AddLUN(0, sim.LUNConfig{SizeBytes: 8 << 20, BlockBytes: Block, Thin: true, BlockStatus: true})
			lun.Poke(bytes.Repeat([]byte{0xa5}, 1<<20), 2<<20)
		})
		return fabric
	}})
	l.Must(err)
	defer e.Close(func(map[initiator.DiskID]engine.Remains) {})
	l.Must(e.Do(engine.Connect(1, "simulated", target.Spec(0), initiator.Settings{})))
	l.Must((<-e.AwaitLogins([]engine.SessionID{1})).Err)
	id := e.Snapshot().Disks[0].ID
	disk, err := e.Disk(id)
	l.Must(err)
	served, err := socket.Driver{Dir: "/run/holes", Log: zap.NewNop()}.Attach(disk, export.Request{Settings: export.Settings{SocketGroup: -1}})
	l.Must(err)

	for _, copier := range []string{"nbdcopy", "qemu-img convert -f raw -O raw"} {
		before := e.DiskStatus(id).Ops[initiator.OpRead].Bytes
		l.Sh(copier+` "$1" /dev/shm/lun-copy
			{ head -c 2M /dev/zero; head -c 1M /dev/zero | tr '\0' '\245'; head -c 5M /dev/zero; } | cmp - /dev/shm/lun-copy`, served.Path())
		if read := e.DiskStatus(id).Ops[initiator.OpRead].Bytes - before; read != 1<<20 {
			t.Errorf("%s read %d bytes, of which 1 MiB is data", copier, read)
		}
	}
	l.Must(served.Remove())
}
