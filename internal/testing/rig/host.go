package rig

// What a program sees of an adapter: its device files, and its part of sysfs.

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"srpd/transport"
)

const eventClientReregister = 17 // Of enum ibv_event_type.

func (r *Rig) attach(n *node, sockets string) (err error) {
	if n.sim, err = dialSim(sockets, n); err != nil {
		return err
	}
	r.closers = append(r.closers, n.sim)
	go n.sim.receive(func(p packet) { r.hub.fromSim(n, p) })
	file := func(kind string) string { return fmt.Sprint(n.host, "/", kind, n.device) }
	return errors.Join(
		r.describe(n), r.publish(n), r.plug(n),
		r.listen(file("umad"), func(c *net.UnixConn) { r.hub.serveUMAD(n, c) }),
		r.listen(file("events"), func(c *net.UnixConn) { r.hub.serveEvents(n, c) }),
		r.listen(file("issm"), func(c *net.UnixConn) { // Holding this open marks a manager's port.
			_, _ = n.sim.control(ctlSetIsSM, 1)
			_, _ = io.Copy(io.Discard, c)
			_, _ = n.sim.control(ctlSetIsSM, 0)
		}),
	)
}

func (h *hub) serveEvents(n *node, c *net.UnixConn) {
	q := newQueue(c)
	h.mu.Lock()
	n.listeners = append(n.listeners, q)
	h.mu.Unlock()
	_, _ = io.Copy(io.Discard, c)
	h.mu.Lock()
	defer h.mu.Unlock()
	n.listeners = slices.DeleteFunc(n.listeners, func(other *queue) bool { return other == q })
	q.close()
}

func (n *node) deviceName() string { return fmt.Sprint("ibsim", n.device) }

// describe writes the attributes that never change.
func (r *Rig) describe(n *node) error {
	device, mad := "devices/"+n.deviceName()+"/", "class/infiniband_mad/"
	umad, port := fmt.Sprint(mad, "umad", n.device, "/"), device+"ports/1/"
	files := map[string]string{
		mad + "abi_version":       "5",
		umad + "ibdev":            n.deviceName(),
		umad + "port":             "1",
		device + "node_type":      "1: CA",
		device + "node_guid":      transport.GUID(n.guid).Colons(),
		device + "sys_image_guid": transport.GUID(n.guid).Colons(),
		port + "lid":              fmt.Sprintf("%#x", n.lid),
		port + "lid_mask_count":   "0",
		port + "sm_sl":            "0",
		port + "phys_state":       "5: LinkUp",
		port + "rate":             "10 Gb/sec (4X SDR)",
		port + "cap_mask":         "0x0050c048",
		port + "link_layer":       "InfiniBand",
		port + "gids/0":           transport.NewGID(0xfe80<<48, transport.GUID(n.portGUID())).Colons(),
		"class/scsi_host/.keep":   "", // Without this folder, ibsrpdm -c prints nothing.
	}
	for i := range uint16(16) {
		files[fmt.Sprint(port, "pkeys/", i)] = fmt.Sprintf("0x%04x", n.pkeyAt(i))
	}
	return writeFiles(filepath.Join(r.dir, n.host, "sys"), files)
}

func (r *Rig) classEntry(n *node) string {
	return filepath.Join(r.dir, n.host, "sys/class/infiniband", n.deviceName())
}

// plug lists the adapter in its class, by a link as the real sysfs does.
func (r *Rig) plug(n *node) error {
	if err := os.MkdirAll(filepath.Dir(r.classEntry(n)), 0o755); err != nil {
		return err
	}
	return os.Symlink("../../devices/"+n.deviceName(), r.classEntry(n))
}

// SetPresent takes ibsim0 out of the host, failing its open files, or puts it back.
func (r *Rig) SetPresent(present bool) error {
	n := r.hub.hosts[0]
	if present {
		if err := r.plug(n); !errors.Is(err, os.ErrExist) {
			return err
		}
		return nil
	}
	err := os.Remove(r.classEntry(n))
	r.hub.mu.Lock()
	defer r.hub.mu.Unlock()
	for _, a := range n.agents {
		a.out.conn.Close()
	}
	return err
}

// keepSysfs follows the ports' state in ibsim.
func (r *Rig) keepSysfs() {
	for {
		select {
		case <-time.After(100 * time.Millisecond):
			_ = r.publishAll() // ibsim may be busy; the next round does as well.
		case <-r.stop:
			return
		}
	}
}

func (r *Rig) publishAll() error {
	var errs []error
	for _, n := range slices.Concat(r.hub.hosts, r.hub.managers[:]) {
		errs = append(errs, r.publish(n))
	}
	return errors.Join(errs...)
}

func (r *Rig) publish(n *node) error {
	n.sim.publishing.Lock()
	defer n.sim.publishing.Unlock()
	info, err := n.sim.control(ctlPortInfo)
	if err != nil {
		return err
	}
	state := info[32] & 7
	return writeFiles(filepath.Join(r.dir, n.host, "sys/devices", n.deviceName(), "ports/1"), map[string]string{
		"sm_lid": fmt.Sprintf("%#x", be.Uint16(info[18:])),
		"state":  fmt.Sprintf("%d: %s", state, [8]string{"NOP", "DOWN", "INIT", "ARMED", "ACTIVE"}[state]),
	})
}

// writeFiles gives each file one line of text, which a reader sees whole or not at all.
func writeFiles(dir string, files map[string]string) error {
	for name, text := range files {
		path := filepath.Join(dir, name)
		if old, _ := os.ReadFile(path); string(old) == text+"\n" {
			continue
		}
		if err := errors.Join(
			os.MkdirAll(filepath.Dir(path), 0o755),
			os.WriteFile(path+".new", []byte(text+"\n"), 0o644),
			os.Rename(path+".new", path),
		); err != nil {
			return err
		}
	}
	return nil
}

// WriteSysfs adds files, each of one line, to the host's sysfs.
func (r *Rig) WriteSysfs(files map[string]string) error { return writeFiles(r.Sysfs(), files) }
