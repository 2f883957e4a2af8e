// Package discovery finds SRP targets on InfiniBand subnets: once with Scan, or for as long as the
// daemon runs with Watch.
package discovery

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"math"
	"path/filepath"
	"strconv"
	"strings"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/text"
	"srpd/transport"
	"srpd/transport/ports"
	"srpd/transport/subnet"
)

const (
	servicePrefix = "SRP.T10:"
	ioClassSRP    = 0x0100
	ioClassOld    = 0xff00
	minIUBytes    = 64 // A command with one descriptor. A smaller send size is not a real limit.
)

// Found is one way to one SRP target, from one local port.
type Found struct {
	// Name is the same for every way to the target.
	Name        string
	Target      initiator.Target
	Description string // The controller's own words, made printable.
	// OtherPKeys are the further partitions that reach it. Only a Watcher fills it in.
	OtherPKeys []transport.PKey

	// As the target gave them, for Line.
	idText    string
	ioClass   uint16
	sendBytes uint32
}

// Rules are config.Rules, or their index.
type Rules interface {
	Match(initiator.Target) (withOptions initiator.Target, allowed bool)
}

// Allowed applies rules to f. If they deny its partition, it tries the others.
func (f Found) Allowed(rules Rules) (withOptions initiator.Target, allowed bool) {
	t := f.Target
	withOptions, allowed = rules.Match(t)
	for i := 0; !allowed && i < len(f.OtherPKeys); i++ {
		t.Address.PKey = f.OtherPKeys[i]
		withOptions, allowed = rules.Match(t)
	}
	return withOptions, allowed
}

// Line gives what "ibsrpdm -c" prints for f on a host with the given ImmediateBytes.
func (f Found) Line(immediateBytes uint32) string {
	a := f.Target.Address
	line := fmt.Sprintf("id_ext=%s,ioc_guid=%v,dgid=%v,pkey=%v,service_id=%v", f.idText, f.Target.IOCGUID, a.DGID, a.PKey, a.ServiceID)
	if f.ioClass != ioClassSRP {
		line += fmt.Sprintf(",io_class=%04x", f.ioClass)
	}
	if immediateBytes > f.sendBytes {
		line += fmt.Sprintf(",max_it_iu_size=%d", f.sendBytes)
	}
	return line
}

// ImmediateBytes is how much data the kernel's ib_srp would send inside a command: 0 if it is not
// loaded.
func ImmediateBytes(sysfs ports.Sysfs) uint32 {
	dir := filepath.Join(string(sysfs), "module/ib_srp/parameters")
	if attribute(dir, "use_imm_data") != "Y" {
		return 0
	}
	n, _ := strconv.ParseUint(attribute(dir, "max_imm_data"), 10, 32)
	return uint32(n)
}

// nameDigits leaves out the letters that look like digits.
var nameDigits = base32.NewEncoding("0123456789abcdefghjkmnpqrstvwxyz")

// NameOf gives the name that every way to a target shares. It hashes the target's IDs, because
// vendors put the digits that differ in different places.
//
// Remembered logins and scripts hold these names: the function must never change.
func NameOf(t initiator.Target) string {
	sum := sha256.Sum256([]byte(t.IDExt.String() + t.IOCGUID.String()))
	return "srp-" + nameDigits.EncodeToString(sum[:5])
}

// newFound reads a service entry, and reports whether it is an SRP target.
func newFound(local transport.Endpoint, path subnet.Path, ioc subnet.Controller, s subnet.Service) (Found, bool, error) {
	if s.Name.Cut {
		return Found{}, false, fmt.Errorf("its name %q does not end in a NUL", s.Name.Value)
	}
	id, isSRP := strings.CutPrefix(s.Name.Value, servicePrefix)
	if !isSRP {
		return Found{}, false, nil
	}
	id = strings.TrimLeft(id, " ")
	if end := strings.IndexAny(id, ": "); end >= 0 {
		id = id[:end] // Some arrays add a suffix.
	}
	id = id[:min(len(id), 16)]
	idExt, err := strconv.ParseUint(id, 16, 64)
	if err != nil {
		return Found{}, false, fmt.Errorf("its name %q has no hex number after %s", s.Name.Value, servicePrefix)
	}
	t := initiator.Target{
		Address:    transport.Address{DGID: path.GID, PKey: path.PKey, ServiceID: s.ID, Port: local.Port, PortGUID: local.GID.GUID()},
		IDExt:      transport.GUID(idExt),
		IOCGUID:    ioc.GUID,
		OldIOClass: ioc.IOClass == ioClassOld,
	}
	t.InitiatorExt = config.DefaultInitiatorExt(t.Address)
	if ioc.SendBytes >= minIUBytes && ioc.SendBytes <= math.MaxInt32 {
		t.MaxIUBytes = int(ioc.SendBytes)
	}
	f := Found{Name: NameOf(t), Target: t, idText: id, ioClass: ioc.IOClass, sendBytes: ioc.SendBytes}
	if !ioc.Text.Cut {
		f.Description = strings.TrimSpace(text.Clean(ioc.Text.Value))
	}
	return f, true, nil
}
