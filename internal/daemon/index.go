package daemon

import (
	"net/netip"

	"srpd/config"
	"srpd/initiator"
	"srpd/transport"
)

// A farEnd is part of what config.SamePath compares: enough that few paths share one.
type farEnd struct {
	id   initiator.PortID
	dest netip.AddrPort
	gid  transport.GID
}

func farEndOf(t initiator.Target) farEnd { return farEnd{t.TargetID(), t.Address.Dest, t.Address.DGID} }

// A configIndex answers for each of thousands of paths without a search of the config.
type configIndex struct {
	paths map[farEnd][]initiator.Target
	rules config.RuleIndex
}

func indexOf(c *config.Config) configIndex {
	x := configIndex{map[farEnd][]initiator.Target{}, c.Discovery.Rules.Index()}
	for _, t := range c.Targets {
		for _, spec := range t.Paths {
			x.paths[farEndOf(spec)] = append(x.paths[farEndOf(spec)], spec)
		}
	}
	return x
}
