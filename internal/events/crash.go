package events

import (
	"os"
	"runtime/debug"
)

const crashName, lastCrashName = "crash", "crash.old"

// KeepCrash has Go write its last words here too, if this process panics, faults or is aborted. Those of
// the last process that did are kept beside them.
func (h History) KeepCrash() error {
	if info, err := os.Stat(h.path(crashName)); err == nil && info.Size() > 0 {
		if err := os.Rename(h.path(crashName), h.path(lastCrashName)); err != nil {
			return err
		}
	}
	file, err := os.OpenFile(h.path(crashName), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	return debug.SetCrashOutput(file, debug.CrashOptions{})
}

// Crashes names the files that may hold a crash, oldest first.
func (h History) Crashes() []string { return []string{h.path(lastCrashName), h.path(crashName)} }
