package inspect

import "srpd/initiator/internal/scsi"

// maxBytes is the longest answer that is asked for.
const maxBytes = 4096

// A question is one command of an inspection, or for a page of vital product data sometimes two.
type question struct {
	name   string
	cdb    scsi.CDB
	length int
	vpd    bool
	page   scsi.Page

	identity bool             // An IdentityOnly inspection asks it too.
	when     func(*Info) bool // Nil means always.
	// optional says that any refusal is an answer. Otherwise only "unsupported" is, since a passing
	// fault must not be taken for a LUN without, say, a serial.
	optional bool
	parse    func(f *Info, data []byte) error
}

// questions come in an order that lets a standby or unavailable path get as far as its identity.
var questions = []question{
	{name: "TEST UNIT READY", cdb: scsi.TestUnitReady(), optional: true},
	{name: "INQUIRY", cdb: scsi.Inquiry(36), length: 36, parse: func(f *Info, b []byte) (err error) {
		f.Inquiry, err = scsi.ParseInquiry(b)
		return err
	}},
	{name: "INQUIRY for its pages", vpd: true, page: scsi.PageList, optional: true,
		parse: func(f *Info, b []byte) error { f.pages = scsi.ParsePageList(b); return nil }},
	{name: "INQUIRY for the serial", vpd: true, page: scsi.PageSerial, identity: true,
		parse: func(f *Info, b []byte) (err error) { f.Serial, err = scsi.ParseSerial(b); return }},
	{name: "INQUIRY for designators", vpd: true, page: scsi.PageDesignators, identity: true,
		parse: func(f *Info, b []byte) (err error) { f.Designators, err = scsi.ParseDesignators(b); return }},
	{name: "REPORT TARGET PORT GROUPS", cdb: scsi.ReportPortGroups(maxBytes), length: maxBytes, optional: true,
		when: func(f *Info) bool { return f.Inquiry.ALUA && f.Designators.HasPortGroup },
		parse: func(f *Info, b []byte) error {
			// A reply that makes no sense leaves the path as usable as TEST UNIT READY found it.
			if state, err := scsi.ParsePortGroups(b, f.Designators.PortGroup); err == nil {
				f.Access = accessOf[state]
			}
			return nil
		}},
	{name: "START STOP UNIT", cdb: scsi.StartUnit(), optional: true,
		when: func(f *Info) bool { return f.NotReady.Code == scsi.NeedsStart }},
	{name: "READ CAPACITY(16)", cdb: scsi.ReadCapacity16(32), length: 32, when: (*Info).Ready, optional: true,
		parse: func(f *Info, b []byte) (err error) { f.Capacity, err = scsi.ParseCapacity16(b); return }},
	{name: "READ CAPACITY(10)", cdb: scsi.ReadCapacity10(), length: 8, optional: true,
		when:  func(f *Info) bool { return f.Ready() && f.Capacity.Bytes == 0 },
		parse: func(f *Info, b []byte) (err error) { f.Capacity, err = scsi.ParseCapacity10(b); return }},
	{name: "MODE SENSE", cdb: scsi.ModeSenseCaching(scsi.ModeBytes), length: scsi.ModeBytes, when: (*Info).Ready, optional: true,
		parse: func(f *Info, b []byte) error { f.Mode = scsi.ParseMode(b); return nil }},
	{name: "INQUIRY for limits", vpd: true, page: scsi.PageLimits, when: (*Info).Ready,
		parse: func(f *Info, b []byte) error { f.Limits = scsi.ParseLimits(b); return nil }},
	{name: "INQUIRY for characteristics", vpd: true, page: scsi.PageCharacteristics, when: (*Info).Ready, optional: true,
		parse: func(f *Info, b []byte) error { f.Rotational = scsi.ParseRotational(b); return nil }},
	{name: "INQUIRY for provisioning", vpd: true, page: scsi.PageProvisioning, optional: true,
		when:  func(f *Info) bool { return f.Ready() && f.Capacity.Thin },
		parse: func(f *Info, b []byte) error { f.Provisioning = scsi.ParseProvisioning(b); return nil }},
}
