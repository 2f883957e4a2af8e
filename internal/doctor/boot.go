package doctor

// Without _netdev, systemd waits for a device before it starts the daemon that makes it.

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/text"
)

// A bootLine is an entry of fstab or crypttab.
type bootLine struct {
	source  string
	point   string // Empty in crypttab.
	options []string
}

func (e *exam) bootFiles() {
	e.bootFile("/etc/fstab", func(fields []string) bootLine { return bootLine{source: fields[0], point: fields[1]} })
	e.bootFile("/etc/crypttab", func(fields []string) bootLine { return bootLine{source: fields[1]} })
}

var fstabEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\134`, `\`)

func (e *exam) bootFile(name string, parse func(fields []string) bootLine) {
	const optionsField = 3                              // In both files.
	data, _ := os.ReadFile(filepath.Join(e.Root, name)) // Most hosts have no crypttab.
	for i, line := range strings.Split(string(text.Decode(data)), "\n") {
		fields := strings.Fields(line)
		if len(fields) < 2 || strings.HasPrefix(fields[0], "#") {
			continue
		}
		for i := range fields {
			fields[i] = fstabEscapes.Replace(fields[i])
		}
		l := parse(fields)
		if len(fields) > optionsField {
			l.options = strings.Split(fields[optionsField], ",")
		}
		if l.has("_netdev") || l.has("noauto") || !e.isOurs(l) {
			continue
		}
		effect, fix := "the next boot waits for it before srpd starts", "add _netdev,nofail to its options"
		if l.has("nofail") {
			effect, fix = "systemd does not order it after srpd", "add _netdev to its options"
		}
		e.add(failIf(!l.has("nofail")), "boot", fmt.Sprintf("%s:%d: %s is on a device of srpd's and lacks _netdev, so %s", name, i+1, l.source, effect), fix)
	}
}

func (l bootLine) has(option string) bool { return slices.Contains(l.options, option) }

// isOurs reads no device, since one may be waiting for its target. The root's is there before systemd, and does not count.
func (e *exam) isOurs(l bootLine) bool {
	if strings.HasPrefix(l.source, export.AliasDir) || strings.HasPrefix(l.source, export.Link("")) {
		return true
	}
	isMounted := func(d control.Device) bool { return !d.Root && slices.Contains(d.Mounts, filepath.Clean(l.point)) }
	if l.point != "" && slices.ContainsFunc(e.Status.Devices, isMounted) {
		return true
	}
	node := nodeOf(l.source)
	if !strings.HasPrefix(node, "/dev/") {
		return false
	}
	resolved, err := filepath.EvalSymlinks(filepath.Join(e.Root, node))
	return err == nil && e.restsOnOurs(filepath.Base(resolved))
}

// nodeOf gives the link that udev makes for a tag such as UUID=.
func nodeOf(source string) string {
	tag, value, tagged := strings.Cut(source, "=")
	if !tagged {
		return source
	}
	value = strings.NewReplacer(" ", `\x20`, "/", `\x2f`).Replace(strings.Trim(value, `"'`))
	return "/dev/disk/by-" + strings.ToLower(tag) + "/" + value
}

// restsOnOurs looks below a partition, a volume, an array or a LUKS mapping.
func (e *exam) restsOnOurs(name string) bool {
	if slices.ContainsFunc(e.Status.Devices, func(d control.Device) bool { return !d.Root && d.Path == "/dev/"+name }) {
		return true
	}
	dir, err := filepath.EvalSymlinks(filepath.Join(string(e.Sysfs), "class/block", name))
	if err != nil {
		return false
	}
	if _, err := os.Stat(filepath.Join(dir, "partition")); err == nil {
		return e.restsOnOurs(filepath.Base(filepath.Dir(dir)))
	}
	below, _ := os.ReadDir(filepath.Join(dir, "slaves"))
	return slices.ContainsFunc(below, func(d os.DirEntry) bool { return e.restsOnOurs(d.Name()) })
}
