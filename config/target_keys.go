package config

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"

	"srpd/initiator"
	"srpd/transport"
)

// targetKeys is in the order in which they are applied: initiator_ext=reversed needs the address,
// and target_can_queue only lowers queue_size.
var targetKeys = []string{
	"id_ext", "ioc_guid", "dest", "src", "dgid", "pkey", "service_id", "port", "initiator_ext", "io_class",
	"max_it_iu_size", "queue_size", "target_can_queue", "max_cmd_per_lun", "max_sect", "tl_retry_count",
	"cmd_sg_entries", "sg_tablesize", "allow_ext_sg", "ch_count", "comp_vector",
}

const (
	sectorBytes = 512
	minSectors  = 8       // The largest block.
	maxSectors  = 1 << 21 // Far above any request, and safe in an int.
	minIUBytes  = 64      // A command with one descriptor.
)

func unknownTargetKey(key string) error {
	return fmt.Errorf("unknown key %s in the target string; the nearest valid key is %s", quote(key), nearest(key, targetKeys))
}

// setTargetKey applies one add_target key. The note, if any, says why it has no effect.
func setTargetKey(t *initiator.Target, key, value string) (note string, err error) {
	a := &t.Address
	var n int
	switch key {
	case "id_ext":
		t.IDExt, err = ParseGUID(value)
	case "ioc_guid":
		t.IOCGUID, err = ParseGUID(value)
	case "dest":
		a.Dest, err = parseDest(value)
	case "src":
		a.Src, err = parseAddrPort(value)
	case "dgid":
		if a.DGID, err = ParseGID(value); err == nil && a.DGID == (transport.GID{}) {
			err = errors.New("the GID is all zeroes")
		}
	case "pkey":
		a.PKey, err = parsePKey(value)
	case "service_id":
		var id transport.GUID
		id, err = ParseGUID(value)
		a.ServiceID = transport.ServiceID(id)
	case "port":
		a.Port, err = parsePortName(value)
	case "initiator_ext":
		if strings.EqualFold(value, "reversed") {
			t.InitiatorExt = reversedInitiatorExt(*a)
		} else {
			t.InitiatorExt, err = ParseGUID(value)
		}
	case "io_class":
		t.OldIOClass, err = parseIOClass(value)
	case "max_it_iu_size":
		if t.MaxIUBytes, err = parseCount(value, 0, math.MaxInt32); t.MaxIUBytes > 0 && t.MaxIUBytes < minIUBytes {
			err = fmt.Errorf("no command fits in %d bytes: give at least %d", t.MaxIUBytes, minIUBytes)
		}
	case "queue_size":
		t.QueueSize, err = parseCount(value, 1, math.MaxInt32)
	case "target_can_queue":
		if n, err = parseCount(value, 1, math.MaxInt32); t.QueueSize == 0 || n < t.QueueSize {
			t.QueueSize = n
		}
	case "max_cmd_per_lun":
		t.MaxPerLUN, err = parseCount(value, 1, math.MaxInt32)
	case "max_sect":
		if n, err = parseCount(value, 0, math.MaxInt32); n > 0 && n < minSectors {
			n, note = minSectors, fmt.Sprintf("max_sect is raised to %d, which holds one block of any size", minSectors)
		}
		t.MaxTransferBytes = min(n, maxSectors) * sectorBytes
	case "tl_retry_count":
		n, err = parseCount(value, 2, 7)
		a.RetryCount = uint8(n)
	case "cmd_sg_entries", "sg_tablesize", "allow_ext_sg":
		_, err = parseCount(value, 0, math.MaxInt32)
		note = key + " is ignored: srpd lays out its own buffers"
	case "ch_count":
		t.Channels, err = parseCount(value, 0, math.MaxInt32)
	case "comp_vector":
		_, err = parseCount(value, 0, math.MaxInt32)
		note = key + " is ignored: one thread serves every channel"
	default:
		return "", unknownTargetKey(key)
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", key, err)
	}
	return note, nil
}

func parseCount(s string, lowest, highest int) (int, error) {
	digits, base := s, 10
	if rest, ok := strings.CutPrefix(strings.ToLower(s), "0x"); ok {
		digits, base = rest, 16
	}
	n, err := strconv.ParseUint(digits, base, 31)
	switch {
	case err == nil && lowest <= int(n) && int(n) <= highest:
		return int(n), nil
	case highest == math.MaxInt32 && !errors.Is(err, strconv.ErrRange):
		return 0, fmt.Errorf("%s is not a whole number of at least %d", quote(s), lowest)
	}
	return 0, fmt.Errorf("%s is not a whole number from %d to %d", quote(s), lowest, highest)
}

func parsePKey(s string) (transport.PKey, error) {
	n, ok := parseHex(trimPrefixes(s, "0x"), 4)
	if !ok || n&0x7fff == 0 {
		return 0, fmt.Errorf("%s is not a partition key: write 4 hex digits; the default partition is ffff", quote(s))
	}
	return transport.PKey(n), nil
}

func parseIOClass(s string) (old bool, err error) {
	n, ok := parseHex(trimPrefixes(s, "0x"), 4)
	if !ok || n != 0x0100 && n != 0xff00 {
		return false, fmt.Errorf("%s is neither 0100 nor ff00", quote(s))
	}
	return n == 0xff00, nil
}

// parsePortName takes "mlx5_0:1", and "mlx5_0/1" as "rdma link" prints it.
func parsePortName(s string) (transport.PortName, error) {
	device, number, _ := strings.Cut(strings.Replace(s, "/", ":", 1), ":")
	n, err := strconv.ParseUint(number, 10, 8)
	if err != nil || n == 0 || device == "" || device[0] == '.' || !madeOf(device, "._-") {
		return transport.PortName{}, fmt.Errorf("%s is not a local InfiniBand port such as mlx5_0:1 (a target's IP port goes in dest=ADDRESS:PORT)", quote(s))
	}
	return transport.PortName{Device: device, Number: int(n)}, nil
}

func parseDest(s string) (netip.AddrPort, error) {
	dest, err := parseAddrPort(s)
	switch {
	case err != nil:
		return dest, err
	case dest.Port() == 0:
		return dest, fmt.Errorf("%s has no port, and SRP has no default: write the target's rdma_cm_port, as in %s",
			quote(s), netip.AddrPortFrom(dest.Addr(), 5555))
	case dest.Addr().IsUnspecified() || dest.Addr().IsMulticast():
		return dest, fmt.Errorf("%s is not the address of one host", quote(s))
	}
	return dest, nil
}

// parseAddrPort reads an IP address whose port, if it has none, is 0.
func parseAddrPort(s string) (netip.AddrPort, error) {
	ap, err := netip.ParseAddrPort(s)
	if err != nil {
		bare := s
		if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
			bare = s[1 : len(s)-1]
		}
		var addr netip.Addr
		addr, err = netip.ParseAddr(bare)
		ap = netip.AddrPortFrom(addr, 0)
	}
	if err != nil || !madeOf(ap.Addr().Zone(), "._-") {
		return netip.AddrPort{}, fmt.Errorf("%s is not an IP address and port such as 192.0.2.1:5555 or [2001:db8::1]:5555 (host names are not looked up)", quote(s))
	}
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port()), nil
}
