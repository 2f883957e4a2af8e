package config

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"srpd/transport"
)

// ParseGUID reads a GUID as tools print it: up to 16 hex digits, in one run, four groups or eight
// bytes, with or without "0x", "eui." or "SRP.T10:" in front.
func ParseGUID(s string) (transport.GUID, error) {
	digits := trimPrefixes(s, "eui.", "srp.t10:", "0x")
	groups := strings.Split(digits, ":")
	var guid uint64
	ok := len(groups) == 1 || len(groups) == 4 || len(groups) == 8
	for i := 0; ok && i < len(groups); i++ {
		var n uint64
		n, ok = parseHex(groups[i], 16/len(groups))
		guid = guid<<(64/len(groups)) | n
	}
	if ok {
		return transport.GUID(guid), nil
	}
	if _, err := ParseGID(s); err == nil {
		return 0, fmt.Errorf("%s is 128 bits long, but a GUID has 64: give one half, 16 hex digits", quote(s))
	}
	return 0, fmt.Errorf("%s is not a GUID: write 16 hex digits, such as 0200c0ffee000010", quote(s))
}

// ParseGID reads a GID as tools print it: 32 hex digits, an IPv6 address, two halves or sixteen
// bytes, with or without "0x" or "ib." in front.
func ParseGID(s string) (transport.GID, error) {
	digits := trimPrefixes(s, "ib.", "0x")
	if addr, err := netip.ParseAddr(strings.Trim(digits, "[]")); err == nil && addr.Is6() && addr.Zone() == "" {
		return addr.As16(), nil
	}
	var high, low string
	switch groups := strings.Split(digits, ":"); {
	case len(groups) == 1 && len(digits) == 32:
		high, low = digits[:16], digits[16:]
	case len(groups) == 2 && len(groups[0]) == 16:
		// Old kernels log the halves as numbers, so the second may have lost its leading zeroes.
		high, low = groups[0], strings.TrimPrefix(groups[1], "0x")
	case len(groups) == 16 && allOfLength(groups, 2):
		high, low = strings.Join(groups[:8], ""), strings.Join(groups[8:], "")
	}
	prefix, okHigh := parseHex(high, 16)
	port, okLow := parseHex(low, 16)
	if !okHigh || !okLow {
		return transport.GID{}, fmt.Errorf("%s is not a GID: write 32 hex digits, or a form such as fe80::200:c0ff:ee00:11", quote(s))
	}
	return transport.NewGID(prefix, transport.GUID(port)), nil
}

func allOfLength(groups []string, n int) bool {
	for _, g := range groups {
		if len(g) != n {
			return false
		}
	}
	return true
}

// trimPrefixes lowers s and takes off each prefix in turn, if it is there.
func trimPrefixes(s string, prefixes ...string) string {
	s = strings.ToLower(strings.TrimSpace(s))
	for _, p := range prefixes {
		s = strings.TrimPrefix(s, p)
	}
	return s
}

func parseHex(s string, maxDigits int) (uint64, bool) {
	n, err := strconv.ParseUint(s, 16, 64)
	return n, err == nil && len(s) <= maxDigits
}

const maxNameBytes = 64

// CheckName says why a string cannot name a target. A name that passes is safe in file names and
// metric labels, and cannot be taken for a target string, a device or a flag.
func CheckName(name string) error {
	switch {
	case name == "":
		return errors.New("the name is empty")
	case len(name) > maxNameBytes:
		return fmt.Errorf("the name %s is longer than %d characters", quote(name), maxNameBytes)
	case !alphanumeric(rune(name[0])):
		return fmt.Errorf("the name %s must start with a letter or a digit", quote(name))
	case !madeOf(name, "._-:@+"):
		return fmt.Errorf("the name %s may hold only ASCII letters, digits and . _ - : @ +", quote(name))
	}
	return nil
}

func alphanumeric(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
}

// madeOf reports whether s holds only ASCII letters, digits and the given punctuation.
func madeOf(s, punctuation string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return !alphanumeric(r) && !strings.ContainsRune(punctuation, r) })
}
