// Package ports lists this host's RDMA ports from sysfs.
package ports

import (
	"cmp"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/Mellanox/rdmamap"

	"srpd/transport"
)

// A Sysfs is the folder where sysfs is mounted, normally "/sys".
type Sysfs string

// A Port is a snapshot of one local port.
type Port struct {
	transport.Endpoint

	InfiniBand bool   // The link layer; otherwise Ethernet.
	State      string // "ACTIVE", "INIT", "DOWN" and so on, or Unresponsive.

	// Of InfiniBand ports only.
	LID, SMLID uint16
	SMSL       uint8
}

// Active reports whether the port can carry traffic.
func (p Port) Active() bool { return p.State == "ACTIVE" }

// rdmamapMu guards rdmamap's root folder, which is process-wide.
var rdmamapMu sync.Mutex

func (s Sysfs) class() string { return filepath.Join(string(s), "class/infiniband") }

func (s Sysfs) dir(p transport.PortName) string {
	return filepath.Join(s.class(), p.Device, "ports", strconv.Itoa(p.Number))
}

// List returns every port, ordered by device and number.
func (s Sysfs) List() []Port {
	var names []transport.PortName
	devices, _ := os.ReadDir(s.class())
	for _, device := range devices {
		numbers, _ := os.ReadDir(filepath.Join(s.class(), device.Name(), "ports"))
		for _, number := range numbers {
			if n, err := strconv.Atoi(number.Name()); err == nil {
				names = append(names, transport.PortName{Device: device.Name(), Number: n})
			}
		}
	}
	slices.SortFunc(names, func(a, b transport.PortName) int {
		return cmp.Or(cmp.Compare(a.Device, b.Device), cmp.Compare(a.Number, b.Number))
	})
	var all []Port
	for _, name := range names {
		if p, ok := s.Find(name); ok {
			all = append(all, p)
		}
	}
	return all
}

// Find reads one port, and reports whether it exists.
func (s Sysfs) Find(name transport.PortName) (Port, bool) {
	dir := s.dir(name)
	p := Port{InfiniBand: text(dir, "link_layer") == "InfiniBand"}
	if !p.InfiniBand {
		p.State = s.ethernetState(dir)
	}
	if p.State == "" {
		l := queryLink(dir)
		p.State, p.LID, p.SMLID, p.SMSL = l.state, l.lid, l.smLID, l.smSL
	}
	if p.State == "" {
		return Port{}, false
	}
	p.Port = name
	if gid, err := netip.ParseAddr(text(dir, "gids/0")); err == nil {
		p.GID = gid.As16()
	}
	if guid, err := strconv.ParseUint(strings.ReplaceAll(text(dir, "../../node_guid"), ":", ""), 16, 64); err == nil {
		p.NodeGUID = transport.GUID(guid)
	}
	return p, true
}

// ethernetState asks the port's network interface, and is empty if it has none. Asking the port
// takes the kernel's network lock, and on a virtual interface logs "speed is unknown" every time.
func (s Sysfs) ethernetState(dir string) string {
	netdev := text(dir, "gid_attrs/ndevs/0")
	switch state := text(filepath.Join(string(s), "class/net", netdev), "operstate"); {
	case netdev == "" || state == "":
		return ""
	case state == "up" || state == "unknown": // A virtual interface that is up says "unknown".
		return "ACTIVE"
	}
	return "DOWN"
}

// Rate describes a port's speed.
func (s Sysfs) Rate(name transport.PortName) string { return text(s.dir(name), "rate") }

// PKeys returns a port's partition table by index. Unused entries are zero.
func (s Sysfs) PKeys(name transport.PortName) []transport.PKey {
	var table []transport.PKey
	for dir := s.dir(name); ; {
		key, err := strconv.ParseUint(text(dir, "pkeys/"+strconv.Itoa(len(table))), 0, 16)
		if err != nil {
			return table
		}
		table = append(table, transport.PKey(key))
	}
}

// Counters returns a port's counters by their sysfs names.
func (s Sysfs) Counters(name transport.PortName) map[string]uint64 {
	rdmamapMu.Lock()
	defer rdmamapMu.Unlock()
	rdmamap.RdmaClassDir = s.class()
	counters := map[string]uint64{}
	// An adapter may have either set, or neither.
	standard, _ := rdmamap.GetRdmaSysfsStats(name.Device, name.Number)
	vendor, _ := rdmamap.GetRdmaSysfsHwStats(name.Device, name.Number)
	for _, c := range append(standard, vendor...) {
		counters[c.Name] = c.Value
	}
	return counters
}

// text reads an attribute. One that is missing, as when the adapter has just left, is empty.
func text(dir, name string) string {
	b, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(b))
}

func number(dir, name string) uint64 {
	n, _ := strconv.ParseUint(text(dir, name), 0, 64)
	return n
}
