package metrics

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	"go.uber.org/zap"

	"srpd/internal/control"
	"srpd/transport/ports"
)

func sampleHandler(t testing.TB, status control.Status) http.Handler {
	return Handler(func(context.Context) (control.Status, error) { return status, nil }, ports.Sysfs(t.TempDir()))
}

func wantHealthz(t *testing.T, address string) {
	t.Helper()
	resp, err := (&http.Client{Timeout: time.Minute}).Get("http://" + address + "/healthz")
	must(t, err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		t.Fatal(resp.Status)
	}
}

// startOnTakenPort returns once the server has the port that another listener had.
func startOnTakenPort(t *testing.T) (address string) {
	other, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	var s Server
	t.Cleanup(s.Start(other.Addr().String(), sampleHandler(t, sampleStatus()), zap.NewNop()))
	await := func(what string, holds func() bool) {
		for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("waited in vain for %s: %v", what, s.Err())
			}
		}
	}
	await("the failure", func() bool { return s.Err() != nil })
	must(t, other.Close())
	await("the port", func() bool { return s.Err() == nil })
	return other.Addr().String()
}

func TestAPortThatIsTakenIsTriedAgain(t *testing.T) { wantHealthz(t, startOnTakenPort(t)) }

func openFiles(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func TestCallersCannotUseUpFiles(t *testing.T) {
	const callers = 100
	address := startOnTakenPort(t)
	dial := func() net.Conn {
		conn, err := net.Dial("tcp", address)
		must(t, err)
		t.Cleanup(func() { conn.Close() })
		must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		return conn
	}
	for range callers { // A monitor that never closes what it has used.
		conn := dial()
		_, _ = io.WriteString(conn, "GET /healthz HTTP/1.1\r\nHost: h\r\n\r\n")
		_, err := io.ReadAll(conn)
		must(t, err)
	}
	wantHealthz(t, address)

	before, first := openFiles(t), dial()
	for range callers - 1 { // And one that never asks.
		dial()
	}
	time.Sleep(time.Second)
	if held := openFiles(t) - before - callers; held > callers/2 {
		t.Errorf("%d silent callers hold %d of the server's files", callers, held)
	}
	_, err := io.ReadAll(first) // The server hangs up.
	must(t, err)
}
