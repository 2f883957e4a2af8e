//go:build lab

package lab

import (
	"context"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"srpd/internal/control"
)

const (
	daemonLog     = "/run/srpd-lab.log"
	configFile    = "/run/srpd-lab.toml"
	controlSocket = "/run/srpd/control.sock"
	stateDir      = "/var/lib/srpd"

	// Spec and Spec1 are the target's two ports, as "target spec" prints them.
	Spec  = targetID + ",dest=192.0.2.1:5555"
	Spec1 = targetID + ",dest=198.51.100.1:5555"

	targetID = "id_ext=000000fffe000001,ioc_guid=000000fffe000001"
	// Patience bounds a wait that should take a second or two.
	Patience = 45 * time.Second
)

type daemon struct {
	cmd    *exec.Cmd
	exited chan struct{}
}

// Spawn starts the daemon, under a wrapper command if one is given, and does not wait for it.
func (l *Lab) Spawn(wrapper ...string) {
	l.Helper()
	log, err := os.OpenFile(daemonLog, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	l.Must(err)
	defer log.Close()
	args := append(wrapper, "srpd", "daemon")
	if l.Config != "" {
		l.Must(os.WriteFile(configFile, []byte(l.Config), 0o644))
		args = append(args, "--config", configFile)
	}
	d := &daemon{cmd: exec.Command(args[0], args[1:]...), exited: make(chan struct{})}
	d.cmd.Stdout, d.cmd.Stderr = log, log
	l.Must(d.cmd.Start())
	go func() {
		_ = d.cmd.Wait() // Stop reads the status.
		close(d.exited)
	}()
	l.daemon = d
}

// StartDaemon starts the daemon and waits for its control socket.
func (l *Lab) StartDaemon(wrapper ...string) {
	l.Helper()
	l.Spawn(wrapper...)
	l.Await("the control socket", Patience, func() bool {
		select {
		case <-l.daemon.exited:
			l.Fatalf("the daemon ended: %v", l.daemon.cmd.ProcessState)
		default:
		}
		conn, err := net.Dial("unix", controlSocket)
		if err == nil {
			conn.Close()
		}
		return err == nil
	})
}

// PID is the daemon's process ID.
func (l *Lab) PID() int { return l.daemon.cmd.Process.Pid }

// Stop ends the daemon with SIGKILL, or with SIGTERM, after which it must exit cleanly.
func (l *Lab) Stop(signal syscall.Signal) {
	l.Helper()
	d := l.daemon
	if d == nil {
		l.Fatal("no daemon is running")
	}
	l.Must(d.cmd.Process.Signal(signal))
	select {
	case <-d.exited:
	case <-time.After(Patience):
		l.Fatalf("the daemon outlived %v by %v", signal, Patience)
	}
	l.daemon = nil
	if signal == syscall.SIGTERM && !d.cmd.ProcessState.Success() {
		l.Fatalf("after SIGTERM the daemon ended with %v", d.cmd.ProcessState)
	}
}

// Freeze stops the daemon until SIGCONT. The signal reaches one thread, and the others run on until that has run.
func (l *Lab) Freeze() {
	l.Helper()
	l.Must(l.daemon.cmd.Process.Signal(syscall.SIGSTOP))
	l.Must(unix.Waitid(unix.P_PID, l.PID(), new(unix.Siginfo), unix.WSTOPPED|unix.WNOWAIT, nil))
}

// Srpd runs a command that must succeed, and returns its standard output.
func (l *Lab) Srpd(args ...string) string {
	l.Helper()
	var stderr strings.Builder
	cmd := exec.Command("srpd", args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		l.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// Refused runs a script that must fail, with a message that matches every pattern.
func (l *Lab) Refused(machine Machine, script string, patterns ...string) {
	l.Helper()
	out, err := machine(script)
	if err == nil {
		l.Fatalf("%s succeeded:\n%s", script, out)
	}
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?i)" + pattern).MatchString(out) {
			l.Errorf("%s: the message does not match %q:\n%s", script, pattern, out)
		}
	}
}

// Login starts the daemon if need be, logs in, and returns the devices in LUN order.
func (l *Lab) Login(args ...string) []string {
	l.Helper()
	if *useKernel {
		return l.kernelLogin()
	}
	if l.daemon == nil {
		l.StartDaemon()
	}
	if overUblk() && !slices.Contains(args, "--export") {
		args = append([]string{"--export", "ublk"}, args...)
	}
	devices := strings.Fields(l.Srpd(append([]string{"login", "-q"}, args...)...))
	if len(devices) == 0 {
		l.Fatal("login printed no device")
	}
	return devices
}

func (l *Lab) kernelLogin() []string {
	l.Helper()
	return strings.Fields(l.Sh(`modprobe -a ib_srp sd_mod
		echo 1 >/sys/module/ib_srp/parameters/reconnect_delay
		echo off >/sys/module/ib_srp/parameters/fast_io_fail_tmo
		echo -n "$1,ch_count=1,tl_retry_count=2" >/sys/class/infiniband_srp/srp-rxe0-1/add_target
		sleep 2
		for disk in /sys/class/scsi_device/*/device/block/*; do echo /dev/${disk##*/}; done`, Spec))
}

// Status is what "srpd list --json" prints. Starting that would take half a second under emulation.
func (l *Lab) Status() control.Status {
	l.Helper()
	status, err := control.NewClient(controlSocket).Status(context.Background())
	l.Must(err)
	return status
}

// Device is the status of the device at a path.
func (l *Lab) Device(path string) control.Device {
	l.Helper()
	for _, device := range l.Status().Devices {
		if device.Path == path {
			return device
		}
	}
	l.Fatalf("srpd does not list %s", path)
	panic("unreachable")
}

// AwaitState waits until a device is in a state.
func (l *Lab) AwaitState(path string, state control.DeviceState) {
	l.Helper()
	l.Await(path+" to be "+string(state), Patience, func() bool {
		// A new daemon answers before it has taken its devices over.
		return slices.ContainsFunc(l.Status().Devices, func(d control.Device) bool { return d.Path == path && d.State == state })
	})
}

// LogOutAndStop logs out of everything, checks that no device is left, and stops the daemon.
func (l *Lab) LogOutAndStop() {
	l.Helper()
	if *useKernel {
		l.Sh("shopt -s nullglob; for port in /sys/class/srp_remote_ports/*; do echo 1 >$port/delete; sleep 1; done")
	}
	if l.daemon == nil {
		return
	}
	for _, target := range l.Status().Targets {
		l.Srpd("logout", target.Name)
	}
	l.Await("the devices to go", Patience, func() bool { return len(kernelDevices()) == 0 })
	l.Stop(syscall.SIGTERM)
	l.Must(os.RemoveAll(stateDir))
}
