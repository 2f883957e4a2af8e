// Command srpd serves the LUNs of SRP targets as local block devices, and controls the daemon that
// does so.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"srpd/internal/control"
	"srpd/internal/export/blockdev"
	"srpd/internal/export/nbddev"
	"srpd/internal/export/nbddev/resize"
	"srpd/internal/export/ublkdev"
	"srpd/internal/process"
	"srpd/internal/rootfs"
	"srpd/internal/text"
)

// version is set by the linker in a release.
var version string

func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

func isAgent() bool { return len(os.Args) == 2 && os.Args[1] == blockdev.AgentCommand }

func init() {
	if isAgent() {
		runtime.LockOSThread() // So that main runs on the main thread.
	}
}

// runAgent is the daemon's helper process.
func runAgent() {
	// Neither a shutdown's sweep of signals nor the daemon's end should cut a job short.
	signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGPIPE)
	_ = process.DeferUnmounts() // The daemon has warned of a failure.
	blockdev.RunAgent(os.Stdin, os.Stdout, blockdev.DriverJobs{
		nbddev.ResizeJob:   blockdev.OnCallersThread(resize.Job.Run),
		ublkdev.ControlJob: blockdev.OnAnyThread(ublkdev.Job.Run),
	})
}

// Exit codes. Scripts depend on them.
const (
	exitFailed      = 1
	exitInvalid     = 2
	exitNoDaemon    = 3
	exitNoPrivilege = 4
	exitNotFound    = 5
	exitBusy        = 6
	exitConflict    = 7
	exitUnsupported = 8
	exitTimedOut    = 9
)

const exitCodeHelp = `Exit codes:
  0  success
  1  the operation failed, or doctor found a fault
  2  the command line, target string or config file is wrong
  3  the daemon is not running
  4  the caller may not use the control socket
  5  no such target, path or device
  6  a device is in use, or would lose its last working path
  7  a reservation, or the lack of a key, forbids it
  8  the target has no persistent reservations
  9  wait ran out of time`

func main() {
	switch {
	case isAgent():
		runAgent()
		return
	case os.Args[0] == rootfs.SupervisorName:
		rootfs.Supervise()
	case len(os.Args) == 2 && os.Args[0] == rootfs.SwapOffName:
		if err := rootfs.SwapOff(os.Args[1]); err != nil {
			fmt.Fprint(os.Stderr, err)
			os.Exit(exitFailed)
		}
		return
	case len(os.Args) == 2 && os.Args[1] == rootfs.StartCommand:
		if rootfs.Start() != nil {
			os.Exit(exitFailed)
		}
		return
	}
	root := newRootCommand()
	if filepath.Base(os.Args[0]) == fenceAgentName {
		root.SetArgs(append([]string{"fence-agent"}, os.Args[1:]...))
	}
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		started = err == nil
		return err
	}
	cmd, err := root.ExecuteC()
	if err == nil {
		return
	}
	// Cobra indents its suggestions with tabs.
	message := strings.ReplaceAll(strings.TrimSpace(err.Error()), "\t", "  ")
	fmt.Fprintln(os.Stderr, "srpd:", text.CleanLines(message))
	if cmd.Name() == "fence-agent" {
		os.Exit(exitFenceFailed) // To a cluster manager, 2 means that a node is off.
	}
	if !started {
		fmt.Fprintf(os.Stderr, "See \"%s --help\".\n", cmd.CommandPath())
		os.Exit(exitInvalid)
	}
	os.Exit(exitCode(err))
}

func exitCode(err error) int {
	if failure, ok := errors.AsType[*control.Error](err); ok {
		switch failure.Code {
		case control.CodeInvalid:
			return exitInvalid
		case control.CodeNotFound:
			return exitNotFound
		case control.CodeBusy:
			return exitBusy
		case control.CodeConflict:
			return exitConflict
		case control.CodeUnsupported:
			return exitUnsupported
		}
	}
	switch {
	case errors.Is(err, control.ErrNoDaemon):
		return exitNoDaemon
	case errors.Is(err, control.ErrNoPrivilege):
		return exitNoPrivilege
	case errors.Is(err, errNotReady):
		return exitTimedOut
	}
	return exitFailed
}

// invalidInput marks an error as the user's own mistake.
func invalidInput(err error) error {
	return &control.Error{Code: control.CodeInvalid, Message: err.Error()}
}
