//go:build lab

package lab

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

var (
	kernels   = flag.String("kernels", "6.12,6.1,latest", "kernel series to test, in order")
	soak      = flag.Bool("soak", false, "run every test on every kernel and kind of device, with the long counts on the first kernel")
	exports   = flag.String("exports", "device,ublk", "kinds of device to test, in order")
	fronts    = flag.Bool("fronts", false, "keep every export moving between the engine's loop and two front loops")
	useKernel = flag.Bool("kernel-initiator", false, "log in with ib_srp, to show that a test's fault is real")
)

const (
	roleVariable = "SRPD_LAB_ROLE"
	workVariable = "SRPD_LAB_WORK"
)

// Main plays the part that this process was started for, and returns its exit status.
func Main(m *testing.M) int {
	flag.Parse()
	var err error
	switch role := os.Getenv(roleVariable); {
	case role == "tests":
		return m.Run()
	case role == "agent":
		err = serveAgent()
	case flag.Lookup("test.list").Value.String() != "":
		return m.Run()
	default:
		err = runHost()
	}
	if err != nil {
		fmt.Println("lab:", err)
		return 1
	}
	return 0
}

// A host boots guests, and does for the tests what they cannot do from inside one.
type host struct {
	ctx              context.Context
	repo, work, self string
	pass
	peer, node *guest
}

// A guest is a running scripts/lab/vm.
type guest struct {
	kill context.CancelFunc
	done chan struct{}
	err  error // Set before done is closed.
}

type hardware struct {
	memory     string
	processors int
}

func runHost() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGPIPE)
	defer stop()
	h := &host{ctx: ctx}
	if h.repo, err = filepath.Abs("../../.."); err != nil {
		return err
	}
	if h.self, err = os.Executable(); err != nil {
		return err
	}
	if h.work, err = os.MkdirTemp("", "srpd-lab"); err != nil {
		return err
	}
	defer os.RemoveAll(h.work)

	if *fronts { // The package that a test builds inherits it too.
		if err := os.Setenv("GOFLAGS", os.Getenv("GOFLAGS")+" -tags=forcefronts"); err != nil {
			return err
		}
	}
	series := strings.Split(*kernels, ",")
	if err := h.run(nil, "scripts/lab/prepare", series...); err != nil {
		return err
	}
	if *soak {
		const cluster = "pacemaker pacemaker-cli-utils corosync resource-agents watchdog"
		if err := h.run(nil, "bash", "-c", "source scripts/lab/common.sh; unpack "+cluster); err != nil {
			return err
		}
	}
	if !*useKernel {
		if err := h.run(nil, "go", "build", "-o", h.path("bin/srpd"), "./cmd/srpd"); err != nil {
			return err
		}
	}
	if err := h.buildReleases(); err != nil {
		return err
	}
	tests, err := exec.CommandContext(ctx, h.self, "-test.list=^Test").Output()
	if err != nil {
		return err
	}
	lock, err := takeLock()
	if err != nil {
		return err
	}
	defer lock.Close()

	for i, p := range passesOf(series, strings.Split(*exports, ",")) {
		h.pass = p
		run, skip := flag.Lookup("test.run").Value.String(), []string{p.unfit()}
		if own := flag.Lookup("test.skip").Value.String(); own != "" {
			skip = append(skip, own)
		}
		if run == "" && !h.soaks() {
			skip = append(skip, "^TestSoak")
		}
		if i > 0 && !*soak && run == "" {
			run = p.repeated()
		}
		guests, badPattern := guestsOf(strings.Fields(string(tests)), run, skip)
		if badPattern != nil {
			return badPattern
		}
		for _, skip := range guests {
			err = errors.Join(err, h.runTests(run, skip))
		}
	}
	return err
}

// soaks is for the first kernel. The long counts test srpd, and a later kernel only how srpd meets it.
func (h *host) soaks() bool { return *soak && strings.HasPrefix(*kernels+",", h.kernel+",") }

func takeLock() (*os.File, error) {
	lock, err := os.OpenFile(filepath.Join(os.TempDir(), "srpd-lab.lock"), os.O_RDONLY|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	if syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
		fmt.Println("lab: waiting for another lab to finish")
		err = syscall.Flock(int(lock.Fd()), syscall.LOCK_EX)
	}
	return lock, err
}

func (h *host) path(name string) string { return filepath.Join(h.work, name) }

func (h *host) run(env []string, name string, args ...string) error {
	cmd := exec.CommandContext(h.ctx, name, args...)
	cmd.Dir, cmd.Env = h.repo, append(os.Environ(), env...)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, out)
	}
	return nil
}

// runTests makes one pass. A failed test may leave its guest wedged, so the guest
// stops there and a new one takes the tests that have not begun.
func (h *host) runTests(run string, skip []string) error {
	var failed error
	for h.ctx.Err() == nil {
		fmt.Println("lab: booting", h.pass)
		if err := os.RemoveAll(h.path("out")); err != nil {
			return err
		}
		args := append(h.wires("a", "b"), "-t", "0", "-o", h.path("out"))
		args = append(args, h.command("tests")...)
		flag.Visit(func(f *flag.Flag) {
			switch f.Name {
			case "test.v", "test.count", "test.failfast", "fronts", "kernel-initiator":
				args = append(args, "-"+f.Name+"="+f.Value.String())
			}
		})
		args = append(args, fmt.Sprint("-soak=", h.soaks()))
		tests := h.boot(os.Stdout, hardware{"3G", 2}, append(args, "-exports="+string(h.export), "-test.run="+run, "-test.skip="+strings.Join(skip, "|")))
		h.serve(tests)
		h.killNode()
		h.killPeer()
		if tests.err == nil {
			return failed
		}
		failed = fmt.Errorf("tests failed on %v", h.pass)
		begun, _ := os.ReadFile(h.path("out/begun"))
		var exit *exec.ExitError
		reachedEnd := errors.As(tests.err, &exit) && exit.ExitCode() == 1
		if reachedEnd || len(begun) == 0 || flag.Lookup("test.failfast").Value.String() == "true" {
			return failed
		}
		skip = append(skip, "^("+strings.Join(strings.Fields(string(begun)), "|")+")$")
	}
	return h.ctx.Err()
}

// command is how a guest runs this binary.
func (h *host) command(role string) []string {
	return []string{"env", roleVariable + "=" + role, workVariable + "=" + h.work, h.self}
}

// wires gives a guest eth0 and eth1 for RDMA and eth2 for the peer's commands.
func (h *host) wires(mine, theirs string) (args []string) {
	for i := range 3 {
		args = append(args, "-w", fmt.Sprintf("%s%d:%s%d", h.path(mine), i, h.path(theirs), i))
	}
	return args
}

// moveWire renames the sockets at both ends of a wire. QEMU sends each packet by name, and drops
// it if no socket has that name.
func (h *host) moveWire(wire, from, to string) error {
	a, b := h.path("a"+wire), h.path("b"+wire)
	return errors.Join(os.Rename(a+from, a+to), os.Rename(b+from, b+to))
}

func (h *host) boot(console io.Writer, size hardware, args []string) *guest {
	ctx, kill := context.WithCancel(h.ctx)
	g := &guest{kill: kill, done: make(chan struct{})}
	cmd := exec.CommandContext(ctx, "scripts/lab/vm", append([]string{"-k", h.kernel}, args...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = h.repo, console, console
	cmd.Env = append(os.Environ(), "LAB_LOCKED=1", "LAB_MEM="+size.memory, fmt.Sprint("LAB_CPUS=", size.processors), "TMPDIR="+h.work,
		"PATH="+h.path("bin")+":"+os.Getenv("PATH"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	go func() {
		defer kill()
		g.err = cmd.Run()
		close(g.done)
	}()
	return g
}

// serve answers the tests' requests (see askHost) until their guest ends. It ends a guest whose
// heartbeat stops, since a hung kernel cannot time out its own tests.
func (h *host) serve(tests *guest) {
	beat := time.Now()
	for {
		select {
		case <-tests.done:
			return
		case <-time.After(100 * time.Millisecond):
		}
		if os.Remove(h.path("out/heartbeat")) == nil {
			beat = time.Now()
		} else if time.Since(beat) > 3*time.Minute {
			fmt.Println("lab: the guest has hung")
			tests.kill()
		}
		request, err := os.ReadFile(h.path("out/request"))
		if err != nil {
			continue
		}
		os.Remove(h.path("out/request"))
		reply := ""
		if err := h.do(strings.Fields(string(request))); err != nil {
			reply = err.Error()
		}
		if err := publish(h.path("out/reply"), reply); err != nil {
			fmt.Println("lab:", err)
			tests.kill()
		}
		beat = time.Now()
	}
}

func (h *host) do(request []string) error {
	switch request[0] {
	case "boot": // boot MEMORY
		return h.bootPeer(hardware{request[1], 2}, "-d", h.path("disk"), "scripts/lab/peer", "plain")
	case "boot-systemd":
		// systemd keeps having the kernel patch its own code, which can crash a second emulated processor.
		return h.bootPeer(hardware{"1G", 1}, "-s", "-r", h.path("disk"), "scripts/lab/peer", "systemd")
	case "kill":
		h.killPeer()
		return nil
	case "check":
		select {
		case <-h.peer.done:
			return errors.Join(errors.New("the peer has ended"), h.peer.err)
		default:
			return nil
		}
	case "silence": // silence WIRE
		return h.moveWire(request[1], "", ".silent")
	case "restore": // restore WIRE
		return h.moveWire(request[1], ".silent", "")
	case "await-shutdown":
		select {
		case <-h.peer.done:
			return h.peer.err
		case <-time.After(80 * time.Second): // Below the 90 s after which systemd gives up on a unit.
			return errors.New("the peer did not shut down")
		}
	case "new-disk": // new-disk [ext4]
		h.killPeer()
		os.Remove(h.path("disk"))
		if err := h.run(nil, "truncate", "-s", "512M", h.path("disk")); err != nil || len(request) == 1 {
			return err
		}
		return h.run(nil, "bash", "-c", `source scripts/lab/common.sh; with_unpacked mkfs.ext4 -q "$0"`, h.path("disk"))
	case "package": // package VERSION
		if built, _ := filepath.Glob(h.path("dist/srpd_" + request[1] + "_*.deb")); len(built) > 0 {
			return nil
		}
		return h.run([]string{"SRPD_VERSION=" + request[1]}, "scripts/package", "-o", h.path("dist"), "deb")
	}
	return h.doForNode(request)
}

func (h *host) bootPeer(size hardware, args ...string) error {
	return h.bootWiredPeer(size, append(h.wires("b", "a"), args...))
}

func (h *host) bootWiredPeer(size hardware, args []string) error {
	h.killPeer()
	console, err := os.Create(h.path("out/peer.log"))
	if err != nil {
		return err
	}
	args = append([]string{"-t", "3600"}, args...)
	peer := h.boot(console, size, append(args, h.command("agent")...))
	go func() {
		<-peer.done
		console.Close()
	}()
	h.peer = peer
	return nil
}

func (h *host) killPeer() {
	if h.peer != nil {
		h.peer.kill()
		<-h.peer.done
		h.peer = nil
	}
}

// publish writes a file so that a reader never sees part of it.
func publish(path, text string) error {
	if err := os.WriteFile(path+".new", []byte(text), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
