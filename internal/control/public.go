package control

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"golang.org/x/net/netutil"
)

const (
	// maxPublicCallers is how many of the daemon's files one listener's callers can hold. The rest wait in
	// the kernel's backlog.
	maxPublicCallers   = 32
	publicReadTimeout  = 5 * time.Second
	publicWriteTimeout = time.Minute
	maxPublicHeaders   = 16 << 10
)

// ServePublic serves callers that have shown no privilege, until the server is closed. They are limited in
// number and time, and a connection ends with its first answer, so one that a monitor leaks holds nothing.
func ServePublic(server *http.Server, l net.Listener) error {
	server.ReadTimeout, server.WriteTimeout, server.MaxHeaderBytes = publicReadTimeout, publicWriteTimeout, maxPublicHeaders
	server.SetKeepAlivesEnabled(false)
	return server.Serve(netutil.LimitListener(l, maxPublicCallers))
}

// readOnlySocket is the path of the socket that goes with a control socket.
func readOnlySocket(control string) string { return strings.TrimSuffix(control, ".sock") + "-ro.sock" }

// ListenReadOnly makes the socket for ReadOnlyHandler, which every user may call.
func ListenReadOnly(control string) (net.Listener, error) {
	path := readOnlySocket(control)
	if err := checkSocketPath(path); err != nil {
		return nil, err
	}
	l, err := listen(path)
	if err != nil {
		return nil, fmt.Errorf("make the read-only socket %s: %w", path, err)
	}
	if err := os.Chmod(path, 0o666); err != nil {
		_ = l.Close()
		return nil, err
	}
	return l, nil
}
