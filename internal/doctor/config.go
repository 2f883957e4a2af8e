package doctor

import (
	"fmt"
	"strings"
)

func firstLine(s string) string {
	first, _, _ := strings.Cut(s, "\n")
	return first
}

func (e *exam) configFile() {
	if e.ConfigErr == nil {
		e.ok("config", "no mistakes")
		return
	}
	e.add(Fail, "config", firstLine(e.ConfigErr.Error()), fmt.Sprintf(`correct the file; "srpd config check %s" lists every mistake`, e.ConfigFile))
}

// configInForce compares what the daemon runs on with what was written.
func (e *exam) configInForce() {
	c := e.Status.Config
	if c.Error != "" {
		e.add(Fail, "config", "the daemon runs on its last good config, since it refused this: "+firstLine(c.Error),
			`correct the file, then "srpd reload"`)
	}
	if len(e.Unapplied) > 0 {
		more := ""
		if len(e.Unapplied) > 1 {
			more = fmt.Sprintf(", and %d more", len(e.Unapplied)-1)
		}
		e.add(Warn, "config", fmt.Sprintf("the daemon has not applied what its config says: %v%s", e.Unapplied[0], more),
			`"srpd reload --dry-run" lists the changes, and "srpd reload" makes them`)
	}
	for _, key := range c.AwaitRestart {
		e.add(Warn, "config", "the new "+key+" is not in force", `"systemctl restart srpd"; devices and mounts stay`)
	}
	for _, table := range c.UnmatchedLUNs {
		e.add(Warn, "config", table, `compare it with "srpd list", then "srpd reload"; none of its settings applies meanwhile`)
	}
}
