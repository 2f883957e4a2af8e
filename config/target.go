package config

import (
	"errors"
	"fmt"
	"math/bits"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"srpd/initiator"
	"srpd/transport"
)

// maxTargetBytes is also the most that the kernel reads from add_target.
const maxTargetBytes = 4096

const targetExample = "id_ext=GUID,ioc_guid=GUID,dest=ADDRESS:PORT"

// DefaultInitiatorExt is the extension of a target string that names none. For a native address it
// is the target's port GUID, as with "srp_daemon -n", so that logins to two ports of one target do
// not evict each other. Access lists depend on it: it must never change.
func DefaultInitiatorExt(a transport.Address) transport.GUID {
	if a.Native() {
		return a.DGID.GUID()
	}
	return 0
}

// SamePath reports whether two specs would make the same session. Their limits do not count, and one
// that names no local port matches any.
func SamePath(a, b initiator.Target) bool {
	return samePort(a.Address, b.Address) && keyOf(a) == keyOf(b)
}

func samePort(a, b transport.Address) bool {
	if a.PortGUID != 0 && b.PortGUID != 0 {
		return a.PortGUID == b.PortGUID
	}
	return a.AnyPort() || b.AnyPort() || a.Port == b.Port
}

// A pathKey is what makes two specs the same path, the local port aside.
type pathKey struct {
	address      transport.Address
	target       initiator.PortID
	initiatorExt transport.GUID
}

func keyOf(t initiator.Target) pathKey {
	a := t.Address
	a.Port, a.PortGUID, a.RetryCount = transport.PortName{}, 0, 0
	if a.Native() { // Partitions that reach one target share a session.
		a.PKey = 0
	}
	return pathKey{a, t.TargetID(), t.InitiatorExt}
}

// reversedInitiatorExt is what "srp_daemon -n" made before 2017.
func reversedInitiatorExt(a transport.Address) transport.GUID {
	return transport.GUID(bits.ReverseBytes64(uint64(DefaultInitiatorExt(a))))
}

// ParseTarget reads a string in the syntax of the kernel's add_target file. The notes name what was
// accepted but has no effect.
func ParseTarget(s string) (t initiator.Target, notes []string, err error) {
	fields, notes, err := splitTarget(s)
	if err != nil {
		return initiator.Target{}, nil, err
	}
	_, byIP := fields["dest"]
	if !byIP {
		if t.Address.PortGUID, err = cutPortGUID(fields); err != nil {
			return initiator.Target{}, nil, err
		}
	}
	for _, key := range targetKeys {
		value, given := fields[key]
		if !given {
			continue
		}
		next := t
		note, err := setTargetKey(&next, key, value)
		switch {
		case err != nil:
			return initiator.Target{}, nil, err
		case byIP && slices.Contains([]string{"dgid", "pkey", "service_id", "port"}, key):
			note = key + " is ignored: dest selects a login by IP address"
		case !byIP && key == "src":
			note = "src is ignored without dest: choose the local InfiniBand port with port=DEVICE:N"
		default:
			t = next
		}
		if note != "" {
			notes = append(notes, note)
		}
	}
	if err := completeTarget(&t, fields); err != nil {
		return initiator.Target{}, nil, err
	}
	return t, notes, nil
}

// cutPortGUID takes the GUID out of port=GUID or port=NAME@GUID, and leaves the name.
func cutPortGUID(fields map[string]string) (transport.GUID, error) {
	name, digits, both := strings.Cut(fields["port"], "@")
	if !both {
		// All 16 digits, or a target's IP port would pass for one.
		guid, err := ParseGUID(name)
		if err == nil && guid != 0 && len(name) >= 16 {
			delete(fields, "port")
			return guid, nil
		}
		return 0, nil
	}
	fields["port"] = name
	guid, err := ParseGUID(digits)
	if err != nil {
		return 0, fmt.Errorf("port: %w", err)
	}
	return guid, nil
}

var (
	// Manuals wrap long strings with a backslash, and not always at a comma.
	wrappedLine = regexp.MustCompile(`\\\s+`)
	looseEquals = regexp.MustCompile(`[ \t]*=[ \t]*`)
)

const quotationMarks = "\"'`‘’“”"

// splitTarget returns each key's value. As in the kernel, the last of a repeated key wins.
func splitTarget(s string) (fields map[string]string, notes []string, err error) {
	if len(s) > maxTargetBytes {
		return nil, nil, fmt.Errorf("the target string is longer than %d bytes", maxTargetBytes)
	}
	s = strings.TrimPrefix(s, byteOrderMark)
	s = looseEquals.ReplaceAllString(wrappedLine.ReplaceAllString(s, ""), "=")
	fields = map[string]string{}
	for field := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		if field = strings.Trim(field, quotationMarks); field == "" {
			continue
		}
		key, value, ok := strings.Cut(field, "=")
		if !ok {
			return nil, nil, fmt.Errorf("%s is not KEY=VALUE: a target string looks like %s", quote(field), targetExample)
		}
		key, value = strings.ToLower(key), strings.Trim(value, quotationMarks)
		if key == "tid_ext" { // As SCST's login_info prints it.
			key = "id_ext"
		}
		if !slices.Contains(targetKeys, key) {
			return nil, nil, unknownTargetKey(key)
		}
		if old, repeated := fields[key]; repeated && !strings.EqualFold(old, value) {
			if slices.Contains([]string{"id_ext", "ioc_guid", "dgid", "dest"}, key) {
				// Most likely several lines of ibsrpdm at once. Using only the last would hide the rest.
				return nil, nil, fmt.Errorf("%s is given twice, as %s and %s: give one path at a time", key, quote(old), quote(value))
			}
			notes = append(notes, fmt.Sprintf("%s is given twice: %s is ignored", key, quote(old)))
		}
		fields[key] = value
	}
	if len(fields) == 0 {
		return nil, nil, errors.New("the target string is empty: it should look like " + targetExample)
	}
	return fields, notes, nil
}

// completeTarget checks that the keys make a whole, and fills in the defaults.
func completeTarget(t *initiator.Target, fields map[string]string) error {
	missing := func(key string) bool { _, given := fields[key]; return !given }
	a := &t.Address
	switch {
	case missing("id_ext"):
		return errors.New("id_ext is missing: on Linux targets it is the same as ioc_guid")
	case missing("ioc_guid"):
		return errors.New("ioc_guid is missing: on Linux targets it is the same as id_ext")
	case a.Native() && missing("dgid"):
		return errors.New("dest or dgid is missing: add dest=ADDRESS:PORT, or on InfiniBand the target port's dgid=GID (srpd discover shows it)")
	case a.Native() && missing("service_id"):
		return errors.New("service_id is missing: srpd discover -c shows it")
	case a.Src.IsValid() && a.Src.Addr().Is4() != a.Dest.Addr().Is4():
		return errors.New("src and dest must both be IPv4 or both be IPv6")
	case a.Dest.Addr().Is6() && a.Dest.Addr().IsLinkLocalUnicast() && a.Dest.Addr().Zone() == "" && a.Src.Addr().Zone() == "":
		return fmt.Errorf("dest: a link-local address needs its interface, as in [%s%%eth0]:%d", a.Dest.Addr(), a.Dest.Port())
	}
	if a.Native() && missing("pkey") {
		a.PKey = 0xffff
	}
	if missing("initiator_ext") {
		t.InitiatorExt = DefaultInitiatorExt(*a)
	}
	return nil
}

// FormatTarget gives the one canonical string that ParseTarget reads back as t.
func FormatTarget(t initiator.Target) string {
	var b strings.Builder
	fmt.Fprintf(&b, "id_ext=%s,ioc_guid=%s", t.IDExt, t.IOCGUID)
	a := t.Address
	if a.Native() {
		fmt.Fprintf(&b, ",dgid=%s,pkey=%s,service_id=%s", a.DGID, a.PKey, a.ServiceID)
		if !a.AnyPort() {
			fmt.Fprintf(&b, ",port=%s", a.LocalPort())
		}
	} else {
		fmt.Fprintf(&b, ",dest=%s", a.Dest)
		if a.Src.IsValid() {
			fmt.Fprintf(&b, ",src=%s", strings.TrimSuffix(a.Src.String(), ":0"))
		}
	}
	// A native string always spells it out, because the kernel's default differs.
	if a.Native() || t.InitiatorExt != 0 {
		fmt.Fprintf(&b, ",initiator_ext=%s", t.InitiatorExt)
	}
	if t.OldIOClass {
		b.WriteString(",io_class=ff00")
	}
	limit := func(key string, n int) {
		if n != 0 {
			fmt.Fprintf(&b, ",%s=%d", key, n)
		}
	}
	limit("max_it_iu_size", t.MaxIUBytes)
	limit("ch_count", t.Channels)
	limit("queue_size", t.QueueSize)
	limit("max_cmd_per_lun", t.MaxPerLUN)
	limit("max_sect", t.MaxTransferBytes/sectorBytes)
	limit("tl_retry_count", int(a.RetryCount))
	return b.String()
}
