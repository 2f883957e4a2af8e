package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"srpd/initiator"
)

// sessionKeys are the options that one LUN cannot have to itself.
var sessionKeys = []string{"luns", "command_timeout", "path_timeout"}

var (
	lunKeys = append([]string{"wwid", "target", "number", "alias"},
		slices.DeleteFunc(slices.Clone(optionKeys), func(key string) bool { return slices.Contains(sessionKeys, key) })...)

	wwidPattern  = regexp.MustCompile(`^[23]([0-9a-f]{16}|[0-9a-f]{24}|[0-9a-f]{32})$`)
	aliasPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,47}$`)
	// aliasClash matches the names that commands and udev already give a meaning.
	aliasClash = regexp.MustCompile(`^(nbd|ublkb)\d+$|-part\d+$`)
)

// A LUNName picks LUNs by WWID, or else one by its target's name and its number.
type LUNName struct {
	WWID   string
	Target string
	Number initiator.LUN
}

// A LUN is a [[lun]] table.
type LUN struct {
	Alias string
	table *node
}

// Apply gives o with the table's options on top.
func (l LUN) Apply(o Options) Options {
	d := decoder{config: &Config{}} // The table has been checked.
	for _, n := range l.table.items {
		if slices.Contains(optionKeys, n.key) {
			d.option(&o, n, nil)
		}
	}
	d.settleSharing(&o, l.table)
	return o
}

// Line is where the table sets a key, or 0.
func (l LUN) Line(key string) int {
	if n := l.table.entry(key); n != nil {
		return n.line
	}
	return 0
}

// LUNsFor gives the tables that apply to a LUN. The last takes precedence.
func (c *Config) LUNsFor(target string, number initiator.LUN, wwid string) (all []LUN) {
	for _, name := range [...]LUNName{{Target: target, Number: number}, {WWID: wwid}} {
		if l, ok := c.LUNs[name]; ok {
			all = append(all, l)
		}
	}
	return all
}

func (d *decoder) lunTables(list *node) {
	switch {
	case list.kind != unstable.Array:
		d.fail(list, "lun: start each with the line [[lun]], in double brackets")
		return
	case len(list.items) > maxLUNs:
		d.fail(list.items[maxLUNs], "lun: more than %d of them", maxLUNs)
		return
	}
	d.config.LUNs = map[LUNName]LUN{}
	for _, table := range list.items {
		before := len(d.mistakes)
		name, l := d.lunTable(table)
		byWWID, byTarget, byNumber := table.entry("wwid") != nil, table.entry("target") != nil, table.entry("number") != nil
		switch earlier, repeated := d.config.LUNs[name]; {
		case len(d.mistakes) > before:
		case byWWID == byTarget || byTarget != byNumber:
			d.fail(table, `a [[lun]] needs either wwid, or both target and number`)
		case repeated:
			d.fail(table, "this LUN already has a [[lun]] on line %d", earlier.table.line)
		default:
			d.config.LUNs[name] = l
		}
	}
}

func (d *decoder) lunTable(table *node) (name LUNName, l LUN) {
	l.table = table
	o := d.config.Defaults
	for _, n := range table.items {
		var err error
		switch {
		case n.key == "wwid":
			name.WWID, err = n.wwid()
		case n.key == "target":
			if name.Target, err = n.str(); err == nil {
				err = CheckName(name.Target)
			}
		case n.key == "number":
			first, last, ok := n.lunRange()
			if name.Number = initiator.LUN(first); !ok || first != last {
				err = fmt.Errorf("want one LUN's number, not %s", n.describe())
			}
		case n.key == "alias":
			l.Alias, err = d.alias(n)
		case slices.Contains(sessionKeys, n.key):
			err = errors.New("it holds for a whole target, so it belongs under [defaults] or [[target]]")
		default:
			d.option(&o, n, lunKeys)
		}
		d.check(n, err)
	}
	d.settleSharing(&o, table)
	return name, l
}

// wwid also takes the names that udev gives.
func (n *node) wwid() (string, error) {
	s, err := n.str()
	s = strings.NewReplacer("/dev/disk/by-id/", "", "wwn-0x", "3", "0x", "3", "naa.", "3", "eui.", "2", "scsi-", "").Replace(strings.ToLower(strings.TrimSpace(s)))
	if err == nil && !wwidPattern.MatchString(s) {
		err = fmt.Errorf(`want a WWID as "srpd list" shows it, not %s`, n.describe())
	}
	return s, err
}

func (d *decoder) alias(n *node) (string, error) {
	alias, err := n.str()
	switch line, taken := d.names[alias]; {
	case err != nil:
		return "", err
	case !aliasPattern.MatchString(alias):
		return "", fmt.Errorf("%s is unfit for a file name: use up to 48 ASCII letters, digits and . _ -, starting with a letter or digit", quote(alias))
	case aliasClash.MatchString(alias):
		return "", fmt.Errorf("%s would be taken for a device or a partition", quote(alias))
	case taken:
		return "", fmt.Errorf("%s is already used on line %d", quote(alias), line)
	}
	d.names[alias] = n.line
	return alias, nil
}
