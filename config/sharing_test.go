package config

import (
	"fmt"
	"strings"
	"testing"

	"srpd/initiator"
	"srpd/transport"
)

func TestSharingAndUnflushedWrites(t *testing.T) {
	for _, c := range []struct {
		defaults, target string
		want             initiator.Unflushed
		noted            bool
	}{
		{"resume_unidentified = true", "", initiator.UnflushedFUA, true},
		{"", "", initiator.UnflushedFUA, false},
		{"sharing = 'Exclusive'", "", initiator.UnflushedReplay, false},
		{"sharing = 'exclusive'", "sharing = 'shared'", initiator.UnflushedFUA, false},
		{"sharing = 'shared'", "sharing = 'exclusive'", initiator.UnflushedReplay, false},
		{"unflushed_writes = 'replay'", "", initiator.UnflushedReplay, false},
		{"unflushed_writes = 'replay'", "sharing = 'shared'", initiator.UnflushedFUA, false},
		{"unflushed_writes = 'trust'", "sharing = 'shared'", initiator.UnflushedFUA, false},
		{"unflushed_writes = 'fua'", "sharing = 'exclusive'", initiator.UnflushedFUA, false},
		{"sharing = 'shared'", "unflushed_writes = 'trust'", initiator.UnflushedTrust, true},
		{"", "unflushed_writes = 'replay'\nsharing = 'shared'", initiator.UnflushedReplay, true},
	} {
		file := fmt.Sprintf("[defaults]\n%s\n[[target]]\nname = 'a'\npaths = [%q]\n%s", c.defaults, "id_ext=1,ioc_guid=1,dest=192.0.2.1:5555", c.target)
		config, err := decode("f", []byte(file))
		if err != nil {
			t.Fatal(err)
		}
		if got := config.Targets[0].Options.CacheRule(); got != c.want || (len(config.Notes) > 0) != c.noted {
			t.Errorf("%s\ngives %v and %q, want %v", file, got, config.Notes, c.want)
		}
	}
}

func TestSharingInARule(t *testing.T) {
	rules, err := ParseRules([]byte("a ioc_guid=1, Sharing = SHARED\na ioc_guid=2\na sharing=exclusive"))
	if err != nil {
		t.Fatal(err)
	}
	for guid, want := range map[transport.GUID]initiator.Sharing{1: initiator.SharingShared, 2: "", 3: initiator.SharingExclusive} {
		if got := rules.Sharing(initiator.Target{IOCGUID: guid}); got != want {
			t.Errorf("%v: got %q, want %q", guid, got, want)
		}
	}
	for line, want := range map[string]string{
		"a sharing=yes": "not a kind of sharing", "d sharing=shared": "only an allow rule", "a sharing=shared,sharing=exclusive": "two values",
	} {
		if _, err := ParseRule(line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
}
