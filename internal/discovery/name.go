package discovery

import "srpd/initiator"

// NameOf gives the name that every way to a target shares.
func NameOf(t initiator.Target) string { return nameOf(t) }
