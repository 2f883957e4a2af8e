package config

import (
	"fmt"
	"strings"

	"srpd/initiator"
)

// ParseSharing reads "exclusive" or "shared", in any letter case.
func ParseSharing(s string) (initiator.Sharing, error) {
	word := initiator.Sharing(strings.ToLower(strings.TrimSpace(s)))
	if word != initiator.SharingExclusive && word != initiator.SharingShared {
		return "", fmt.Errorf(`%s is not a kind of sharing: write "exclusive" if no other host ever writes the LUNs, or "shared"`, quote(s))
	}
	return word, nil
}

// WithSharing applies what a target, a rule or a login says on top of the options that it inherits.
// "shared" also overrides an inherited unflushed_writes, which was not chosen with this LUN in mind.
func (o Options) WithSharing(s initiator.Sharing) Options {
	if s == "" {
		return o
	}
	if o.Sharing = s; s == initiator.SharingShared && o.Unflushed != initiator.UnflushedFUA {
		o.Unflushed = 0
	}
	return o
}

// settleSharing follows the other options of a table.
func (d *decoder) settleSharing(o *Options, table *node) {
	chosen := table.entry("unflushed_writes")
	if chosen == nil && table.entry("sharing") != nil {
		*o = o.WithSharing(o.Sharing)
	}
	if rule := o.CacheRule(); chosen != nil && o.Sharing == initiator.SharingShared && rule != initiator.UnflushedFUA {
		d.note(chosen, fmt.Sprintf(`unflushed_writes = "%v" outranks sharing = "shared"; remove it, so that a write is answered only once it is stored`, rule))
	}
}
