package daemon

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
)

const targetSubject = "target "

// A settingName is a key of one part of a config. A path's is told from the others by the path itself.
type settingName struct{ of, key, path string }

// A flatConfig has every setting in words, so that two can be compared.
type flatConfig struct {
	values  map[settingName]string
	targets map[string]bool
}

// configInForce has the targets that the daemon holds, which a logout or a device in use can make
// differ from those of the last file.
func (m *model) configInForce() flatConfig {
	var targets []config.Target
	for _, t := range m.targets {
		if t.origin != control.OriginConfig {
			continue
		}
		held := config.Target{Name: t.name, Options: t.options}
		for _, p := range t.paths {
			held.Paths = append(held.Paths, p.spec)
		}
		targets = append(targets, held)
	}
	return flatten(m.config, targets)
}

func flatten(c *config.Config, targets []config.Target) flatConfig {
	f := flatConfig{map[settingName]string{}, map[string]bool{}}
	set := func(of string, pairs [][2]string) {
		for _, pair := range pairs {
			f.values[settingName{of: of, key: pair[0]}] = pair[1]
		}
	}
	set("", [][2]string{
		{"metrics_listen", c.MetricsListen}, {"socket_group", c.SocketGroup}, {"log_level", c.LogLevel},
		{"buffer_bytes", numberWord(c.BufferBytes)}, {"io_threads", numberWord(int64(c.IOThreads))},
	})
	set("defaults", optionWords(c.Defaults))
	set("discovery", [][2]string{
		{"auto_login", strconv.FormatBool(c.Discovery.AutoLogin)}, {"interval", c.Discovery.Interval.String()},
		{"rules", rulesWord(c.Discovery.Rules)},
	})
	for _, t := range targets {
		of := targetSubject + t.Name
		f.targets[of] = true
		set(of, optionWords(t.Options))
		for i, spec := range t.Paths {
			// Of two spellings of one path, the last is in force.
			if !slices.ContainsFunc(t.Paths[i+1:], func(later initiator.Target) bool { return config.SamePath(spec, later) }) {
				path := config.FormatTarget(spec)
				f.values[settingName{of, "path", path}] = path
			}
		}
	}
	for name, table := range c.LUNs {
		for key, value := range table.Settings() {
			f.values[settingName{of: name.String(), key: key}] = value
		}
	}
	return f
}

func numberWord(n int64) string {
	if n == 0 {
		return ""
	}
	return strconv.FormatInt(n, 10)
}

// rulesWord has a digest, since there may be thousands.
func rulesWord(rules config.Rules) string {
	if len(rules) == 0 {
		return ""
	}
	return fmt.Sprintf("%d with digest %.4x", len(rules), sha256.Sum256(fmt.Appendf(nil, "%v", rules)))
}

// changesTo gives only the paths of a target that comes or goes, and not each of its options.
func (f flatConfig) changesTo(next flatConfig) []control.Change {
	changes := []control.Change{}
	compare := func(name settingName) {
		from, to := f.values[name], next.values[name]
		if from != to && (name.path != "" || f.targets[name.of] == next.targets[name.of]) {
			changes = append(changes, control.Change{Of: name.of, Key: name.key, From: from, To: to})
		}
	}
	for name := range f.values {
		compare(name)
	}
	for name := range next.values {
		if _, compared := f.values[name]; !compared {
			compare(name)
		}
	}
	slices.SortFunc(changes, func(a, b control.Change) int {
		return cmp.Or(cmp.Compare(a.Of, b.Of), cmp.Compare(a.Key, b.Key), cmp.Compare(a.To, b.To), cmp.Compare(a.From, b.From))
	})
	return changes
}

// resultOfChange has no notes.
func (f flatConfig) resultOfChange(next flatConfig) control.ReloadResult {
	r := control.ReloadResult{Added: []string{}, Changed: []string{}, Removed: []string{}, Changes: f.changesTo(next)}
	r.Modified = len(r.Changes) > 0
	for i, c := range r.Changes {
		name, isTarget := strings.CutPrefix(c.Of, targetSubject)
		switch {
		case !isTarget || i > 0 && r.Changes[i-1].Of == c.Of:
		case !f.targets[c.Of]:
			r.Added = append(r.Added, name)
		case !next.targets[c.Of]:
			r.Removed = append(r.Removed, name)
		default:
			r.Changed = append(r.Changed, name)
		}
	}
	return r
}
