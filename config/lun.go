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

func (n LUNName) String() string {
	if n.WWID != "" {
		return n.WWID
	}
	return fmt.Sprintf("LUN %v of %s", n.Number, n.Target)
}

// A LUN is a [[lun]] table.
type LUN struct {
	Alias string
	At    Place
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

// Place is where the table sets a key, if it does.
func (l LUN) Place(key string) (_ Place, set bool) {
	if n := l.table.entry(key); n != nil {
		return Place{l.At.File, n.line}, true
	}
	return Place{}, false
}

// Settings gives the alias and the options that the table sets, as written.
func (l LUN) Settings() map[string]string {
	all := map[string]string{}
	for _, n := range l.table.items {
		if n.key == "alias" || slices.Contains(optionKeys, n.key) {
			all[n.key] = n.text
		}
	}
	return all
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
			d.fail(table, "this LUN already has a [[lun]] on %s", d.seenAt(earlier.table, table))
		default:
			d.config.LUNs[name] = l
		}
	}
}

func (d *decoder) lunTable(table *node) (name LUNName, l LUN) {
	l.table, l.At = table, d.place(table)
	o := d.config.Defaults
	for _, n := range table.items {
		var err error
		switch {
		case n.key == "wwid":
			name.WWID, err = n.wwid()
		case n.key == "target":
			name.Target, err = d.targetOfLUN(n)
		case n.key == "number":
			first, last, ok := n.lunRange()
			if name.Number = initiator.LUN(first); !ok || first != last {
				err = fmt.Errorf("want one LUN's number, not %s", n.describe())
			}
		case n.key == "alias":
			l.Alias, err = d.alias(n)
		case n.key == "luns":
			err = errors.New("it holds for a whole target; to pick this table's LUN, write number")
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

// targetOfLUN accepts a name that the config lacks, since a login or discovery may bring it.
func (d *decoder) targetOfLUN(n *node) (string, error) {
	name, err := n.str()
	if err != nil {
		return "", err
	}
	return name, CheckName(name)
}

// NearestTarget gives advice for a misspelt name, or nothing if there is no other.
func NearestTarget(name string, known []string) string {
	if len(known) == 0 {
		return ""
	}
	return "; the nearest is " + nearest(name, known)
}

var wwidSpellings = strings.NewReplacer("/dev/disk/by-id/", "", "wwn-0x", "3", "0x", "3", "naa.", "3", "eui.", "2", "scsi-", "")

// ParseWWID takes a WWID as srpd shows it, or one of the names that udev gives.
func ParseWWID(s string) (wwid string, ok bool) {
	wwid = wwidSpellings.Replace(strings.ToLower(strings.TrimSpace(s)))
	return wwid, wwidPattern.MatchString(wwid)
}

func (n *node) wwid() (string, error) {
	s, err := n.str()
	wwid, ok := ParseWWID(s)
	if err == nil && !ok {
		err = fmt.Errorf(`want a WWID as "srpd list" shows it, not %s`, n.describe())
	}
	return wwid, err
}

func (d *decoder) alias(n *node) (string, error) {
	alias, err := n.str()
	switch earlier, taken := d.names[alias]; {
	case err != nil:
		return "", err
	case !aliasPattern.MatchString(alias):
		return "", fmt.Errorf("%s is unfit for a file name: use up to 48 ASCII letters, digits and . _ -, starting with a letter or digit", quote(alias))
	case aliasClash.MatchString(alias):
		return "", fmt.Errorf("%s would be taken for a device or a partition", quote(alias))
	case taken:
		return "", fmt.Errorf("%s is already used on %s", quote(alias), d.seenAt(earlier, n))
	}
	d.names[alias] = n
	return alias, nil
}
