// Package rig runs a simulated InfiniBand subnet with SRP targets, for tests of programs that use
// libibumad. It needs no hardware, kernel module or root, and uses only unix sockets.
//
// Real: libibumad, ibsim's switches and ports, and opensm with its subnet administrator. Modelled
// here: the kernel's MAD layer (hub.go, under the preloads in shim/) and the targets (target.go).
// Not modelled: RMPP segments on the wire, global routing, and any SRP login or data. It works on
// 64-bit little-endian Linux only.
package rig

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Options describe a subnet. Beside the targets it has the host under test, a subnet manager and
// a standby for it.
type Options struct {
	Targets []Target
	// HostPKeys is the host's partition table; empty means ffff alone.
	HostPKeys []uint16
	// SecondPort gives the host another adapter, ibsim1, on the same subnet.
	SecondPort bool
	// NoMaskMatch makes the administrator one that cannot match single capability bits.
	NoMaskMatch bool
}

// A Rig is a running subnet. Its methods are for one goroutine.
type Rig struct {
	hub     *hub
	dir     string
	console io.Writer // ibsim's.
	sim     *exec.Cmd
	manager *exec.Cmd
	at      *node // Where the manager runs.

	closers []io.Closer
	stop    chan struct{}
	running sync.WaitGroup
}

// Start builds a subnet and returns once it is up.
func Start(opts Options) (_ *Rig, err error) {
	if len(opts.Targets) > maxTargets {
		return nil, fmt.Errorf("the rig holds at most %d targets", maxTargets)
	}
	r := &Rig{hub: newHub(opts), stop: make(chan struct{})}
	// Not a test's own folder, whose name may be too long for a socket.
	if r.dir, err = os.MkdirTemp("", "rig"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			r.Close()
		}
	}()
	if err := writeFiles(r.dir, map[string]string{"net": r.hub.topology(), "partitions": r.hub.partitions(), "opensm.conf": ""}); err != nil {
		return nil, err
	}
	sockets := fmt.Sprintf("%s.%d", filepath.Base(r.dir), os.Getpid())
	r.sim = command([]string{"IBSIM_SOCKNAME=" + sockets}, "ibsim", "-s", "-N", "4096", "net")
	if r.console, err = r.sim.StdinPipe(); err != nil {
		return nil, err
	}
	r.sim.Dir = r.dir
	if err := r.sim.Start(); err != nil {
		return nil, fmt.Errorf("%w (install ibsim-utils)", err)
	}
	for _, n := range r.hub.nodes {
		if n.host != "" {
			if err := r.attach(n, sockets); err != nil {
				return nil, fmt.Errorf("attach %s: %w", n.name, err)
			}
		}
	}
	r.running.Go(r.keepSysfs)
	r.at = r.hub.managers[0]
	return r, r.StartManager()
}

// Close ends the subnet. Commands started on it are the caller's to end.
func (r *Rig) Close() {
	close(r.stop)
	r.running.Wait()
	r.StopManager()
	kill(r.sim)
	for _, c := range r.closers {
		c.Close()
	}
	os.RemoveAll(r.dir)
}

func kill(c *exec.Cmd) {
	if c != nil && c.Process != nil {
		_ = c.Process.Kill()
		_ = c.Wait()
	}
}

// Sysfs is the host's stand-in for /sys.
func (r *Rig) Sysfs() string { return filepath.Join(r.dir, hostUnderTest, "sys") }

// Env gives the variables that put a program on the host, with the given shims under it as well as
// libibumad's.
func (r *Rig) Env(shims ...Shim) ([]string, error) {
	env, err := r.env(hostUnderTest, shims...)
	return append(env, "SRPD_SYSFS="+r.Sysfs()), err
}

// Command prepares a program to run under Env.
func (r *Rig) Command(shims []Shim, name string, args ...string) (*exec.Cmd, error) {
	env, err := r.Env(shims...)
	return command(env, name, args...), err
}

func (r *Rig) env(host string, shims ...Shim) ([]string, error) {
	var preload []string
	for _, s := range append([]Shim{shimUMAD}, shims...) {
		path, err := s.Build()
		if err != nil {
			return nil, err
		}
		preload = append(preload, path)
	}
	return []string{"SRPD_RIG_HOST=" + filepath.Join(r.dir, host), "LD_PRELOAD=" + strings.Join(preload, ":")}, nil
}

func command(env []string, name string, args ...string) *exec.Cmd {
	if _, err := exec.LookPath(name); err != nil && !strings.Contains(name, "/") {
		name = "/usr/sbin/" + name // Not on an ordinary user's path.
	}
	c := exec.Command(name, args...)
	c.Env = append(os.Environ(), env...)
	// Nothing outlives a test that crashes.
	c.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return c
}

// StartManager starts opensm and waits until it has set up the subnet.
func (r *Rig) StartManager() error {
	dir, err := os.MkdirTemp(r.dir, "opensm")
	if err != nil {
		return err
	}
	env, err := r.env(r.at.host)
	if err != nil {
		return err
	}
	log := filepath.Join(dir, "log")
	r.hub.mu.Lock()
	r.hub.manager = r.at
	r.hub.mu.Unlock()
	r.manager = command(append(env, "OSM_CACHE_DIR="+dir, "OSM_TMP_DIR="+dir), "opensm",
		"-F", filepath.Join(r.dir, "opensm.conf"), "-P", filepath.Join(r.dir, "partitions"),
		"-f", log, "-d2", "--dump_files_dir", dir)
	if err := r.manager.Start(); err != nil {
		return fmt.Errorf("%w (install opensm)", err)
	}
	var said []byte
	if err := waitFor("opensm", func() bool {
		said, _ = os.ReadFile(log)
		return strings.Contains(string(said), "SUBNET UP")
	}); err != nil {
		return fmt.Errorf("%w, which said:\n%s", err, said)
	}
	return r.publishAll()
}

// StopManager kills opensm. The ports stay active, as real ones do.
func (r *Rig) StopManager() {
	kill(r.manager)
	r.manager = nil
}

// MoveManager replaces opensm with one on another node.
func (r *Rig) MoveManager() error {
	r.StopManager()
	if r.at == r.hub.managers[0] {
		r.at = r.hub.managers[1]
	} else {
		r.at = r.hub.managers[0]
	}
	return r.StartManager()
}

// SetLink pulls or plugs a target's cable, for which the manager sends trap 65 or 64.
func (r *Rig) SetLink(target int, up bool) { r.setLink(r.hub.targets[target], up) }

// SetHostLink pulls or plugs the cable of ibsim0.
func (r *Rig) SetHostLink(up bool) { r.setLink(r.hub.hosts[0], up) }

func (r *Rig) setLink(n *node, up bool) {
	r.hub.mu.Lock()
	n.down = !up
	r.hub.mu.Unlock()
	verb := "Unlink"
	if up {
		verb = "ReLink"
	}
	fmt.Fprintf(r.console, "%s %q\n", verb, n.name)
}

// Change edits a target, though not its partitions. A change to Stopped sends trap 144.
func (r *Rig) Change(target int, edit func(*Target)) {
	r.hub.mu.Lock()
	defer r.hub.mu.Unlock()
	n := r.hub.targets[target]
	before := n.capabilities()
	if edit(n.target); n.capabilities() != before {
		r.hub.announceCapabilities(n)
	}
}

// Requests counts the SA and device-management requests that the host has sent.
func (r *Rig) Requests() int {
	r.hub.mu.Lock()
	defer r.hub.mu.Unlock()
	return r.hub.hostRequests
}

func waitFor(what string, ready func() bool) error {
	for end := time.Now().Add(2 * time.Minute); !ready(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			return errors.New("gave up waiting for " + what)
		}
	}
	return nil
}

// listen serves a socket in one of the hosts' folders until the rig is closed.
func (r *Rig) listen(path string, serve func(*net.UnixConn)) error {
	l, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: filepath.Join(r.dir, path)})
	if err != nil {
		return err
	}
	r.closers = append(r.closers, l)
	go func() {
		for {
			c, err := l.AcceptUnix()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				serve(c)
			}()
		}
	}()
	return nil
}
