package config

import (
	"slices"

	"srpd/initiator"
)

// A RuleIndex decides as its Rules do, in a time that does not grow with their number.
type RuleIndex struct {
	rules  Rules
	groups []ruleGroup
}

// A ruleGroup holds the rules that match on the same keys. There are at most 32.
type ruleGroup struct {
	keys  []string
	first map[ruleValues]int // Into rules.
}

// ruleValues are a target's values for some keys, and zero for the others.
type ruleValues struct {
	idExt, iocGUID, serviceID uint64
	dgid                      [16]byte
	pkey                      uint16
}

func valuesOf(t *initiator.Target, keys []string) (v ruleValues) {
	for _, key := range keys {
		switch key {
		case "id_ext":
			v.idExt = uint64(t.IDExt)
		case "ioc_guid":
			v.iocGUID = uint64(t.IOCGUID)
		case "dgid":
			v.dgid = t.Address.DGID
		case "service_id":
			v.serviceID = uint64(t.Address.ServiceID)
		case "pkey":
			v.pkey = uint16(t.Address.PKey)
		}
	}
	return v
}

// Index is for deciding about many targets. The rules must not change afterwards.
func (r Rules) Index() RuleIndex {
	x := RuleIndex{rules: r}
	for i := len(r) - 1; i >= 0; i-- { // So that the first of two equal rules stays.
		keys := slices.Sorted(slices.Values(r[i].keys))
		g := slices.IndexFunc(x.groups, func(g ruleGroup) bool { return slices.Equal(g.keys, keys) })
		if g < 0 {
			g, x.groups = len(x.groups), append(x.groups, ruleGroup{keys, map[ruleValues]int{}})
		}
		x.groups[g].first[valuesOf(&r[i].want, keys)] = i
	}
	return x
}

// from gives the rules from the one that decides about t.
func (x RuleIndex) from(t *initiator.Target) Rules {
	first := len(x.rules)
	for _, g := range x.groups {
		if i, ok := g.first[valuesOf(t, g.keys)]; ok {
			first = min(first, i)
		}
	}
	return x.rules[first:]
}

// Match is Rules.Match.
func (x RuleIndex) Match(t initiator.Target) (withOptions initiator.Target, allowed bool) {
	return x.from(&t).Match(t)
}

// Sharing is Rules.Sharing.
func (x RuleIndex) Sharing(t initiator.Target) initiator.Sharing { return x.from(&t).Sharing(t) }
