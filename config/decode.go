package config

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"srpd/initiator"
	"srpd/internal/text"
)

// The keys of each table.
var (
	topKeys       = []string{"metrics_listen", "socket_group", "buffer_bytes", "io_threads", "log_level", "defaults", "discovery", "target", "lun"}
	discoveryKeys = []string{"auto_login", "rules", "rules_file", "interval"}
	optionKeys    = []string{
		"sharing", "hold", "command_timeout", "path_timeout", "fence", "unflushed_writes", "path_policy",
		"read_only", "resume_unidentified", "luns", "export", "reservation_key",
	}
	targetTableKeys = append([]string{"name", "paths"}, optionKeys...)
)

const maxMistakes = 20

// A decoder fills a Config from a tree. It carries on after a mistake, to report them together.
type decoder struct {
	files     []File
	readRules func(path string) ([]byte, error)
	config    *Config
	mistakes  []*lineError

	// Where each name and path was first seen.
	names map[string]*node
	paths map[pathKey][]listedPath
}

func decodeFiles(files []File, readRules func(path string) ([]byte, error)) (*Config, error) {
	d := decoder{files: files, readRules: readRules, config: Default(), names: map[string]*node{}, paths: map[pathKey][]listedPath{}}
	d.config.Sources.TOML = files
	root := &node{kind: unstable.Table}
	for i := range files {
		if tree := d.parseFile(i); tree != nil {
			d.merge(root, tree)
		}
	}
	if len(d.mistakes) == 0 {
		d.top(root)
	}
	for i := 0; i < len(files) && len(d.mistakes) == 0; i++ {
		if mistake := checkTOML(text.Decode(files[i].Data)); mistake != nil {
			mistake.file = i
			d.mistakes = append(d.mistakes, mistake)
		}
	}
	if len(d.mistakes) > 0 {
		return nil, d.report()
	}
	return d.config, nil
}

func (d *decoder) report() error {
	slices.SortStableFunc(d.mistakes, func(a, b *lineError) int { return cmp.Or(cmp.Compare(a.file, b.file), cmp.Compare(a.line, b.line)) })
	var errs []error
	for _, m := range d.mistakes[:min(len(d.mistakes), maxMistakes)] {
		errs = append(errs, fmt.Errorf("%s:%w", d.files[m.file].Path, m))
	}
	if len(d.mistakes) > maxMistakes {
		errs = append(errs, fmt.Errorf("%s: and more mistakes", d.files[0].Path))
	}
	return errors.Join(errs...)
}

func (d *decoder) fail(n *node, format string, args ...any) {
	if len(d.mistakes) <= maxMistakes {
		d.mistakes = append(d.mistakes, &lineError{n.file, n.line, fmt.Sprintf(format, args...)})
	}
}

// check records an error as text only, so that a missing rules file is not taken for a missing
// config file.
func (d *decoder) check(n *node, err error) bool {
	if err != nil {
		d.fail(n, "%s: %v", n.key, err)
	}
	return err == nil
}

func (d *decoder) note(n *node, note string) {
	if d.files != nil { // Or else the table has been read before.
		d.config.Notes = append(d.config.Notes, fmt.Sprintf("%s:%d: %s", d.files[n.file].Path, n.line, note))
	}
}

// unknown explains a key that is misplaced or misspelt.
func (d *decoder) unknown(n *node, valid []string) {
	var advice string
	switch key := n.key; {
	case key == "lun" && !n.isTableList() && slices.Contains(valid, "number"):
		advice = "is not a key of [[lun]]; write number"
	case key == "lun" && !n.isTableList() && slices.Contains(valid, "luns"):
		advice = "is not an option; write luns"
	case key == "target" && !n.isTableList() && slices.Contains(valid, "name"):
		advice = "is not a key of [[target]]; write name"
	case key == "name" && slices.Contains(valid, "alias"):
		advice = "is not a key of [[lun]]; write alias for the LUN's name, or target for its target's"
	case slices.Contains(topKeys, key):
		advice = "belongs at the top of the file, before any [table]"
	case slices.Contains(optionKeys, key):
		advice = "belongs under [defaults] or [[target]]"
	case slices.Contains(targetTableKeys, key):
		advice = "belongs under [[target]]"
	case slices.Contains(lunKeys, key):
		advice = "belongs under [[lun]]"
	case slices.Contains(discoveryKeys, key):
		advice = "belongs under [discovery]"
	case slices.Contains(targetKeys, key):
		advice = fmt.Sprintf(`belongs inside a target string: under [[target]], write paths = [%s]`, quote(key+"="+n.text+",..."))
	default:
		d.fail(n, "unknown key %s; the nearest valid key is %s", quote(key), nearest(key, valid))
		return
	}
	d.fail(n, "%s %s", n.key, advice)
}

// entries returns what a [table] holds.
func (d *decoder) entries(n *node) []*node {
	if n.kind != unstable.Table {
		d.fail(n, "%s: want a table that starts with the line [%s]", n.key, n.key)
		return nil
	}
	return n.items
}

func (d *decoder) top(root *node) {
	c := d.config
	for _, n := range root.items {
		var err error
		switch n.key {
		case "metrics_listen":
			c.MetricsListen, err = n.listenAddress()
		case "socket_group":
			c.SocketGroup, err = n.str()
		case "buffer_bytes":
			c.BufferBytes, err = n.bufferBytes()
		case "io_threads":
			c.IOThreads, err = n.ioThreads()
		case "log_level":
			levels := []string{"debug", "info", "warn", "error"}
			var i int
			i, err = n.choice(levels...)
			c.LogLevel = levels[i]
		case "defaults":
			for _, e := range d.entries(n) {
				d.option(&c.Defaults, e, optionKeys)
			}
			d.settleSharing(&c.Defaults, n)
			d.recordLines("", n)
		case "discovery":
			d.discovery(n)
		case "target", "lun": // Below, since [defaults] may come after them.
		default:
			d.unknown(n, topKeys)
		}
		d.check(n, err)
	}
	if n := root.entry("target"); n != nil {
		d.targets(n)
	}
	if n := root.entry("lun"); n != nil {
		d.lunTables(n)
	}
}

func (d *decoder) option(o *Options, n *node, valid []string) {
	var (
		i   int
		err error
	)
	switch n.key {
	case "sharing":
		i, err = n.choice(string(initiator.SharingExclusive), string(initiator.SharingShared))
		o.Sharing = []initiator.Sharing{initiator.SharingExclusive, initiator.SharingShared}[i]
	case "hold":
		o.Hold, err = n.hold()
	case "command_timeout":
		o.CommandTimeout, err = n.duration()
	case "path_timeout":
		o.PathTimeout, err = n.duration()
	case "fence":
		i, err = n.choice("lun-reset", "none")
		o.Fence = []initiator.Fence{initiator.FenceLUNReset, initiator.FenceNone}[i]
	case "unflushed_writes":
		i, err = n.choice("replay", "fua", "trust")
		o.Unflushed = []initiator.Unflushed{initiator.UnflushedReplay, initiator.UnflushedFUA, initiator.UnflushedTrust}[i]
	case "path_policy":
		i, err = n.choice("least-busy", "failover")
		o.PathPolicy = []initiator.PathPolicy{initiator.LeastBusy, initiator.Failover}[i]
	case "read_only":
		o.ReadOnly, err = n.boolean()
	case "resume_unidentified":
		_, err = n.boolean()
		d.note(n, "resume_unidentified has no effect, since a LUN with no serial resumes unless its data has changed; remove it")
	case "luns":
		o.LUNs, err = n.luns()
	case "reservation_key":
		o.ReservationKey, err = n.reservationKey()
	case "export":
		i, err = n.choice(string(ExportDevice), string(ExportUblk), string(ExportSocket))
		o.Export = []Export{ExportDevice, ExportUblk, ExportSocket}[i]
	default:
		d.unknown(n, valid)
	}
	d.check(n, err)
}

func (d *decoder) recordLines(target string, table *node) {
	for _, n := range table.items {
		if !slices.Contains(optionKeys, n.key) {
			continue
		}
		if d.config.Lines == nil {
			d.config.Lines = map[OptionName]Place{}
		}
		d.config.Lines[OptionName{target, n.key}] = d.place(n)
	}
}

func (d *decoder) targets(n *node) {
	switch {
	case n.kind != unstable.Array:
		d.fail(n, "target: start each target with the line [[target]], in double brackets")
	case len(n.items) > MaxTargets:
		d.fail(n.items[MaxTargets], "target: more than %d targets", MaxTargets)
	default:
		for _, table := range n.items {
			d.target(table)
		}
	}
}

func (d *decoder) target(table *node) {
	t := Target{Options: d.config.Defaults}
	t.Options.LUNs = slices.Clone(t.Options.LUNs)
	before := len(d.mistakes)
	for _, n := range table.items {
		switch n.key {
		case "name":
			t.Name = d.name(n)
		case "paths":
			t.Paths = d.targetPaths(n)
		default:
			d.option(&t.Options, n, targetTableKeys)
		}
	}
	d.settleSharing(&t.Options, table)
	d.recordLines(t.Name, table)
	switch {
	case len(d.mistakes) > before: // What seems missing is most likely misspelt.
	case t.Name == "":
		d.fail(table, `name is missing: add a line such as name = "array1" to this [[target]]`)
	case len(t.Paths) == 0:
		d.fail(table, `paths is missing or empty: add paths = ["%s"] to this [[target]]`, targetExample)
	}
	d.config.Targets = append(d.config.Targets, t)
}

func (d *decoder) name(n *node) string {
	name, err := n.str()
	if !d.check(n, err) || !d.check(n, CheckName(name)) {
		return ""
	}
	if earlier, taken := d.names[name]; taken {
		d.fail(n, "name: %s is already used on %s; to give a target several paths, list them all in its paths", quote(name), d.seenAt(earlier, n))
	}
	d.names[name] = n
	return name
}

func (d *decoder) targetPaths(list *node) []initiator.Target {
	if len(list.list()) > MaxPaths {
		d.fail(list, "paths: more than %d paths for one target", MaxPaths)
		return nil
	}
	var paths []initiator.Target
	for _, n := range list.list() {
		if n.kind != unstable.String {
			d.fail(n, `paths: want target strings in quotes, such as "%s", not %s`, targetExample, n.describe())
			continue
		}
		path, notes, err := ParseTarget(n.text)
		if !d.check(n, err) {
			continue
		}
		for _, note := range notes {
			d.note(n, note)
		}
		d.checkRepeat(n, path)
		paths = append(paths, path)
	}
	return paths
}

// A listedPath is a path and where it is.
type listedPath struct {
	initiator.Target
	at *node
}

// checkRepeat refuses a path that is listed twice. Two spellings of one path are allowed, and the
// daemon makes one session of them.
func (d *decoder) checkRepeat(n *node, path initiator.Target) {
	key := keyOf(path)
	for _, earlier := range slices.Backward(d.paths[key]) {
		if earlier.Address.LocalPort() == path.Address.LocalPort() && earlier.Address.PKey == path.Address.PKey && earlier.OldIOClass == path.OldIOClass {
			d.fail(n, "paths: this path is already on %s, and the two logins would evict each other", d.seenAt(earlier.at, n))
			break
		}
	}
	d.paths[key] = append(d.paths[key], listedPath{path, n})
}

func (d *decoder) discovery(table *node) {
	c := &d.config.Discovery
	var fromFile Rules
	for _, n := range d.entries(table) {
		var err error
		switch n.key {
		case "auto_login":
			c.AutoLogin, err = n.boolean()
		case "interval":
			c.Interval, err = n.duration()
		case "rules":
			c.Rules = d.inlineRules(n)
		case "rules_file":
			fromFile, err = d.rulesFile(n)
		default:
			d.unknown(n, discoveryKeys)
		}
		d.check(n, err)
	}
	c.Rules = append(c.Rules, fromFile...)
	if len(c.Rules) > 0 && table.entry("auto_login") == nil {
		d.note(table, "the rules have no effect until auto_login = true")
	}
}

func (d *decoder) inlineRules(list *node) Rules {
	var rules Rules
	for _, n := range list.list() {
		line, err := n.str()
		if !d.check(n, err) {
			continue
		}
		if rule, err := ParseRule(line); d.check(n, err) {
			rules = append(rules, rule)
		}
	}
	return rules
}

func (d *decoder) rulesFile(n *node) (Rules, error) {
	path, err := n.str()
	if err != nil || strings.TrimSpace(path) == "" {
		return nil, err
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(d.files[n.file].Path), path)
	}
	data, err := d.readRules(path)
	if err != nil {
		return nil, err
	}
	d.config.Sources.Rules = File{path, data}
	return parseRulesFile(path, data)
}
