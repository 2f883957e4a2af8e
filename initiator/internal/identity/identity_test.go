package identity

import (
	"bytes"
	"testing"
)

func TestDecide(t *testing.T) {
	one := func(n Namesake) []Namesake { return []Namesake{n} }
	for name, test := range map[string]struct {
		Claim
		want Verdict
	}{
		"a new name":                         {Claim{}, NewDisk},
		"a name alone":                       {Claim{Namesakes: one(Namesake{})}, Unconfirmed},
		"the same controller and number":     {Claim{Namesakes: one(Namesake{SamePlace: true})}, Join},
		"a vendor's NAA":                     {Claim{VendorNAA: true, Namesakes: one(Namesake{})}, Join},
		"a vendor's NAA that two disks have": {Claim{VendorNAA: true, Namesakes: make([]Namesake, 2)}, Unconfirmed},
		"the operator's target name":         {Claim{Namesakes: one(Namesake{SameTarget: true})}, Join},
		"that, on a target with twins":       {Claim{HasTwin: true, Namesakes: one(Namesake{SameTarget: true})}, Unconfirmed},
		"a second LUN of one session":        {Claim{VendorNAA: true, Namesakes: one(Namesake{OnSession: Present, SameTarget: true})}, Unconfirmed},
		"a path that has yet to say":         {Claim{Namesakes: one(Namesake{OnSession: Unsure})}, Wait},
		"a move of an unused disk":           {Claim{Namesakes: one(Namesake{OnSession: Gone, LeftController: true, Use: Unused})}, Join},
		"a move of a disk in use":            {Claim{Namesakes: one(Namesake{OnSession: Gone, LeftController: true, Use: Used})}, Unconfirmed},
		"a look-alike that outlasts it":      {Claim{WasUnconfirmed: true, Namesakes: one(Namesake{LeftController: true, Use: Unused})}, Unconfirmed},
		"a look-alike left alone":            {Claim{WasUnconfirmed: true}, Unconfirmed},
		"a twin that has its own ID":         {Claim{Recorded: true, Namesakes: one(Namesake{Excluded: true, SamePlace: true})}, NewDisk},
	} {
		if got, _ := test.Decide(); got != test.want {
			t.Errorf("%s: verdict %d, want %d", name, got, test.want)
		}
	}
}

func TestOnlyAnArraysMakerAssignsAnNAA(t *testing.T) {
	for _, test := range []struct {
		wwid, vendor string
		want         bool
	}{
		{"3600a098038303053453f463045727a44", "NETAPP", true},
		{"36001405abcdef0000000000000000000", "ACME", false},
		{"3600a098038303053453f463045727a44", "SCST_FIO", false},
		{"33000000000000001", "ACME", false},
		{"", "ACME", false},
	} {
		if VendorNAA(test.wwid, test.vendor) != test.want {
			t.Errorf("%q of %s: want %v", test.wwid, test.vendor, test.want)
		}
	}
}

func readAll(s *Samples, fill byte) {
	stored := func(int64, int64) bool { return false }
	for zone, _, found := s.Next(0, stored); found; zone, _, found = s.Next(zone+1, stored) {
		s.Saw(zone, bytes.Repeat([]byte{fill}, ReadBytes))
	}
}

func TestSamplesOutliveTheProcessButNotAWrite(t *testing.T) {
	const size = 1 << 30
	var s, next Samples
	memory := make([]byte, zones*storedBytes)
	s.Open(memory, size, 512)
	s.Refresh()
	readAll(&s, 0)
	if n := len(s.Known()); n != 0 {
		t.Fatalf("%d samples of zeroes", n)
	}
	s.Refresh()
	readAll(&s, 1)
	s.Overwrite(0, size/2, true)
	next.Open(memory, size, 512)
	known := next.Known()
	if len(known) != evenZones/2 || known[0].Offset < size/2 || !known[0].Matches(bytes.Repeat([]byte{1}, 512)) || known[0].Matches(make([]byte, 512)) {
		t.Errorf("the samples are %v", known)
	}
}

func TestAReadThatAWriteHasOvertakenIsNoSample(t *testing.T) {
	var s Samples
	s.Open(make([]byte, zones*storedBytes), 1<<30, 512)
	s.Refresh()
	zone, offset, _ := s.Next(0, func(int64, int64) bool { return false })
	s.Overwrite(offset, offset+512, true)
	s.Saw(zone, bytes.Repeat([]byte{1}, ReadBytes))
	if known := s.Known(); len(known) != 0 {
		t.Errorf("the samples are %v", known)
	}
}
