package config

import (
	"strings"
	"testing"
	"time"

	"srpd/initiator"
)

const aWWID = "36001405ab00000000000000000000000"

func TestLUNTables(t *testing.T) {
	for _, spelling := range []string{aWWID, strings.ToUpper(aWWID), "scsi-" + aWWID, "/dev/disk/by-id/wwn-0x" + aWWID[1:], "naa." + aWWID[1:]} {
		c, err := decode("f", []byte("[[lun]]\nwwid = '"+spelling+"'\nalias = 'db'\nhold = '1h'\n"+
			"[[lun]]\ntarget = 'a'\nnumber = 3\nhold = '1s'\nsharing = 'shared'\n[defaults]\nunflushed_writes = 'trust'"))
		if err != nil {
			t.Fatal(err)
		}
		o, alias := c.Defaults, ""
		for _, l := range c.LUNsFor("a", 3, aWWID) {
			o, alias = l.Apply(o), l.Alias
		}
		if o.Hold != time.Hour || o.CacheRule() != initiator.UnflushedFUA || alias != "db" || len(c.LUNsFor("a", 0, "")) > 0 {
			t.Errorf("%s gives %+v and %q", spelling, o, alias)
		}
	}
}

func TestMistakesInLUNTables(t *testing.T) {
	const one = "[[lun]]\ntarget = 'a'\nnumber = 1\n"
	for file, want := range map[string]string{
		one + "alias = '../x'":    "f:4: alias: \"../x\" is unfit for a file name",
		one + "alias = 'nbd0'":    "f:4: alias: \"nbd0\" would be taken for a device",
		one + "alias = 'x-part1'": "f:4: alias: \"x-part1\" would be taken",
		one + "alias = 'x'\n[[lun]]\nwwid = '" + aWWID + "'\nalias = 'x'":                             "f:7: alias: \"x\" is already used on line 4",
		one + "alias = 'b'\n[[target]]\nname = 'b'\npaths = ['id_ext=1,ioc_guid=1,dest=192.0.2.1:1']": "f:4: alias: \"b\" is already used on line 6",
		one + one:                      "f:4: this LUN already has a [[lun]] on line 1",
		one + "path_timeout = '1s'":    "f:4: path_timeout: it holds for a whole target",
		one + "wwid = '" + aWWID + "'": "f:1: a [[lun]] needs either",
		"[[lun]]\nnumber = 1":          "f:1: a [[lun]] needs either",
		"[[lun]]\nwwid = 'sdb'":        "f:2: wwid: want a WWID",
		"[lun]\nnumber = 1":            "f:1: lun: start each",
		"[defaults]\nalias = 'x'":      "f:2: alias belongs under [[lun]]",
	} {
		if _, err := decode("f", []byte(file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngives %v, want %s", file, err, want)
		}
	}
}
