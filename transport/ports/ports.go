// Package ports lists this host's RDMA ports from sysfs.
package ports

import (
	"cmp"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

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

// List is Scan for a caller that can do without some ports.
func (s Sysfs) List() []Port {
	all, _ := s.Scan()
	return all
}

// Scan returns every port, ordered by device and number. With an error, some may be missing or incomplete.
func (s Sysfs) Scan() ([]Port, error) {
	var r reading
	var names []transport.PortName
	devices, err := os.ReadDir(s.class())
	r.note(err)
	for _, device := range devices {
		numbers, err := os.ReadDir(filepath.Join(s.class(), device.Name(), "ports"))
		r.note(err)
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
		if p, ok := s.find(&r, name); ok {
			all = append(all, p)
		}
	}
	return all, r.err
}

// Find reads one port, and reports whether it exists.
func (s Sysfs) Find(name transport.PortName) (Port, bool) { return s.find(new(reading), name) }

func (s Sysfs) find(r *reading, name transport.PortName) (Port, bool) {
	dir := s.dir(name)
	p := Port{InfiniBand: r.text(dir, "link_layer") == "InfiniBand"}
	if !p.InfiniBand {
		p.State = s.ethernetState(r, dir)
	}
	if p.State == "" {
		l := queryLink(dir)
		r.note(l.err)
		p.State, p.LID, p.SMLID, p.SMSL = l.state, l.lid, l.smLID, l.smSL
	}
	if p.State == "" {
		return Port{}, false
	}
	p.Port = name
	if gid, err := netip.ParseAddr(r.text(dir, "gids/0")); err == nil {
		p.GID = gid.As16()
	}
	if guid, err := strconv.ParseUint(strings.ReplaceAll(r.text(dir, "../../node_guid"), ":", ""), 16, 64); err == nil {
		p.NodeGUID = transport.GUID(guid)
	}
	return p, true
}

// ethernetState asks the port's network interface, and is empty if it has none. Asking the port
// takes the kernel's network lock, and on a virtual interface logs "speed is unknown" every time.
func (s Sysfs) ethernetState(r *reading, dir string) string {
	netdev := r.text(dir, "gid_attrs/ndevs/0")
	switch state := r.text(filepath.Join(string(s), "class/net", netdev), "operstate"); {
	case netdev == "" || state == "":
		return ""
	case state == "up" || state == "unknown": // A virtual interface that is up says "unknown".
		return "ACTIVE"
	}
	return "DOWN"
}

// Rate describes a port's speed.
func (s Sysfs) Rate(name transport.PortName) string { return new(reading).text(s.dir(name), "rate") }

// PKeys returns a port's partition table by index. Unused entries are zero.
func (s Sysfs) PKeys(name transport.PortName) []transport.PKey {
	var table []transport.PKey
	for dir := s.dir(name); ; {
		key, err := strconv.ParseUint(new(reading).text(dir, "pkeys/"+strconv.Itoa(len(table))), 0, 16)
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

// A reading keeps the first failure to open something that may well be there, as when this process is
// short of files. Drivers refuse to read attributes that are unset, so that is no failure.
type reading struct{ err error }

func (r *reading) note(err error) {
	failed, ok := errors.AsType[*fs.PathError](err)
	if r.err == nil && ok && failed.Op == "open" && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENODEV) {
		r.err = err
	}
}

// text reads an attribute. One that is missing, as when the adapter has just left, is empty.
func (r *reading) text(dir, name string) string {
	b, err := os.ReadFile(filepath.Join(dir, name))
	r.note(err)
	return strings.TrimSpace(string(b))
}

func (r *reading) number(dir, name string) uint64 {
	n, _ := strconv.ParseUint(r.text(dir, name), 0, 64)
	return n
}
