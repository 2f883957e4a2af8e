package daemon

import (
	"fmt"
	"slices"

	"srpd/config"
	"srpd/internal/text"
)

// maxSuggested bounds the search for a misspelt name, which every status repeats.
const maxSuggested = 16

// unmatchedLUNs describes each [[lun]] that applies to nothing. One wrong letter there can leave a shared
// LUN exclusive. It leaves out a table that a login which is under way may yet match.
func (v view) unmatchedLUNs() (all []string) {
	if len(v.config.LUNs) == 0 {
		return nil
	}
	offered := map[config.LUNName]bool{}
	for _, st := range v.snapshot.Disks {
		offered[config.LUNName{WWID: st.WWID}] = true
	}
	var targets []string
	scanned := map[string]bool{} // It has an entry for each target.
	loggingIn := false
	for _, t := range v.targets {
		targets = append(targets, t.name)
		for _, p := range t.paths {
			st := v.snapshot.Session(p.session)
			scanned[t.name] = scanned[t.name] || st.Scanned
			loggingIn = loggingIn || !p.disabled && !st.Scanned && st.Failures == 0
			for _, lun := range st.Paths {
				offered[config.LUNName{Target: t.name, Number: lun.LUN}] = true
			}
		}
	}
	if len(targets) > maxSuggested {
		targets = nil
	}
	for name, table := range v.config.LUNs {
		var why string
		switch isScanned, exists := scanned[name.Target]; {
		case offered[name]:
			continue
		case name.WWID != "" && !loggingIn:
			why = "no target offers the WWID " + name.WWID
		case name.WWID == "" && !exists:
			why = "no target is named " + name.Target + config.NearestTarget(name.Target, targets)
		case isScanned:
			why = fmt.Sprintf("%s gives this host no LUN %v", name.Target, name.Number)
		default:
			continue
		}
		all = append(all, text.Clean(fmt.Sprintf("the [[lun]] on %v matches nothing: %s", table.At, why)))
	}
	slices.Sort(all)
	return all
}
