package daemon

// Every name that srpd prints for a disk is taken wherever a device is meant.

import (
	"cmp"
	"maps"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/export"
)

// diskNames are those of one disk. Any but the ID may be empty.
type diskNames struct {
	id          initiator.DiskID
	wwid, alias string
	path        string // The device node or the URI.
}

// A deviceQuery is a name, read once in each way that it can be meant.
type deviceQuery struct{ name, wwid, alias, socket string }

func parseDeviceQuery(name string) deviceQuery {
	q := deviceQuery{name: name, alias: strings.TrimPrefix(name, export.AliasDir), socket: cmp.Or(socketOf(name), name)}
	if wwid, ok := config.ParseWWID(name); ok {
		q.wwid = wwid
	}
	if filepath.Base(filepath.Dir(q.socket)) == "by-alias" {
		q.alias = filepath.Base(q.socket)
	}
	return q
}

// socketOf gives nothing for what is not an export's URI.
func socketOf(uri string) string {
	if !strings.HasPrefix(uri, export.URIScheme) {
		return ""
	}
	parsed, err := url.Parse(uri)
	if err != nil {
		return ""
	}
	return parsed.Query().Get("socket")
}

func (q deviceQuery) matches(n diskNames) bool {
	is := func(asked, own string) bool { return own != "" && asked == own }
	return is(q.name, string(n.id)) || is(q.name, export.NamePrefix+string(n.id)) || is(q.name, export.Link(n.id)) ||
		is(q.name, n.wwid) || is(q.wwid, n.wwid) || is(q.alias, n.alias) ||
		is(q.name, n.path) || is("/dev/"+q.name, n.path) || is(q.socket, socketOf(n.path))
}

func (v view) namesOf(id initiator.DiskID) diskNames {
	dev := v.devices[id]
	n := diskNames{id: id, wwid: v.snapshot.Disk(id).WWID, alias: dev.alias}
	if dev.export != nil {
		n.path = dev.export.Path()
	}
	return n
}

// detachedDisks lists them by ID, whether or not a target offers them now.
func (v view) detachedDisks() (all []diskNames) {
	wwids := map[initiator.DiskID]string{}
	for id, attached := range v.attached {
		if !attached && !v.remembers(id) {
			prefix, _, _ := strings.Cut(string(id), "-")
			wwids[id] = parseDeviceQuery(prefix).wwid
		}
	}
	for _, st := range v.snapshot.Disks {
		if v.isDetached(st.Info) {
			wwids[st.ID] = st.WWID
		}
	}
	if len(wwids) == 0 {
		return nil
	}
	aliases := v.aliases()
	for _, id := range slices.Sorted(maps.Keys(wwids)) {
		was := v.removed.disk(id)
		n := diskNames{id: id, wwid: wwids[id], alias: aliases[id], path: was.path}
		if v.snapshot.Disk(id).State == initiator.DiskClosed {
			n.alias = cmp.Or(v.config.LUNs[config.LUNName{WWID: n.wwid}].Alias, was.alias)
		}
		all = append(all, n)
	}
	return all
}

// disksNamed gives several only for a WWID that twins share. A device node or an alias that has passed
// from a detached disk to another means the other.
func (v view) disksNamed(name string) (ids []initiator.DiskID) {
	q := parseDeviceQuery(name)
	aliases := v.aliases()
	for _, st := range v.snapshot.Disks {
		n := v.namesOf(st.ID)
		if n.path == "" {
			n.alias = aliases[st.ID]
		}
		if !v.isDetached(st.Info) && (v.remembers(st.ID) || len(v.lunsOf(st.ID)) > 0) && q.matches(n) {
			ids = append(ids, st.ID)
		}
	}
	if len(ids) > 0 && q.wwid == "" {
		return ids
	}
	for _, n := range v.detachedDisks() {
		if q.matches(n) {
			ids = append(ids, n.id)
		}
	}
	return ids
}

// selectDisk stands for every path of every target that serves the disk.
func (v view) selectDisk(name string) (selection, error) {
	ids := v.disksNamed(name)
	if len(ids) == 0 {
		return selection{}, notFound("no target, path or device is named %.200q; see 'srpd list'", name)
	}
	if len(ids) > 1 {
		return selection{}, invalid("%.200s names %d disks; give one of the IDs %s", name, len(ids), ids)
	}
	s := selection{disk: ids[0]}
	for _, p := range v.pathsOf(s.disk) {
		if !slices.Contains(s.paths, p) {
			s.paths = append(s.paths, p.target.paths...)
		}
	}
	return s, nil
}

// maxRemoved bounds each list of a removedNames. A full one starts anew.
const maxRemoved = 4 * initiator.MaxLUNs

// removedNames tells a command that is repeated from one that is misspelt. It is safe for concurrent use.
type removedNames struct {
	mu     sync.Mutex
	disks  map[initiator.DiskID]diskNames
	byPath map[string]initiator.DiskID // The last to have had each.
	others map[string]bool
}

func (r *removedNames) addDisk(n diskNames) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.disks == nil || len(r.disks) >= maxRemoved {
		r.disks, r.byPath = map[initiator.DiskID]diskNames{}, map[string]initiator.DiskID{}
	}
	if earlier, ok := r.disks[r.byPath[n.path]]; ok && earlier.path == n.path {
		earlier.path = ""
		r.disks[earlier.id] = earlier
	}
	r.disks[n.id], r.byPath[n.path] = n, n.id
}

func (r *removedNames) add(names ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.others == nil || len(r.others) >= maxRemoved {
		r.others = map[string]bool{}
	}
	for _, name := range names {
		r.others[name] = true
	}
}

func (r *removedNames) disk(id initiator.DiskID) diskNames {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.disks[id]
}

func (r *removedNames) has(name string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.others[name] || slices.ContainsFunc(slices.Collect(maps.Values(r.disks)), parseDeviceQuery(name).matches)
}
