package config

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"srpd/initiator"
)

func TestRuleIndexDecidesAsTheRulesDo(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	keys := slices.Sorted(maps.Keys(ruleKeys))
	field := func(key string) string {
		if key == "dgid" {
			return fmt.Sprint("dgid=fe80::", 1+random.IntN(3))
		}
		return fmt.Sprint(key, "=", 1+random.IntN(3))
	}
	for range 200 {
		var file strings.Builder
		for n := range random.IntN(40) {
			var fields []string
			for _, i := range random.Perm(len(keys))[:1+random.IntN(len(keys))] {
				fields = append(fields, field(keys[i]))
			}
			// The option shows which rule decided.
			verdicts := []string{"d ", fmt.Sprintf("a sharing=shared,queue_size=%d,", 16+n)}
			fmt.Fprintln(&file, verdicts[random.IntN(2)]+strings.Join(fields, ","))
		}
		rules, err := ParseRules([]byte(file.String()))
		if err != nil {
			t.Fatal(err)
		}
		index := rules.Index()
		for range 50 {
			var fields []string
			for _, key := range keys {
				fields = append(fields, field(key))
			}
			target, _, err := ParseTarget(strings.Join(fields, ","))
			if err != nil {
				t.Fatal(err)
			}
			want, wantAllowed := rules.Match(target)
			if got, allowed := index.Match(target); got != want || allowed != wantAllowed || index.Sharing(target) != rules.Sharing(target) {
				t.Fatalf("%v: got %+v, %v; want %+v, %v from\n%s", fields, got, allowed, want, wantAllowed, &file)
			}
		}
	}
}

func TestRulesFileMustBeARegularFile(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "fifo")
	if err := syscall.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{fifo, filepath.Dir(fifo), "/dev/null"} {
		if _, err := loadRules(path); err == nil || !strings.Contains(err.Error(), "not a regular file") {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

// BenchmarkRules decides about a target that none of 10,000 rules matches.
func BenchmarkRules(b *testing.B) {
	var file strings.Builder
	for n := range 10000 {
		fmt.Fprintf(&file, "d id_ext=%x,ioc_guid=%x,dgid=fe80::%x\n", n+1, n+1, n+1)
	}
	rules, err := ParseRules([]byte(file.String()))
	if err != nil {
		b.Fatal(err)
	}
	for name, match := range map[string]func(initiator.Target) (initiator.Target, bool){"list": rules.Match, "index": rules.Index().Match} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				match(initiator.Target{})
			}
		})
	}
}
