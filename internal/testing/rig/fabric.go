package rig

import (
	"cmp"
	"fmt"
	"strings"
)

const (
	perLeaf    = 32
	maxTargets = 3100
	guidBase   = 0x0002c90300000000

	hostUnderTest = "host"
)

// A node is an adapter with one port. LIDs are fixed: the manager has 1, ibsim0 has 2, and the
// targets follow.
type node struct {
	name  string
	lid   uint16
	guid  uint64
	pkeys []uint16

	// For adapters that programs use.
	host   string // Its folder.
	device int    // N of ibsimN and umadN.
	sim    *simPort

	// The hub's lock guards the rest.
	target    *Target
	capMask   uint32 // As ibsim last reported it.
	down      bool
	agents    []*agent
	listeners []*queue // For port events.
	greeted   bool     // Whether the host has set its trap address, as Topspin gateways want.
}

func (n *node) portGUID() uint64 { return n.guid + 1 }

// TargetGUID is the node GUID of a target, and the GUID of its first controller. Its port's GUID is
// one more.
func TargetGUID(target int) uint64 { return guidBase + uint64(target+3)<<16 }

func newHub(opts Options) *hub {
	h := &hub{noMaskMatch: opts.NoMaskMatch, agents: map[uint16]*agent{}, waiting: map[uint64]*request{}}
	add := func(n *node) *node {
		n.lid = uint16(len(h.nodes) + 1)
		n.guid = cmp.Or(n.guid, guidBase+uint64(n.lid)<<16)
		if len(n.pkeys) == 0 {
			n.pkeys = []uint16{0xffff}
		}
		h.nodes = append(h.nodes, n)
		return n
	}
	h.managers[0] = add(&node{name: "sm", host: "sm"})
	h.hosts = []*node{add(&node{name: "host0", host: hostUnderTest, pkeys: opts.HostPKeys})}
	for i, t := range opts.Targets {
		n := &node{name: fmt.Sprint("t", i), pkeys: t.PKeys, target: &t}
		if t.Topspin {
			n.guid = 0x0005ad<<40 | TargetGUID(i)&(1<<40-1)
		}
		h.targets = append(h.targets, add(n))
	}
	h.managers[1] = add(&node{name: "standby", host: "standby"})
	if opts.SecondPort {
		h.hosts = append(h.hosts, add(&node{name: "host1", host: hostUnderTest, device: 1, pkeys: opts.HostPKeys}))
	}
	return h
}

func (h *hub) byLID(lid uint16) *node {
	if lid == 0 || int(lid) > len(h.nodes) {
		return nil
	}
	return h.nodes[lid-1]
}

// topology describes, for ibsim, one spine switch over as many leaf switches as needed.
func (h *hub) topology() string {
	var spine, leaves, adapters, lids strings.Builder
	fmt.Fprintf(&spine, "Switch %d \"spine\"\n", len(h.nodes)/perLeaf+1)
	for i, n := range h.nodes {
		leaf, port := i/perLeaf, i%perLeaf+1
		if port == 1 {
			fmt.Fprintf(&spine, "[%d] \"leaf%d\"[33]\n", leaf+1, leaf)
			fmt.Fprintf(&leaves, "\nSwitch 36 \"leaf%d\"\n[33] \"spine\"[%d]\n", leaf, leaf+1)
		}
		fmt.Fprintf(&leaves, "[%d] %q[1]\n", port, n.name)
		fmt.Fprintf(&adapters, "\ncaguid=%#x\nHca 1 %q\n[1] \"leaf%d\"[%d]\n", n.guid, n.name, leaf, port)
		fmt.Fprintf(&lids, "do Baselid %q[1] %d\n", n.name, n.lid)
	}
	return spine.String() + leaves.String() + adapters.String() + "\n" + lids.String()
}

// partitions gives opensm the same tables that the hub enforces.
func (h *hub) partitions() string {
	var s strings.Builder
	s.WriteString("p7fff=0x7fff: ALL=full;\n")
	for _, n := range h.nodes {
		for _, key := range n.pkeys {
			if key == 0xffff {
				continue
			}
			membership := "limited"
			if key&0x8000 != 0 {
				membership = "full"
			}
			fmt.Fprintf(&s, "p%x=%#x: %#x=%s;\n", key&0x7fff, key&0x7fff, n.portGUID(), membership)
		}
	}
	return s.String()
}

func (n *node) pkeyAt(index uint16) uint16 {
	if int(index) >= len(n.pkeys) {
		return 0
	}
	return n.pkeys[index]
}

// admits finds the entry that lets a packet in: the same partition, with a full member at one end.
func (n *node) admits(pkey uint16) (index uint16, ok bool) {
	for i, k := range n.pkeys {
		if k&0x7fff == pkey&0x7fff && (k|pkey)&0x8000 != 0 {
			return uint16(i), true
		}
	}
	return 0, false
}
