// Package identity decides which disk a LUN is. Its name must match and something must vouch for it
// (vouch.go). Its data proves nothing, and can only veto (samples.go).
package identity

import (
	"cmp"
	"strings"
)

// A Name is what a LUN calls itself.
type Name struct {
	// Fingerprint digests the serial and every designator. It is empty if the LUN has no name.
	Fingerprint  string
	WWID, Serial string
}

// Key groups the names that may belong to one disk.
func (n Name) Key() string { return cmp.Or(n.WWID, n.Fingerprint) }

// Matches reports whether a LUN has this name. The fingerprint alone would not do, since LIO puts its
// product string in a designator. Nor would the WWID: LIO makes it from the hex digits of the serial,
// so "lun-1" and "lun-10" share one. Some arrays give each controller's serial, hence vendorNAA.
func (n Name) Matches(lun Name, vendorNAA bool) bool {
	return n.Fingerprint == lun.Fingerprint || n.WWID != "" && n.WWID == lun.WWID && (vendorNAA || n.Serial == lun.Serial)
}

// VendorNAA reports whether a WWID is one that an array's maker keeps unique. Software targets derive
// theirs from what an administrator has typed, and NAA 3 is locally assigned.
func VendorNAA(wwid, vendor string) bool {
	const linuxOUI = "001405"
	registered := strings.HasPrefix(wwid, "32") || strings.HasPrefix(wwid, "35") || strings.HasPrefix(wwid, "36")
	return registered && !strings.HasPrefix(wwid[2:], linuxOUI) && vendor != "LIO-ORG" && !strings.HasPrefix(vendor, "SCST")
}
