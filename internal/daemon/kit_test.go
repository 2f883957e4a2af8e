package daemon

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/engine"
	sim "srpd/internal/testing/simtarget"
	"srpd/nbd"
	"srpd/reactor"
	"srpd/transport"
	"srpd/transport/ports"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "12") // The tests mostly wait for timers.
	goleak.VerifyTestMain(m)
}

// sparseBytes is a size at which a simulated LUN takes memory only where it is written.
const sparseBytes = 2 << 30

// A site is a daemon and a simulated target with two ports and two LUNs. Each start makes the
// target anew, with the same identities and nothing written, as after a power cut.
type site struct {
	testing.TB
	*Daemon
	loop    engine.Loop
	kernel  *fakeKernel // Nil for a daemon on real threads and sockets.
	dir     string
	records string
	logger  *zap.Logger
	fabric  *sim.Fabric
	target  *sim.Target
	luns    [2]*sim.LUN
	specs   [2]string
	// before may alter the target before the daemon meets it.
	before func()
	// writeFault, if set, takes the place of each write of a state file.
	writeFault atomic.Pointer[func() error]
	withhold   func(initiator.Identity) string
}

func newSite(t testing.TB, toml string) *site { return newSiteOn(t, nil, toml) }

func newSiteOn(t testing.TB, kernel *fakeKernel, toml string) *site {
	// Not t.TempDir, whose names are too long for a socket.
	dir, err := os.MkdirTemp("", "srpd")
	if err != nil {
		t.Fatal(err)
	}
	records, err := os.MkdirTemp("/dev/shm", "srpd")
	if err != nil {
		t.Fatal(err)
	}
	s := &site{TB: t, kernel: kernel, dir: dir, records: records, logger: zap.NewNop(), before: func() {}}
	t.Cleanup(func() {
		s.stop()
		s.must(errors.Join(os.RemoveAll(dir), os.RemoveAll(records)))
	})
	s.configure(toml)
	s.start()
	return s
}

func (s *site) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// configure writes the config, after the line "[defaults]" and one that gives the kind of export.
func (s *site) configure(toml string) {
	toml = strings.NewReplacer("PORT0", s.specs[0], "PORT1", s.specs[1]).Replace(toml)
	kind := config.ExportSocket
	if s.kernel != nil {
		kind = config.ExportDevice
	}
	s.must(os.WriteFile(filepath.Join(s.dir, "srpd.toml"), []byte("[defaults]\nexport = '"+string(kind)+"'\n"+toml), 0o600))
}

func (s *site) open() (*Daemon, error) {
	opts := Options{
		StateDir: filepath.Join(s.dir, "state"), SocketDir: s.dir, Sysfs: ports.Sysfs(s.dir), Log: s.logger, LogLevel: zap.NewAtomicLevel(),
		RecordDir: s.records, ConfigCopy: filepath.Join(s.dir, "config.json"), Withhold: s.withhold,
		LoadConfig: func() (*config.Config, error) { return config.Load(filepath.Join(s.dir, "srpd.toml")) },
		NewDialer:  func(loop *reactor.Loop) transport.Dialer { return s.makeFabric(loop, loop) },
	}
	if k := s.kernel; k != nil {
		k.loop = startFakeLoop()
		opts.Simulation = &Simulation{
			Simulation: engine.Simulation{
				Loop: k.loop, Dialer: s.makeFabric(k.loop, k.loop.Clock), Seed: k.seed, Uptime: func() time.Duration { return time.Since(k.booted) },
			},
			Drivers: drivers{config.ExportDevice: k}, Subnet: noSubnet{},
		}
	}
	return Open(opts)
}

func (s *site) makeFabric(loop engine.Loop, sched reactor.Scheduler) *sim.Fabric {
	s.loop = loop
	loop.Call(func() {
		s.fabric = sim.NewFabric(sched)
		s.target = s.fabric.AddTarget(sim.TargetConfig{Ports: 2})
		for i, serial := range []string{"first", "second"} {
			s.luns[i] = s.target.AddLUN(initiator.LUN(i), sim.LUNConfig{Serial: serial, WriteCache: true, SizeBytes: sparseBytes})
			s.specs[i] = config.FormatTarget(s.target.Spec(i))
		}
		s.before()
	})
	return s.fabric
}

func (s *site) start() {
	s.Helper()
	var err error
	s.Daemon, err = s.open()
	s.must(err)
	replace := s.store.ReplaceFile
	s.store.ReplaceFile = func(path string, data []byte) error {
		if fault := s.writeFault.Load(); fault != nil {
			return (*fault)()
		}
		return replace(path, data)
	}
	s.must(s.Start())
}

func (s *site) stop() {
	if s.Daemon != nil {
		s.settle()
		s.Stop()
		s.Daemon = nil
		if s.kernel != nil {
			s.kernel.loop.Call(func() { close(s.kernel.loop.ended) })
		}
		s.must(s.fabric.Finish())
	}
}

// kill leaves the state folder and the records as SIGKILL would. atDeath sees the target at that moment.
func (s *site) kill(atDeath func()) {
	s.settle()
	dirs := []string{filepath.Join(s.dir, "state"), s.records}
	var err error
	s.loop.Call(func() {
		atDeath()
		for _, dir := range dirs {
			err = errors.Join(err, copyWhole(dir, dir+".killed"))
		}
	})
	s.stop()
	for _, dir := range dirs {
		s.must(errors.Join(err, os.RemoveAll(dir), os.Rename(dir+".killed", dir)))
	}
}

// copyWhole begins again if a file is renamed under it.
func copyWhole(from, to string) error {
	for {
		if err := os.CopyFS(to, os.DirFS(from)); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if _, err := os.Stat(from); errors.Join(err, os.RemoveAll(to)) != nil {
			return err
		}
	}
}

func (s *site) fillStateFolder() { s.writeFault.Store(new(func() error { return syscall.ENOSPC })) }

func (s *site) stateFile(name string) string { return filepath.Join(s.dir, "state", name) }

// pollEvery divides none of the daemon's periods, so that on a fake clock a test never races with it.
const pollEvery = 10_000_019 * time.Nanosecond

// settle lets a daemon on a fake clock finish all that is due, since that clock moves only then.
func (s *site) settle() {
	if s.kernel != nil {
		time.Sleep(101 * time.Nanosecond)
	}
}

func (s *site) eventually(what string, holds func() bool) {
	s.Helper()
	s.settle()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(pollEvery) {
		if time.Now().After(deadline) {
			s.Fatalf("waited in vain for %s: %+v", what, s.status())
		}
	}
}

func (s *site) awaitMark(device int, ending string) {
	s.Helper()
	s.awaitMarkOf(s.status().Devices[device].ID, ending)
}

func (s *site) awaitMarkOf(id, ending string) {
	s.Helper()
	name := s.stateFile("marks/" + id + "." + ending)
	s.eventually(name, func() bool { _, err := os.Stat(name); return err == nil })
}

func block(b byte) []byte { return bytes.Repeat([]byte{b}, 4096) }

// firstByte is what the target would answer for the start of LUN 0.
func (s *site) firstByte() byte {
	got := make([]byte, 512)
	s.loop.Call(func() { s.luns[0].Peek(got, 0) })
	return got[0]
}

func (s *site) intercept(op sim.Op, fault sim.Fault) {
	s.target.Intercept = func(c sim.Command) sim.Fault {
		if c.Op == op {
			return fault
		}
		return sim.Fault{}
	}
}

// alone is the line of a config that has writes answered early.
const alone = "sharing = 'exclusive'\n"

// beginOutage has c write, which needs alone, and cuts the target's power before any flush has covered that.
func (s *site) beginOutage(c client, data []byte) {
	s.Helper()
	s.loop.Call(func() { s.intercept(sim.OpSyncCache, sim.Fault{Status: sim.StatusBusy}) })
	if errno := c.do(nbd.OpWrite, data); errno != nbd.OK {
		s.Fatalf("the write gave errno %d", errno)
	}
	s.loop.Call(func() { s.target.PowerOff(); s.target.Intercept = nil })
	s.eventually("the outage", func() bool { return s.status().Devices[0].State != control.DeviceUp })
}

// stopWithUnflushed stops the daemon in such an outage, with the client still there.
func (s *site) stopWithUnflushed(data []byte) {
	s.Helper()
	s.beginOutage(s.client(0), data)
	s.stop()
}

func (s *site) writeAndLeave() {
	c := s.client(0)
	c.do(nbd.OpWrite, block(2))
	s.must(c.Close())
	s.eventually("the client to go", func() bool { return !s.model.inUse(s.firstDisk()) })
}

func (c client) wantFlush(want nbd.Errno, why string) {
	c.Helper()
	if got := c.do(nbd.OpFlush, nil); got != want {
		c.Fatalf("%s: the flush gave errno %d, want %d", why, got, want)
	}
}

func (s *site) login(target string) control.LoginResult {
	s.Helper()
	r, err := s.Login(s.Context(), control.LoginRequest{Target: target})
	s.must(err)
	return r
}

func (s *site) status() control.Status {
	st, err := s.Status(s.Context())
	s.must(err)
	return st
}

// summary gives each target as "name origin state path...", then each device as "serial state paths".
func (s *site) summary() string {
	var lines []string
	st := s.status()
	for _, t := range st.Targets {
		line := []string{t.Name, string(t.Origin), string(t.State)}
		for _, p := range t.Paths {
			line = append(line, p.State)
		}
		lines = append(lines, strings.Join(line, " "))
	}
	for _, d := range st.Devices {
		line := []string{d.Serial, string(d.State)}
		if d.Path == "" {
			line = append(line, "unexported")
		}
		for _, p := range d.Paths {
			line = append(line, p.State)
		}
		lines = append(lines, strings.Join(line, " "))
	}
	return strings.Join(lines, "; ")
}

func (s *site) await(summary string) {
	s.Helper()
	for deadline := time.Now().Add(30 * time.Second); s.summary() != summary; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatalf("got  %s\nwant %s", s.summary(), summary)
		}
	}
}

func (s *site) wantError(err error, code control.Code, words string) {
	s.Helper()
	got := control.CodeFailed
	if e, ok := errors.AsType[*control.Error](err); ok {
		got = e.Code
	}
	if err == nil || got != code || !strings.Contains(err.Error(), words) {
		s.Fatalf("got %v (%s), want %q (%s)", err, got, words, code)
	}
}

// A client speaks just enough NBD.
type client struct {
	*site
	net.Conn
	flags uint16 // Of each request.
}

func (s *site) dial(uri string) (client, error) {
	_, path, _ := strings.Cut(uri, "socket=")
	conn, err := net.Dial("unix", path)
	s.must(err)
	s.Cleanup(func() { _ = conn.Close() })
	s.must(conn.SetDeadline(time.Now().Add(time.Minute)))
	if _, err = conn.Write([]byte("\x00\x00\x00\x03IHAVEOPT\x00\x00\x00\x01\x00\x00\x00\x00")); err == nil {
		_, err = io.ReadFull(conn, make([]byte, 18+10))
	}
	return client{site: s, Conn: conn}, err
}

func (s *site) client(device int) client {
	c, err := s.dial(s.status().Devices[device].Path)
	s.must(err)
	return c
}

func (c client) send(op nbd.Op, length int, payload []byte) { c.sendAt(op, 0, length, payload) }

func (c client) sendAt(op nbd.Op, offset int64, length int, payload []byte) {
	header := make([]byte, 28)
	binary.BigEndian.PutUint32(header, 0x25609513)
	binary.BigEndian.PutUint16(header[4:], c.flags)
	binary.BigEndian.PutUint16(header[6:], uint16(op))
	binary.BigEndian.PutUint64(header[16:], uint64(offset))
	binary.BigEndian.PutUint32(header[24:], uint32(length))
	_, err := c.Write(append(header, payload...))
	c.must(err)
}

func (c client) do(op nbd.Op, data []byte) nbd.Errno { return c.doAt(op, 0, data) }

func (c client) doAt(op nbd.Op, offset int64, data []byte) nbd.Errno {
	c.Helper()
	if op == nbd.OpWrite {
		c.sendAt(op, offset, len(data), data)
	} else {
		c.sendAt(op, offset, len(data), nil)
	}
	reply := make([]byte, 16)
	_, err := io.ReadFull(c, reply)
	errno := nbd.Errno(binary.BigEndian.Uint32(reply[4:]))
	if err == nil && errno == nbd.OK && op == nbd.OpRead {
		_, err = io.ReadFull(c, data)
	}
	c.must(err)
	return errno
}
