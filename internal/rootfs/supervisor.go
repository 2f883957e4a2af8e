package rootfs

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"srpd/internal/process"
	"srpd/internal/text"
)

const (
	// Socket lies beside the ordinary daemon's, so that the two share the lock of NBD resizes.
	Socket = "/run/srpd/root.sock"
	// waitingFile is there until the root has a device. For so long the initrd's scripts do not give up.
	waitingFile = "/run/srpd/root-waiting"
	// ownDir is in the instance's own root, so a full or emptied /run cannot keep it from starting.
	ownDir = "/var"

	watchdog     = 30 * time.Second
	restartAfter = 200 * time.Millisecond
	remindEvery  = 15 * time.Second
	lookEvery    = 100 * time.Millisecond
)

// A priority is the kernel log's.
type priority string

const (
	urgent  priority = "<3>" // A console shows it in spite of "quiet".
	routine priority = "<6>"
)

// say writes to the kernel's log, which waits for no disk.
func say(p priority, message string) {
	if file, err := os.OpenFile("/dev/kmsg", os.O_WRONLY, 0); err == nil {
		_, _ = fmt.Fprintf(file, "%ssrpd: %.900s\n", p, text.Clean(message))
		_ = file.Close()
	}
}

// Supervise runs the root instance, and starts another whenever it ends or hangs. It never returns.
func Supervise() {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE)
	for _, warning := range process.Protect() {
		say(urgent, warning.Error())
	}
	go awaitDevice()
	go refuseSwap()
	for ; ; time.Sleep(restartAfter) {
		instance := &exec.Cmd{Path: program, Args: []string{InstanceName, "daemon", "--socket", Socket, "--state-dir", ownDir + "/state"}}
		err := run(instance, ownDir, watchdog, say)
		say(urgent, fmt.Sprintf("the root instance has ended (%v); starting another", err))
	}
}

// awaitDevice says what the boot is waiting for, and then lets it go on.
func awaitDevice() {
	settings, _ := ReadSettings() // Start has checked them.
	for reminded := time.Now(); ; time.Sleep(lookEvery) {
		if devices, _ := rootDevices(); len(devices) > 0 {
			_ = os.Remove(waitingFile)
			return
		}
		if time.Since(reminded) >= remindEvery {
			say(urgent, fmt.Sprintf("still waiting for the root, %v", settings))
			reminded = time.Now()
		}
	}
}

// run does for one daemon what systemd would, by the same protocol.
func run(daemon *exec.Cmd, dir string, watchdog time.Duration, log func(priority, string)) error {
	address := &net.UnixAddr{Name: dir + "/notify"}
	_ = os.Remove(address.Name)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	notices, err := net.ListenUnixgram("unixgram", address)
	if err != nil {
		return err
	}
	defer func() { _ = notices.Close() }()
	lines, stderr, err := os.Pipe()
	if err != nil {
		return err
	}
	go passOn(lines, log)
	var pipe unix.Stat_t
	if err = unix.Fstat(int(stderr.Fd()), &pipe); err == nil {
		daemon.Stderr = stderr
		daemon.Env = []string{
			"NOTIFY_SOCKET=" + address.Name, fmt.Sprint("WATCHDOG_USEC=", watchdog.Microseconds()),
			fmt.Sprintf("JOURNAL_STREAM=%d:%d", pipe.Dev, pipe.Ino),
		}
		err = daemon.Start()
	}
	_ = stderr.Close()
	if err != nil {
		return err
	}
	go func() {
		if fallsSilent(notices, watchdog) {
			log(urgent, "the root instance hangs; killing it")
			_ = daemon.Process.Kill()
		}
	}()
	if err := daemon.Wait(); err != nil {
		return err
	}
	return errors.New("it was asked to stop")
}

// fallsSilent is false once the socket is closed.
func fallsSilent(notices *net.UnixConn, limit time.Duration) bool {
	for {
		_ = notices.SetReadDeadline(time.Now().Add(limit))
		if _, err := notices.Read(make([]byte, 64)); err != nil {
			return errors.Is(err, os.ErrDeadlineExceeded)
		}
	}
}

var journalPriority = regexp.MustCompile(`^<(\d)>`)

// passOn puts warnings and errors on the console, since a host whose root waits can show nothing else. Of a
// crash it shows only the first line: the next instance would wait for a slow console.
func passOn(lines *os.File, log func(priority, string)) {
	defer func() { _ = lines.Close() }()
	reader, crashed := bufio.NewReader(lines), false
	for {
		line, err := reader.ReadString('\n')
		if err != nil {
			return
		}
		p, prefix := urgent, journalPriority.FindString(line)
		if prefix >= string(routine) || crashed && prefix == "" {
			p = routine
		}
		crashed = prefix == ""
		log(p, line[len(prefix):len(line)-1])
	}
}
