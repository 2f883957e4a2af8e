package rootfs

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// StartCommand is the argument with which the initrd runs srpd, which must then call Start.
	StartCommand = "root-start"
	// SupervisorName is the name under which srpd must call Supervise. With the "@", systemd's kill sweeps
	// spare a process. Without "srpd", so does "pkill srpd".
	SupervisorName = "@root-supervisor"
	// SwapOffName is the name under which srpd must call SwapOff with its argument, and print any error.
	SwapOffName = "@root-swapoff"
	// InstanceName is the name under which "srpd daemon" is the root instance.
	InstanceName = "@srpd"

	// filesList names what srpd needs to run, itself included. The initrd's hooks write it.
	filesList         = "/etc/srpd/root-files"
	program           = "/usr/bin/srpd"
	supervisorProgram = "/root-supervisor"
)

// Start leaves the supervisor running. It reports a failure on the console too.
func Start() error {
	err := start()
	if err != nil {
		say(urgent, "cannot serve the root: "+err.Error())
	}
	return err
}

func start() error {
	if _, err := ReadSettings(); err != nil {
		return err
	}
	if err := forbidSleep(); err != nil {
		return fmt.Errorf("forbid hibernation: %w", err)
	}
	if err := leaveUnit(); err != nil {
		return fmt.Errorf("leave the initrd's unit: %w", err)
	}
	runtime.LockOSThread() // For good, since this thread gets a root that the others lack.
	if err := enterOwnRoot(); err != nil {
		return fmt.Errorf("make a root in memory: %w", err)
	}
	supervisor := exec.Cmd{Path: supervisorProgram, Args: []string{SupervisorName}, Env: []string{}, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	if err := errors.Join(os.MkdirAll(filepath.Dir(waitingFile), 0o755), os.WriteFile(waitingFile, nil, 0o644)); err != nil {
		return err
	}
	if err := supervisor.Start(); err != nil {
		return errors.Join(err, os.Remove(waitingFile))
	}
	return nil
}

// forbidSleep acts on the /sys that the initrd hands on. Going to sleep freezes the daemon before the
// last write, and waking from disk would replace it.
func forbidSleep() error {
	const dir = "/sys/power"
	err := unix.Mount(dir, dir, "", unix.MS_BIND, "")
	if errors.Is(err, unix.ENOENT) {
		return nil
	} else if err != nil {
		return err
	}
	return unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "")
}

// leaveUnit moves to the top control group, where systemd stops nothing. An initrd without systemd has none.
func leaveUnit() error {
	for _, top := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd"} {
		file := filepath.Join(top, "cgroup.procs")
		if unix.Access(file, unix.F_OK) != nil {
			continue
		}
		if err := os.WriteFile(file, []byte("0"), 0); err != nil {
			return err
		}
	}
	return nil
}

// enterOwnRoot makes a mount namespace that will never have the root's mount, and a root that switch-root
// does not empty. That is a ramfs, since a tmpfs can be swapped out.
func enterOwnRoot() error {
	root, err := os.MkdirTemp("/", "srpd")
	if err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_FS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := unix.Mount("srpd", root, "ramfs", 0, "mode=755"); err != nil {
		return err
	}
	if err := copyFiles(root); err != nil {
		return err
	}
	for _, dir := range []string{"/dev", "/proc", "/run", "/sys"} {
		if err := errors.Join(os.Mkdir(root+dir, 0o755), unix.Mount(dir, root+dir, "", unix.MS_BIND|unix.MS_REC, "")); err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
	}
	if err := unix.Chdir(root); err != nil {
		return err
	}
	// Left where it is, it would be unmounted when the initrd's folders are deleted.
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	return unix.Chroot(".")
}

func copyFiles(root string) error {
	names, err := os.ReadFile(filesList)
	if err != nil {
		return err
	}
	for _, name := range strings.Fields(string(names)) {
		data, err := os.ReadFile(name)
		if err == nil {
			err = os.MkdirAll(filepath.Dir(root+name), 0o755)
		}
		if err == nil {
			err = os.WriteFile(root+name, data, 0o755)
		}
		if err != nil {
			return err
		}
	}
	return os.Link(root+program, root+supervisorProgram)
}
