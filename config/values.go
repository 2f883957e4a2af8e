package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2/unstable"

	"srpd/initiator"
)

func (n *node) describe() string {
	switch n.kind {
	case unstable.String:
		return quote(n.text)
	case unstable.Array:
		return "a list"
	case unstable.Table:
		return "a table"
	}
	return strings.ReplaceAll(quote(n.text), `"`, "")
}

func (n *node) str() (string, error) {
	switch n.kind {
	case unstable.String:
		return n.text, nil
	case unstable.Array, unstable.Table:
		return "", fmt.Errorf("want text in quotes, not %s", n.describe())
	}
	return "", fmt.Errorf("want text: put it in quotes, as %s", quote(n.text))
}

func (n *node) boolean() (bool, error) {
	if n.kind != unstable.Bool {
		return false, fmt.Errorf("want true or false without quotes, not %s", n.describe())
	}
	return n.text == "true", nil
}

// list lets a single value stand for a list of one.
func (n *node) list() []*node {
	if n.kind == unstable.Array {
		return n.items
	}
	return []*node{n}
}

// choice returns the index of the word that the node holds.
func (n *node) choice(words ...string) (int, error) {
	i := slices.Index(words, strings.ReplaceAll(strings.ToLower(strings.TrimSpace(n.text)), "_", "-"))
	if n.kind != unstable.String || i < 0 {
		return 0, fmt.Errorf(`want one of "%s", not %s`, strings.Join(words, `", "`), n.describe())
	}
	return i, nil
}

const (
	minDuration = 100 * time.Millisecond
	maxDuration = 365 * 24 * time.Hour
)

// systemdUnits lets a duration be written as in a unit file.
var systemdUnits = strings.NewReplacer(" ", "", "min", "m", "sec", "s")

// ParseDuration takes Go's units, and the "min" and "sec" of a unit file.
func ParseDuration(s string) (time.Duration, error) {
	return time.ParseDuration(systemdUnits.Replace(strings.ToLower(s)))
}

func (n *node) duration() (time.Duration, error) {
	if _, err := strconv.ParseUint(n.text, 10, 32); err == nil && n.text != "0" {
		return 0, fmt.Errorf(`%s has no unit: for seconds, write "%ss"`, n.describe(), n.text)
	}
	d, err := ParseDuration(n.text)
	switch {
	case err != nil:
		return 0, fmt.Errorf(`want a duration such as "500ms", "30s", "10m" or "2h", not %s`, n.describe())
	case d < minDuration || d > maxDuration:
		return 0, fmt.Errorf("%s is not between %s and a year", n.describe(), minDuration)
	}
	return d, nil
}

func (n *node) hold() (time.Duration, error) {
	if _, err := n.choice("forever"); err == nil {
		return initiator.Forever, nil
	}
	d, err := n.duration()
	if err != nil {
		return 0, fmt.Errorf(`%w; for no limit, write "forever"`, err)
	}
	return d, nil
}

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?$`)

// bufferBytes takes every unit as a power of 1024, as is usual for memory.
func (n *node) bufferBytes() (int64, error) {
	m := sizePattern.FindStringSubmatch(strings.ToLower(strings.ReplaceAll(strings.TrimSpace(n.text), "_", "")))
	if m == nil {
		return 0, fmt.Errorf(`want a size such as "512MiB" or "2GiB", not %s`, n.describe())
	}
	size, _ := strconv.ParseFloat(m[1], 64) // Too large gives infinity.
	if m[2] != "" {
		size = math.Ldexp(size, 10*(1+strings.Index("kmgt", m[2])))
	}
	if size != 0 && size < minBufferBytes || size > 1<<40 {
		return 0, fmt.Errorf(`%s is not between "%dMiB" and "1TiB"`, n.describe(), minBufferBytes>>20)
	}
	return int64(size), nil
}

// ioThreads gives 0 for "auto".
func (n *node) ioThreads() (int, error) {
	if _, err := n.choice("auto"); err == nil {
		return 0, nil
	}
	threads, err := strconv.Atoi(strings.TrimSpace(n.text))
	if err != nil || threads < 1 || threads > maxIOThreads {
		return 0, fmt.Errorf(`want "auto" or a number from 1 to %d, not %s`, maxIOThreads, n.describe())
	}
	return threads, nil
}

// luns reads numbers, and ranges such as "4-7".
func (n *node) luns() ([]initiator.LUN, error) {
	var luns []initiator.LUN
	for _, item := range n.list() {
		first, last, ok := item.lunRange()
		if !ok {
			return nil, fmt.Errorf(`want LUN numbers and ranges such as [0, 1, "4-7"], not %s`, item.describe())
		}
		if last-first >= uint64(maxLUNs-len(luns)) {
			return nil, fmt.Errorf("more than %d LUNs", maxLUNs)
		}
		for i := range last - first + 1 {
			luns = append(luns, initiator.LUN(first+i))
		}
	}
	slices.Sort(luns)
	return slices.Compact(luns), nil
}

func (n *node) lunRange() (first, last uint64, ok bool) {
	if n.kind == unstable.Integer {
		lun, err := strconv.ParseUint(n.text, 0, 64)
		return lun, lun, err == nil
	}
	from, to, isRange := strings.Cut(n.text, "-")
	if !isRange {
		to = from
	}
	first, errFirst := strconv.ParseUint(strings.TrimSpace(from), 10, 64)
	last, errLast := strconv.ParseUint(strings.TrimSpace(to), 10, 64)
	return first, last, errors.Join(errFirst, errLast) == nil && first <= last
}

func (n *node) listenAddress() (string, error) {
	if n.kind == unstable.String && n.text == "" {
		return "", nil
	}
	_, port, err := net.SplitHostPort(n.text)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil || !madeOf(n.text, ".-_:[]%") {
		return "", fmt.Errorf(`want an address and a port such as "127.0.0.1:9717", not %s`, n.describe())
	}
	return n.text, nil
}
