package config

import (
	"strings"
	"testing"

	"srpd/transport"
)

func TestGUIDSpellings(t *testing.T) {
	for _, s := range []string{
		"0200c0ffee000010", "0200C0FFEE000010", "0x0200c0ffee000010", "0X200c0ffee000010", " 200c0ffee000010\r\n",
		"0200:c0ff:ee00:0010", "200:c0ff:ee00:10", "0x0200:c0ff:ee00:0010", "02:00:c0:ff:ee:00:00:10",
		"eui.0200C0FFEE000010", "SRP.T10:0200C0FFEE000010",
	} {
		if got, err := ParseGUID(s); got != 0x0200c0ffee000010 || err != nil {
			t.Errorf("ParseGUID(%q) = %s, %v", s, got, err)
		}
	}
	for _, s := range []string{
		"", "0x", "00200c0ffee000010", "0200:c0ff:ee00", "0200:c0ff::0010", "00200:c0ff:ee00:010", "-1", "+1", "1_0",
		"02:00:c0:ff:ee:00", "g", "fe80::200:c0ff:ee00:11", "2.00E+15",
	} {
		if got, err := ParseGUID(s); err == nil {
			t.Errorf("ParseGUID(%q) = %s, want an error", s, got)
		}
	}
}

func TestGIDSpellings(t *testing.T) {
	want := transport.NewGID(0xfe80<<48, 0x0200c0ffee000011)
	for _, s := range []string{
		"fe800000000000000200c0ffee000011", "0xFE800000000000000200C0FFEE000011", "ib.fe800000000000000200c0ffee000011",
		"fe80:0000:0000:0000:0200:c0ff:ee00:0011", "0xfe80:0000:0000:0000:0200:c0ff:ee00:0011",
		"0xfe80000000000000:0x200c0ffee000011", "fe80::200:c0ff:ee00:11", "[fe80::200:c0ff:ee00:11]",
		"fe:80:00:00:00:00:00:00:02:00:c0:ff:ee:00:00:11",
	} {
		if got, err := ParseGID(s); got != want || err != nil {
			t.Errorf("ParseGID(%q) = %s, %v", s, got, err)
		}
	}
	if got, err := ParseGID("::ffff:192.0.2.1"); got != transport.NewGID(0, 0xffffc0000201) || err != nil {
		t.Errorf("mapped address gives %s, %v", got, err)
	}
	// With a digit lost, nothing says which one.
	for _, s := range []string{"", "fe80000000000000200c0ffee000011", "0200c0ffee000011", "0200:c0ff:ee00:0011", "192.0.2.1", "fe80::1%eth0"} {
		if got, err := ParseGID(s); err == nil {
			t.Errorf("ParseGID(%q) = %s, want an error", s, got)
		}
	}
}

func TestCheckName(t *testing.T) {
	for _, name := range []string{"a", "array-1.b_c", "192.0.2.1:5555", "0200c0ffee000010@mlx5_0:1", strings.Repeat("x", 64)} {
		if err := CheckName(name); err != nil {
			t.Error(err)
		}
	}
	for _, name := range []string{"", ".", "..", "a/b", "a=b", "a b", "a,b", "-q", "a\n", "\x1b[2J", "é", strings.Repeat("x", 65)} {
		if err := CheckName(name); err == nil || strings.ContainsAny(err.Error(), "\n\x1b") {
			t.Errorf("CheckName(%q) = %v", name, err)
		}
	}
}
