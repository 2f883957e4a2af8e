package discovery

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"srpd/initiator"
	"srpd/transport"
	"srpd/transport/subnet"
)

const (
	// maxMisses is how many probes in a row may fail before a port's targets are forgotten.
	maxMisses = 3
	// recordLag is how long a trap outweighs the administrator's records, which follow it late.
	recordLag = 3 * time.Second
)

// A table holds what is known of the remote ports that one local port reaches. Probes overlap and
// end in any order, so each fact carries the time at which it was asked for and the newest wins.
type table struct {
	mu      sync.Mutex
	entries map[subnet.LID]*entry
}

// An entry outlives its port, so that a late answer cannot bring the port back.
type entry struct {
	asked    time.Time
	trapped  time.Time
	gid      transport.GID
	heard    []Found // For each partition.
	chosen   []Found // For each service.
	silent   bool
	misses   int
	problems string
}

// An update says what recording a probe changed.
type update struct {
	changed     bool
	newProblems string
}

func (t *table) entryLocked(lid subnet.LID) *entry {
	if t.entries[lid] == nil {
		if t.entries == nil {
			t.entries = map[subnet.LID]*entry{}
		}
		t.entries[lid] = &entry{}
	}
	return t.entries[lid]
}

// record takes the result of a probe that began at asked.
func (t *table) record(r *Remote, asked time.Time) update {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entryLocked(r.LID)
	if asked.Before(e.asked) {
		return update{}
	}
	heard := slices.Clone(r.Found)
	if len(r.unsure) == 0 {
		e.misses = 0
	} else if e.misses++; e.misses < maxMisses && (r.GID == e.gid || r.GID == transport.GID{}) {
		// One lost datagram should neither hide a target nor move it to another partition.
		for _, old := range e.heard {
			if slices.Contains(r.unsure, old.Target.Address.PKey) {
				heard = append(heard, old)
			}
		}
	}
	if r.GID != (transport.GID{}) {
		e.gid = r.GID
	}
	before := e.chosen
	e.asked, e.silent = asked, r.Silent
	e.heard, e.chosen = choosePKeys(heard, before)

	u := update{changed: !slices.EqualFunc(before, e.chosen, func(a, b Found) bool {
		return a.Target == b.Target && a.Description == b.Description && slices.Equal(a.OtherPKeys, b.OtherPKeys)
	})}
	problems := ""
	if err := errors.Join(r.Problems...); err != nil {
		problems = err.Error()
	}
	if problems != e.problems {
		e.problems, u.newProblems = problems, problems
	}
	return u
}

// A service is a Found without its partition.
type service struct {
	dgid transport.GID
	id   transport.ServiceID
	port initiator.PortID
}

func serviceOf(f *Found) service {
	return service{f.Target.Address.DGID, f.Target.Address.ServiceID, f.Target.TargetID()}
}

// choosePKeys drops repeats from heard, and picks one partition for each service: the one picked
// before if it still leads there, or else the first.
func choosePKeys(heard, before []Found) (unique, chosen []Found) {
	earlier := make(map[service]transport.PKey, len(before))
	for i := range before {
		earlier[serviceOf(&before[i])] = before[i].Target.Address.PKey
	}
	index := make(map[service]int, len(heard))
	for _, f := range heard {
		s, pkey := serviceOf(&f), f.Target.Address.PKey
		i, known := index[s]
		if !known {
			index[s] = len(chosen)
			unique, chosen = append(unique, f), append(chosen, f)
			continue
		}
		c := &chosen[i]
		if pkey == c.Target.Address.PKey || slices.Contains(c.OtherPKeys, pkey) {
			continue
		}
		unique = append(unique, f)
		if pkey == earlier[s] {
			pkey, c.Target.Address.PKey = c.Target.Address.PKey, pkey
		}
		c.OtherPKeys = append(c.OtherPKeys, pkey)
	}
	return unique, chosen
}

// trapped notes that a trap has just reported the port.
func (t *table) trapped(lid subnet.LID, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entryLocked(lid).trapped = now
}

// forget empties the entries that were gone at asked, and reports whether any had targets.
func (t *table) forget(asked time.Time, gone func(subnet.LID, *entry) bool) (changed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for lid, e := range t.entries {
		if !asked.Before(e.asked) && gone(lid, e) {
			changed = changed || len(e.chosen) > 0
			*e = entry{asked: asked}
		}
	}
	return changed
}

// keepOnly forgets the ports that are missing from the administrator's list.
func (t *table) keepOnly(lids []subnet.LID, asked time.Time) (changed bool) {
	listed := make(map[subnet.LID]bool, len(lids))
	for _, lid := range lids {
		listed[lid] = true
	}
	return t.forget(asked, func(lid subnet.LID, e *entry) bool { return !listed[lid] && asked.Sub(e.trapped) > recordLag })
}

func (t *table) found() []Found {
	t.mu.Lock()
	defer t.mu.Unlock()
	var all []Found
	seen := map[transport.GID]bool{} // A port that has moved stands under two LIDs until the next scan.
	for _, lid := range slices.Sorted(maps.Keys(t.entries)) {
		if e := t.entries[lid]; len(e.chosen) > 0 && !seen[e.gid] {
			seen[e.gid] = true
			all = append(all, e.chosen...)
		}
	}
	return all
}

func (t *table) count() (targets, silent int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.entries {
		targets += len(e.chosen)
		if e.silent {
			silent++
		}
	}
	return targets, silent
}
