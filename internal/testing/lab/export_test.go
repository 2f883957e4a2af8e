//go:build lab

package lab

import (
	"os"
	"strings"
	"testing"
)

func TestSocketExport(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M 4096")
	uri := l.Login("--export", "socket", Spec)[0]
	if !strings.HasPrefix(uri, "nbd+unix://") || len(kernelDevices()) > 0 {
		t.Fatalf("login printed %q and made the devices %v", uri, kernelDevices())
	}
	_, socket, _ := strings.Cut(uri, "socket=")
	stat, err := os.Stat(socket)
	l.Must(err)
	if stat.Mode().Perm()&0o077 != 0 {
		t.Errorf("%s has mode %v, want it for root alone", socket, stat.Mode())
	}

	info := l.Sh(`nbdinfo --no-content "$1"`, uri)
	for _, want := range []string{
		"newstyle-fixed", "export-size: 16777216", "block_size_minimum: 4096", "is_read_only: false",
		"can_flush: true", "can_fua: true", "can_trim: true", "can_zero: true", "can_multi_conn: true",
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
