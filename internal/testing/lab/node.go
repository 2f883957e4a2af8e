//go:build lab

package lab

// The node is a third guest, with no disk. Its root is the peer's /dev/vda, over two wires of their own.
// Its third card takes the far end of the tests' eth0.

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

const nodeAddress = "203.0.113.130:7000"

func (h *host) wire(mine, theirs string) []string {
	return []string{"-w", h.path(mine) + ":" + h.path(theirs)}
}

func (h *host) doForNode(request []string) error {
	switch request[0] {
	case "make-node": // make-node TOOL PACKAGE UPGRADE, with the commands in out/node-commands
		return h.run(nil, "bash", "-c", `scripts/lab/node make "$@" <"$0"`, h.path("out/node-commands"), request[1], h.path("disk"), request[2], request[3])
	case "check-node": // check-node FILES
		return h.run(nil, "scripts/lab/node", "check", h.path("disk"), request[1])
	case "boot-node-target":
		wires := slices.Concat(h.wire("t0", "n0"), h.wire("t1", "n1"), h.wire("b2", "a2"))
		return h.bootWiredPeer(hardware{"768M", 1}, append(wires, "-d", h.path("disk"), "scripts/lab/peer", "plain"))
	case "boot-node": // boot-node PARAMETER...
		return h.bootNode(request[1:])
	case "await-node-shutdown":
		select {
		case <-h.node.done:
			return h.node.err
		case <-time.After(80 * time.Second): // Below the 90 s after which systemd gives up on a unit.
			return errors.New("the node did not shut down")
		}
	case "kill-node":
		h.killNode()
		return nil
	}
	return fmt.Errorf("unknown request %q", request)
}

func (h *host) bootNode(parameters []string) error {
	h.killNode()
	console, err := os.Create(h.path("out/node.log"))
	if err != nil {
		return err
	}
	args := slices.Concat(h.wire("n0", "t0"), h.wire("n1", "t1"), h.wire("b0", "a0"), []string{"-k", "6.12", "-t", "3600", "-b", h.path("disk.initrd")})
	node := h.boot(console, hardware{"768M", 1}, append(args, parameters...))
	go func() {
		<-node.done
		console.Close()
	}()
	h.node = node
	return nil
}

func (h *host) killNode() {
	if h.node != nil {
		h.node.kill()
		<-h.node.done
		h.node = nil
	}
}

// Node is a Machine. It takes each script on a connection of its own, and ends the output with the status.
func Node(script string) (string, error) {
	conn, err := net.DialTimeout("tcp", nodeAddress, 2*time.Second)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_, err = io.WriteString(conn, script)
	if err := errors.Join(err, conn.(*net.TCPConn).CloseWrite(), conn.SetDeadline(time.Now().Add(Pick(3*time.Minute, 10*time.Minute)))); err != nil {
		return "", err
	}
	all, err := io.ReadAll(conn)
	const statusBytes = 4
	if err != nil || len(all) < statusBytes {
		return string(all), errors.Join(errors.New("the node did not finish"), err)
	}
	out, status := string(all[:len(all)-statusBytes]), strings.TrimSpace(string(all[len(all)-statusBytes:]))
	if n, err := strconv.Atoi(status); n != 0 || err != nil {
		return out, errors.New("exit status " + status)
	}
	return strings.TrimSpace(out), nil
}
