// Package rootfs runs a second daemon, the root instance, for a host whose root filesystem is on a LUN.
//
// The initrd starts it, as the kernel's command line asks (param.go). It gets a root of its own in memory
// (start.go), so that nothing it does can wait for its device, and a supervisor in place of systemd
// (supervisor.go, swap.go). It serves the root's LUN and no other (instance.go). The ordinary daemon keeps
// off that LUN, and shows it (neighbour.go).
package rootfs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"srpd/config"
	"srpd/transport"
)

const (
	parameter = "srpd.root"
	// initiatorExt spells "root". With a port ID of its own, the instance and the ordinary daemon cannot evict each other.
	initiatorExt transport.GUID = 0x726f6f74
)

// Settings are what the kernel's command line asks for.
type Settings struct {
	paths []string // Target strings.
	rules []string // What discovery must match, if there are no paths.
	lun   uint64
	wwid  string // Empty if it is not pinned.
}

// ReadSettings reads this boot's.
func ReadSettings() (Settings, error) {
	cmdline, err := os.ReadFile("/proc/cmdline")
	if err != nil {
		return Settings{}, err
	}
	return parseCmdline(string(cmdline))
}

func parseCmdline(cmdline string) (s Settings, err error) {
	given := map[string]string{}
	for word := range strings.FieldsSeq(strings.ReplaceAll(cmdline, `"`, "")) {
		name, value, _ := strings.Cut(word, "=")
		if !strings.EqualFold(name, parameter) {
			continue
		}
		if err := s.add(value, given); err != nil {
			return s, fmt.Errorf("%s=%.200s: %w", parameter, value, err)
		}
	}
	if len(s.paths)+len(s.rules) == 0 {
		return s, errors.New("the kernel's command line has no " + parameter + "=TARGET")
	}
	if len(s.paths) > 0 && len(s.rules) > 0 {
		return s, errors.New("give every " + parameter + " an address (dest or dgid), or none")
	}
	_, err = s.Config()
	return s, err
}

// add takes one parameter. given has the earlier values of the keys that hold for all of them.
func (s *Settings) add(value string, given map[string]string) error {
	var fields, keys []string
	for field := range strings.FieldsFuncSeq(value, func(r rune) bool { return r == ',' }) {
		key, text, _ := strings.Cut(field, "=")
		key = strings.ToLower(key)
		switch key {
		case "initiator_ext":
			return errors.New("the root has an initiator_ext of its own; leave that out")
		case "lun", "wwid":
			if err := s.set(key, text); err != nil {
				return err
			}
			if before, again := given[key]; again && !strings.EqualFold(before, text) {
				return fmt.Errorf("%s has two values", key)
			}
			given[key] = text
		default:
			fields, keys = append(fields, field), append(keys, key)
		}
	}
	target := strings.Join(fields, ",")
	if slices.Contains(keys, "dest") || slices.Contains(keys, "dgid") {
		s.paths = append(s.paths, target)
		_, _, err := config.ParseTarget(target)
		return err
	}
	if !slices.Contains(keys, "ioc_guid") {
		return errors.New("it names no target: give a target string, or an ioc_guid to discover")
	}
	s.rules = append(s.rules, target)
	_, err := config.ParseRule("a " + target)
	return err
}

func (s *Settings) set(key, value string) (err error) {
	if key == "lun" {
		if s.lun, err = strconv.ParseUint(value, 10, 32); err != nil {
			return fmt.Errorf("lun must be a number, not %.40q", value)
		}
		return nil
	}
	var ok bool
	if s.wwid, ok = config.ParseWWID(value); !ok {
		return fmt.Errorf(`wwid must be as "srpd list" shows it, not %.80q`, value)
	}
	return nil
}

// Config is the root instance's.
func (s Settings) Config() (*config.Config, error) {
	toml := fmt.Sprintf("[defaults]\nhold = 'forever'\nluns = [%d]\n", s.lun)
	if len(s.paths) > 0 {
		toml += fmt.Sprintf("[[target]]\nname = 'root'\npaths = [%s]\n", entries("", s.paths))
	} else {
		toml += fmt.Sprintf("[discovery]\nauto_login = true\ninterval = '10s'\nrules = [%s 'd']\n", entries("a ", s.rules))
	}
	return config.Parse(config.Sources{TOML: []config.File{{Path: parameter, Data: []byte(toml)}}})
}

// entries gives each target the root's initiator_ext, as the inside of a TOML array.
func entries(prefix string, targets []string) string {
	var b strings.Builder
	for _, target := range targets {
		fmt.Fprintf(&b, "%q,", fmt.Sprintf("%s%s,initiator_ext=%s", prefix, target, initiatorExt))
	}
	return b.String()
}

func (s Settings) String() string {
	if len(s.paths) > 0 {
		return fmt.Sprintf("LUN %d of %s", s.lun, strings.Join(s.paths, " or "))
	}
	return fmt.Sprintf("LUN %d of a target on the subnet with %s", s.lun, strings.Join(s.rules, " or "))
}
