//go:build lab

package lab

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestRestartWithManyDevices(t *testing.T) {
	l := Start(t, Local)
	count := Pick(20, 256)
	l.Target("target luns 0 $1 1M", count)
	devices := l.Login(Spec)
	if len(devices) != count {
		t.Fatalf("%d devices", len(devices))
	}
	var fronts []*os.File
	for i, device := range devices {
		front := l.Open(device, os.O_RDWR)
		defer front.Close()
		l.write(front, Stamp(Buffer(Block), 0, uint64(i+1)), 0)
		fronts = append(fronts, front)
	}
	got := Buffer(count * Block)
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		began := time.Now()
		l.Stop(signal)
		l.Spawn()
		answers := make(chan error, count)
		for i, front := range fronts {
			go func() { _, err := front.ReadAt(got[i*Block:][:Block], 0); answers <- err }()
		}
		for range fronts {
			l.Must(l.outcome(answers))
		}
		l.Within(fmt.Sprintf("the longest pause of %d devices after the daemon is %v", count, signal), time.Since(began), 5*time.Second)
		for i, front := range fronts {
			if !bytes.Equal(got[i*Block:][:Block], Stamp(make([]byte, Block), 0, uint64(i+1))) {
				t.Fatalf("WRONG BYTES from %s", front.Name())
			}
		}
		clear(got)
	}
}

func TestDaemonRestartsUnderQemu(t *testing.T) {
	l := Start(t, Local)
	l.Target("target lun 0 16M")
	// The group must get through every folder that the daemon makes.
	l.Must(os.RemoveAll("/run/srpd"))
	l.Config = "socket_group = '4242'"
	l.StartDaemon("sh", "-c", `umask 077; exec "$@"`, "sh")
	l.Login("--export", "socket", "--name", "vm", Spec)

	qemu := exec.Command("setpriv", "--reuid=4242", "--regid=4242", "--clear-groups", "qemu-io", "--image-opts", l.Srpd("qemu", "vm"))
	commands, err := qemu.StdinPipe()
	l.Must(err)
	output, err := qemu.StdoutPipe()
	l.Must(err)
	qemu.Stderr = qemu.Stdout
	l.Must(qemu.Start())
	answers := bufio.NewScanner(output)
	write := func(n int) { fmt.Fprintf(commands, "write -P %d %d 4k\n", n, n*Block) }
	written := func() {
		t.Helper()
		if !answers.Scan() || !strings.Contains(answers.Text(), "wrote 4096/4096") || !answers.Scan() {
			t.Fatalf("qemu says %q", answers.Text())
		}
	}
	write(1)
	written()

	l.Stop(syscall.SIGTERM)
	write(2)
	l.StartDaemon()
	written()

	// A kill, with a write in hand and the target away when the next daemon starts.
	l.Target("target off")
	write(3)
	l.Stop(syscall.SIGKILL)
	l.StartDaemon()
	l.Await("qemu to reconnect", Patience, func() bool { return l.Sh("ss -xH | grep -c srpd/exports || true") != "0" })
	l.Target("target on")
	written()

	l.Must(commands.Close())
	l.Must(qemu.Wait())
	l.Sh(`qemu-io -r -f raw -c 'read -P 1 4k 4k' -c 'read -P 2 8k 4k' -c 'read -P 3 12k 4k' $1`, backingFile(0))
}
