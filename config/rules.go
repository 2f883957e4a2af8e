package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"srpd/initiator"
	"srpd/internal/text"
)

// maxRulesBytes holds about 10,000 rules that each name a whole target.
const maxRulesBytes = 1 << 20

// Rules say which discovered targets to log in to, in the language of srp_daemon.conf. The first
// rule that matches decides, and a target that matches none is allowed.
type Rules []Rule

// A Rule allows or denies the targets that have all the values it names.
type Rule struct {
	deny    bool
	want    initiator.Target // Holds the values of keys.
	keys    []string
	options []ruleOption
	sharing initiator.Sharing
}

type ruleOption struct{ key, value string }

// ruleKeys gives, for each key that a rule can match on, a test that two targets agree in it.
var ruleKeys = map[string]func(a, b *initiator.Target) bool{
	"id_ext":     func(a, b *initiator.Target) bool { return a.IDExt == b.IDExt },
	"ioc_guid":   func(a, b *initiator.Target) bool { return a.IOCGUID == b.IOCGUID },
	"dgid":       func(a, b *initiator.Target) bool { return a.Address.DGID == b.Address.DGID },
	"service_id": func(a, b *initiator.Target) bool { return a.Address.ServiceID == b.Address.ServiceID },
	// As in srp_daemon, the membership bit counts: 7fff does not match ffff.
	"pkey": func(a, b *initiator.Target) bool { return a.Address.PKey == b.Address.PKey },
}

// ruleOptionKeys are srp_daemon's options, the three other add_target options that do not change
// which target is meant, and srpd's own sharing.
var ruleOptionKeys = []string{
	"allow_ext_sg", "ch_count", "cmd_sg_entries", "comp_vector", "initiator_ext", "max_cmd_per_lun",
	"max_it_iu_size", "max_sect", "queue_size", "sg_tablesize", "sharing", "target_can_queue", "tl_retry_count",
}

// Match applies the rules to t, and adds the options of the rule that allows it.
func (r Rules) Match(t initiator.Target) (withOptions initiator.Target, allowed bool) {
	rule := r.first(&t)
	for _, o := range rule.options {
		_, _ = setTargetKey(&t, o.key, o.value) // ParseRule has tried it.
	}
	return t, !rule.deny
}

// Sharing is what the rule that allows t says of it, if anything.
func (r Rules) Sharing(t initiator.Target) initiator.Sharing { return r.first(&t).sharing }

// first gives the rule that decides.
func (r Rules) first(t *initiator.Target) Rule {
	for i := range r {
		rule := &r[i]
		if !slices.ContainsFunc(rule.keys, func(key string) bool { return !ruleKeys[key](&rule.want, t) }) {
			return *rule
		}
	}
	return Rule{}
}

// readRules reads a regular file of at most 1 MiB. A missing file is an error, where srp_daemon would
// allow everything: a mistyped path should not log in to the whole subnet.
func readRules(path string) ([]byte, error) {
	data, err := readRegular(path, maxRulesBytes)
	if err != nil {
		return nil, fmt.Errorf("read rules: %s: %w", path, withoutPath(err))
	}
	return data, nil
}

func parseRulesFile(path string, data []byte) (Rules, error) {
	rules, err := ParseRules(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return rules, nil
}

// ParseRules reads the contents of a rules file. An error names the line.
func ParseRules(data []byte) (Rules, error) {
	if len(data) > maxRulesBytes {
		return nil, errors.New("a rules file may hold at most 1 MiB")
	}
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text.Decode(data))), "\n")
	var rules Rules
	for i := 0; i < len(lines); i++ {
		first := i + 1
		var joined strings.Builder
		for {
			part, wrapped := strings.CutSuffix(trimRule(lines[i]), `\`)
			joined.WriteString(part)
			if !wrapped || i+1 == len(lines) {
				break
			}
			joined.WriteByte(' ')
			i++
		}
		if trimRule(joined.String()) == "" {
			continue
		}
		rule, err := ParseRule(joined.String())
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", first, err)
		}
		rules = append(rules, rule)
	}
	return rules, nil
}

// trimRule removes a comment, outer blanks, a byte-order mark and DOS's end-of-file mark.
func trimRule(line string) string {
	line, _, _ = strings.Cut(line, "#")
	return strings.TrimFunc(line, func(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == 0x1a })
}

var ruleEquals = regexp.MustCompile(`[\s\p{Zs}]*=[\s\p{Zs}]*`)

// ParseRule reads one rule, such as "a ioc_guid=0002c90300030000,queue_size=128" or "d".
func ParseRule(line string) (Rule, error) {
	if strings.ContainsAny(strings.TrimSpace(line), "\r\n") {
		return Rule{}, errors.New("a rule must be one line")
	}
	words := strings.FieldsFunc(ruleEquals.ReplaceAllString(trimRule(line), "="), func(r rune) bool {
		return r == ',' || unicode.IsSpace(r)
	})
	if len(words) == 0 {
		return Rule{}, errors.New(`the rule is empty; "a" allows every target and "d" denies every target`)
	}
	var rule Rule
	switch strings.ToLower(words[0]) {
	case "a", "allow":
	case "d", "deny":
		rule.deny = true
	default:
		return Rule{}, fmt.Errorf(`a rule starts with "a" (allow) or "d" (deny), not %.40q`, words[0])
	}
	for _, word := range words[1:] {
		if err := rule.add(word); err != nil {
			return Rule{}, err
		}
	}
	return rule, nil
}

func (r *Rule) add(word string) error {
	key, value, _ := strings.Cut(word, "=")
	key = strings.ToLower(key)
	same, isKey := ruleKeys[key]
	switch {
	case value == "":
		return fmt.Errorf("%.40q is not of the form key=value", word)
	case isKey:
		before := r.want
		if _, err := setTargetKey(&r.want, key, value); err != nil {
			return err
		}
		if !slices.Contains(r.keys, key) {
			r.keys = append(r.keys, key)
		} else if !same(&before, &r.want) {
			return fmt.Errorf("%s has two values, so no target can match; write one rule for each", key)
		}
	case !slices.Contains(ruleOptionKeys, key):
		return fmt.Errorf("unknown key %.40q; a rule matches on id_ext, ioc_guid, dgid, pkey and service_id, and may set %s",
			key, strings.Join(ruleOptionKeys, ", "))
	case r.deny:
		return fmt.Errorf("%s is a login option, which only an allow rule can have", key)
	case key == "sharing":
		sharing, err := ParseSharing(value)
		if err == nil && r.sharing != "" && r.sharing != sharing {
			err = errors.New("sharing has two values")
		}
		r.sharing = sharing
		return err
	default:
		if _, err := setTargetKey(new(initiator.Target), key, value); err != nil {
			return err
		}
		r.options = append(r.options, ruleOption{key, value})
	}
	return nil
}
