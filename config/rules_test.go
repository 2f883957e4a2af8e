package config

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"srpd/initiator"
	"srpd/transport"
)

func ruleTarget(idExt, port transport.GUID, pkey transport.PKey) initiator.Target {
	return initiator.Target{
		IDExt: idExt, IOCGUID: 0x0200c0ffee000010,
		Address: transport.Address{DGID: transport.NewGID(0xfe80<<48, port), PKey: pkey, ServiceID: 0x66},
	}
}

const sampleRules = `# Not the old array.
d       dgid=fe800000000000000200c0ffee000099
a       id_ext=2005C0FFEE0046A1,ioc_guid=0200c0ffee000010,max_cmd_per_lun=31
A pkey=8001 service_id=66 queue_size=128 max_sect=32768 tl_retry_count=2 ch_count=4
d
`

func checkSampleRules(t *testing.T, rules Rules) {
	t.Helper()
	for _, c := range []struct {
		name    string
		target  initiator.Target
		allowed bool
		options func(*initiator.Target)
	}{
		{"the first match wins", ruleTarget(0x2005c0ffee0046a1, 0x0200c0ffee000099, 0xffff), false, nil},
		{"both keys match", ruleTarget(0x2005c0ffee0046a1, 1, 0x8001), true, func(t *initiator.Target) { t.MaxPerLUN = 31 }},
		{"one key of two matches", ruleTarget(2, 1, 0xffff), false, nil},
		{"limited membership differs", ruleTarget(2, 1, 0x0001), false, nil},
		{"options", ruleTarget(2, 1, 0x8001), true, func(t *initiator.Target) {
			t.QueueSize, t.MaxTransferBytes, t.Address.RetryCount, t.Channels = 128, 16<<20, 2, 4
		}},
	} {
		want := c.target
		if c.options != nil {
			c.options(&want)
		}
		if got, allowed := rules.Match(c.target); got != want || allowed != c.allowed {
			t.Errorf("%s: got %+v, %t; want %+v, %t", c.name, got, allowed, want, c.allowed)
		}
	}
}

func TestRulesAsPeopleSaveThem(t *testing.T) {
	swap := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(sampleRules) }
	for name, text := range map[string]string{
		"plain":             sampleRules,
		"CRLF":              swap("\n", "\r\n"),
		"CR":                swap("\n", "\r"),
		"no last newline":   strings.TrimSpace(sampleRules),
		"indented":          " \t" + swap("\n", "\n \t"),
		"trailing comments": swap("\n", " # a pkey=1 \\\n"),
		"0x":                swap("dgid=", "dgid=0x", "id_ext=", "id_ext=0x", "pkey=", "pkey=0x"),
		"colons": swap("fe800000000000000200c0ffee000099", "fe80:0000:0000:0000:0200:c0ff:ee00:0099",
			"0200c0ffee000010", "0200:c0ff:ee00:0010"),
		"short GID":       swap("fe800000000000000200c0ffee000099", "fe80::200:c0ff:ee00:99"),
		"words":           swap("\nd", "\ndeny", "\na", "\nAllow"),
		"blanks":          swap("=", " = ", ",", " ,\u00a0"),
		"upper case":      strings.ToUpper(sampleRules),
		"wrapped":         swap(",", ",\\\n   "),
		"byte-order mark": "\ufeff" + sampleRules,
		"UTF-16":          "\xff\xfe" + strings.Join(strings.Split(sampleRules, ""), "\x00") + "\x00",
	} {
		t.Run(name, func(t *testing.T) {
			rules, err := ParseRules([]byte(text))
			if err != nil {
				t.Fatal(err)
			}
			checkSampleRules(t, rules)
		})
	}
}

func TestRulesAllowWhatNoneMatches(t *testing.T) {
	for _, text := range []string{"", "# nothing\n", "a dgid=fe800000000000000200c0ffee000011,queue_size=9\n"} {
		rules, err := ParseRules([]byte(text))
		want := ruleTarget(1, 2, 0xffff)
		if got, allowed := rules.Match(want); err != nil || !allowed || got != want {
			t.Errorf("%q: got %+v, %t, %v", text, got, allowed, err)
		}
	}
}

func TestRuleErrorsNameTheLine(t *testing.T) {
	for line, want := range map[string]string{
		"dgid=fe800000000000000200c0ffee000011": `starts with "a"`,
		"\x1b[2J":                               `"\x1b[2J"`,
		"a gid=1":                               `unknown key "gid"`,
		"a dest=192.0.2.1:5555":                 `unknown key "dest"`,
		"a id_ext":                              "key=value",
		"a id_ext=":                             "key=value",
		"a id_ext=xyz":                          "id_ext",
		"a pkey=12345":                          "pkey",
		"a queue_size=many":                     "queue_size",
		"d queue_size=1":                        "only an allow rule",
		"a id_ext=1,id_ext=2":                   "two values",
		",":                                     "empty",
	} {
		_, err := ParseRules([]byte("# one\r\na \\\r\n pkey=ffff\r\n" + line))
		if err == nil || !strings.HasPrefix(err.Error(), "line 4: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want line 4 and %s", line, err, want)
		}
	}
	if _, err := ParseRule("a pkey=ffff # ours\nd"); err == nil {
		t.Error("a comment swallowed a second rule")
	}
}

func TestLoadRules(t *testing.T) {
	path := filepath.Join(t.TempDir(), "srp_daemon.conf")
	if _, err := loadRules(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("missing file: %v", err)
	}
	if _, err := loadRules(writeTestFile(t, t.TempDir(), "long", make([]byte, maxRulesBytes+1))); err == nil || !strings.Contains(err.Error(), "1 MiB") {
		t.Errorf("endless file: %v", err)
	}
	if err := os.WriteFile(path, []byte(sampleRules), 0o600); err != nil {
		t.Fatal(err)
	}
	rules, err := loadRules(path)
	if err != nil {
		t.Fatal(err)
	}
	checkSampleRules(t, rules)
}

func FuzzParseRules(f *testing.F) {
	f.Add(sampleRules)
	f.Add("\xff\xfed\x00")
	f.Add("a \\\n\\")
	f.Fuzz(func(t *testing.T, text string) {
		rules, err := ParseRules([]byte(text))
		if err != nil {
			if len(text) <= maxRulesBytes && !strings.HasPrefix(err.Error(), "line ") {
				t.Fatalf("no line in %q", err)
			}
			return
		}
		in := ruleTarget(1, 2, 0xffff)
		if out, _ := rules.Match(in); out.TargetID() != in.TargetID() || out.Address.DGID != in.Address.DGID {
			t.Fatalf("a rule changed the target to %+v", out)
		}
		if strings.HasPrefix(text, "\xff\xfe") || strings.HasPrefix(text, "\xfe\xff") {
			return
		}
		if again, err := ParseRules([]byte(text + "\r\n")); err != nil || !reflect.DeepEqual(rules, again) {
			t.Fatalf("a last newline changed the result: %v", err)
		}
	})
}

func loadRules(path string) (Rules, error) {
	data, err := readRules(path)
	if err != nil {
		return nil, err
	}
	return parseRulesFile(path, data)
}
