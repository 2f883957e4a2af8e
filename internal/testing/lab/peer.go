//go:build lab

package lab

import (
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"strings"
	"time"
)

const agentAddress = "203.0.113.2:7000"

// A Machine runs a bash script, which stops at its first error, and returns all that it printed.
type Machine func(script string) (string, error)

// Here is the guest that runs the tests.
func Here(script string) (string, error) {
	cmd := exec.Command("bash", "-euo", "pipefail", "-c", script)
	cmd.WaitDelay = time.Second
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

// Agent is the peer's service.
type Agent struct{}

// A Result is how a script on the peer ended.
type Result struct{ Output, Failure string }

// Run runs a script.
func (Agent) Run(script string, result *Result) error {
	var err error
	if result.Output, err = Here(script); err != nil {
		result.Failure = err.Error()
	}
	return nil
}

func serveAgent() error {
	listener, err := net.Listen("tcp", agentAddress)
	if err == nil {
		err = rpc.Register(Agent{})
	}
	if err == nil {
		rpc.Accept(listener)
	}
	return err
}

var agent *rpc.Client

// Peer is the second guest.
func Peer(script string) (string, error) {
	if agent == nil {
		return "", errors.New("the peer is not running")
	}
	var result Result
	err := agent.Call("Agent.Run", script, &result)
	if err == nil && result.Failure != "" {
		err = errors.New(result.Failure)
	}
	return result.Output, err
}

// askHost makes one of the requests in host.do, through the folder that both can write.
func (l *Lab) askHost(request string) {
	l.Helper()
	defer l.noteIfSlow(request, time.Now())
	l.Must(publish(outDir+"/request", request))
	for ; ; time.Sleep(50 * time.Millisecond) {
		if reply, err := os.ReadFile(outDir + "/reply"); err == nil {
			l.Must(os.Remove(outDir + "/reply"))
			if len(reply) > 0 {
				l.Fatalf("host: %s: %s", request, reply)
			}
			return
		}
	}
}

// BootPeer starts the peer with a boot request, and waits until it takes commands.
func (l *Lab) BootPeer(request string) {
	l.Helper()
	l.KillPeer()
	l.askHost(request)
	l.awaitPeer()
}

func (l *Lab) awaitPeer() {
	l.Helper()
	l.Sh("modprobe virtio_net; ip address replace 203.0.113.1/24 dev eth2; ip link set eth2 up")
	l.Await("the peer to boot", 3*time.Minute, func() bool {
		l.askHost("check")
		conn, err := net.DialTimeout("tcp", agentAddress, time.Second)
		if err == nil {
			agent = rpc.NewClient(conn)
		}
		return err == nil
	})
	console, _ := os.ReadFile(outDir + "/peer.log")
	if Grep(string(console), "booting it again") != "" {
		l.Logf("the peer had to be booted again:\n%s", console)
	}
}

// KillPeer cuts the peer's power.
func (l *Lab) KillPeer() {
	l.Helper()
	l.askHost("kill")
	if agent != nil {
		agent.Close()
		agent = nil
	}
}

// Silence makes a wire drop everything in both directions, with its link still up, until the
// returned function is called.
//
// The host does the dropping. While tc replaces a qdisc the interface refuses packets, and Soft-RoCE
// answers a refusal by failing the queue pair. If that is QP1, the port never connects again.
func (l *Lab) Silence(wire int) (restore func()) {
	l.Helper()
	l.askHost(fmt.Sprint("silence ", wire))
	return func() { l.askHost(fmt.Sprint("restore ", wire)) }
}
