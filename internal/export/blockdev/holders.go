package blockdev

import (
	"os"
	"path/filepath"
	"strings"

	"srpd/internal/text"
)

// holders names the devices that are built on this one or its partitions. It only words a refusal: an
// exclusive open finds any that it misses.
func (d Device) holders() (names []string) {
	for _, pattern := range []string{"holders/*", d.Name + "p*/holders/*"} {
		links, _ := filepath.Glob(d.file(pattern))
		for _, link := range links {
			names = append(names, Device{Name: filepath.Base(link), Sysfs: d.Sysfs}.describe())
		}
	}
	return names
}

func (d Device) describe() string {
	name, _ := d.read("dm/name")
	name = text.Clean(name)
	uuid, _ := d.read("dm/uuid")
	_, notMD := os.Stat(d.file("md"))
	switch {
	case strings.HasPrefix(uuid, "LVM-"):
		return "the LVM volume " + name
	case strings.HasPrefix(uuid, "CRYPT-"):
		return "the LUKS mapping " + name
	case name != "":
		return "the device-mapper table " + name
	case notMD == nil:
		return "the md array " + d.Path()
	}
	return d.Path()
}
