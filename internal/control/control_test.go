package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

// echo answers each call with a description of it.
type echo struct {
	Service  // Transcripts cover the calls that it lacks.
	err      error
	entered  chan struct{} // If set, a login waits for its caller to leave.
	released chan struct{}
}

func (e echo) Status(context.Context) (Status, error) { return Status{Version: "1.2"}, e.err }

func (e echo) Login(ctx context.Context, r LoginRequest) (LoginResult, error) {
	if e.entered != nil {
		close(e.entered)
		<-ctx.Done()
		close(e.released)
	}
	return LoginResult{Notes: []string{fmt.Sprint(r)}}, e.err
}

func (e echo) Logout(_ context.Context, r LogoutRequest) (LogoutResult, error) {
	return LogoutResult{Notes: []string{fmt.Sprint(r)}}, e.err
}

func (e echo) Rescan(_ context.Context, r RescanRequest) (StatusResult, error) {
	return StatusResult{Status: Status{Version: fmt.Sprint(r)}}, e.err
}

func (e echo) Reload(context.Context) (ReloadResult, error) {
	return ReloadResult{Added: []string{"a"}}, e.err
}

func (e echo) SetPath(_ context.Context, r PathRequest) (StatusResult, error) {
	return StatusResult{Status: Status{Version: fmt.Sprint(r)}}, e.err
}

func (e echo) Acknowledge(_ context.Context, r DeviceRequest) (DeviceResult, error) {
	return DeviceResult{Notes: []string{"acknowledge", r.Device}}, e.err
}

func (e echo) Reservation(_ context.Context, r ReservationRequest) (ReservationResult, error) {
	return ReservationResult{Notes: []string{r.Device}}, e.err
}

func (e echo) Inspect(_ context.Context, r DeviceRequest) (InspectResult, error) {
	return InspectResult{Paths: []InspectedPath{{Path: r.Device}}}, e.err
}

func (e echo) Accept(_ context.Context, r AcceptRequest) (DeviceResult, error) {
	return DeviceResult{Notes: []string{"accept", r.Device}}, e.err
}

// socketPath is short, and lies in a folder that does not exist yet.
func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "srpd")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	must(t, os.Chmod(dir, 0o755))
	return filepath.Join(dir, "run", "control.sock")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func serve(t *testing.T, h http.Handler) *Client {
	path := socketPath(t)
	l, err := Listen(path)
	must(t, err)
	server := &http.Server{Handler: h}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { server.Close() })
	return NewClient(path)
}

func TestConcurrentCallsKeepTheirOwnArguments(t *testing.T) {
	c, ctx := serve(t, Handler(echo{})), t.Context()
	var wg sync.WaitGroup
	for i := range 20 {
		wg.Go(func() {
			name := fmt.Sprint("t", i)
			status, err1 := c.Status(ctx)
			login, err2 := c.Login(ctx, LoginRequest{name, "n", "socket", true, "shared"})
			logout, err3 := c.Logout(ctx, LogoutRequest{name, true})
			rescan, err4 := c.Rescan(ctx, RescanRequest{name})
			reload, err5 := c.Reload(ctx)
			path, err6 := c.SetPath(ctx, PathRequest{name, true, false})
			acknowledged, err7 := c.Acknowledge(ctx, DeviceRequest{name})
			accepted, err8 := c.Accept(ctx, AcceptRequest{Device: name})
			reserved, err9 := c.Reservation(ctx, ReservationRequest{Device: name})
			inspected, err10 := c.Inspect(ctx, DeviceRequest{name})
			if err := errors.Join(err9, err10); err != nil || reserved.Notes[0] != name || inspected.Paths[0].Path != name {
				t.Errorf("got %v and %v, %v; want %s", reserved, inspected, err, name)
			}
			got := fmt.Sprintln(status.Version, login.Notes, logout.Notes, rescan.Version, reload.Added, path.Version, acknowledged.Notes, accepted.Notes)
			want := fmt.Sprintf("1.2 [{%[1]s n socket true shared}] [{%[1]s true}] {%[1]s} [a] {%[1]s true false} [acknowledge %[1]s] [accept %[1]s]\n", name)
			if err := errors.Join(err1, err2, err3, err4, err5, err6, err7, err8); got != want || err != nil {
				t.Errorf("got %s, %v; want %s", got, err, want)
			}
		})
	}
	wg.Wait()
}

func TestErrorsKeepTheirCodeAndWords(t *testing.T) {
	for sent, want := range map[error]Error{
		fmt.Errorf("log out: %w", &Error{CodeBusy, "mounted"}): {CodeBusy, "log out: mounted"},
		&Error{CodeNotFound, "no such"}:                        {CodeNotFound, "no such"},
		errors.New("plain"):                                    {CodeFailed, "plain"},
	} {
		_, err := serve(t, Handler(echo{err: sent})).Logout(t.Context(), LogoutRequest{})
		if got, ok := errors.AsType[*Error](err); !ok || *got != want {
			t.Errorf("got %#v, want %#v", err, want)
		}
	}
}

func TestRoutes(t *testing.T) {
	for _, c := range []struct {
		method, path, body string
		status             int
		want               string
	}{
		{"GET", "/v1/health", "", 200, `{"version":"1.2"}`},
		{"POST", "/v1/rescan", "", 200, `"version":"{}"`},
		{"POST", "/v1/reload", "{}\n", 200, `"added":["a"]`},
		{"GET", "/v1/logout", "", 405, "takes POST"},
		{"GET", "/v2/status", "", 404, "under /v1"},
		{"POST", "/v1/login", `{"readonly":true}`, 400, "unknown field"},
		{"POST", "/v1/login", `{"target":1}`, 400, "target"},
		{"POST", "/v1/login", `{"target":`, 400, "bad request"},
		{"POST", "/v1/login", `{}{}`, 400, "more follows"},
		{"POST", "/v1/login", strings.Repeat(" ", maxRequestBytes+1), 413, "64 KiB"},
	} {
		w := httptest.NewRecorder()
		Handler(echo{}).ServeHTTP(w, httptest.NewRequest(c.method, c.path, strings.NewReader(c.body)))
		if w.Code != c.status || !strings.Contains(w.Body.String(), c.want) || !json.Valid(w.Body.Bytes()) {
			t.Errorf("%s %s %.30q: got %d %s", c.method, c.path, c.body, w.Code, w.Body)
		}
	}
}

func TestTheReadOnlySocketHasNoOtherRoute(t *testing.T) {
	source, err := os.ReadFile("handler.go")
	must(t, err)
	for _, path := range regexp.MustCompile(`/v1/\w+`).FindAllString(string(source), -1) {
		w := httptest.NewRecorder()
		ReadOnlyHandler(echo{}).ServeHTTP(w, httptest.NewRequest(http.MethodPut, path, nil))
		if exists := w.Code != http.StatusNotFound; exists != slices.Contains([]string{"/v1/status", "/v1/health", "/v1/show"}, path) {
			t.Errorf("%s gives %d", path, w.Code)
		}
	}
}

func TestACallerThatLeavesCancelsItsCall(t *testing.T) {
	e := echo{entered: make(chan struct{}), released: make(chan struct{})}
	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-e.entered; cancel() }()
	if _, err := serve(t, Handler(e)).Login(ctx, LoginRequest{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	<-e.released
}

func TestClientExplainsAStrangePeer(t *testing.T) {
	for want, h := range map[string]http.HandlerFunc{
		"stopped before it answered": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"does not speak srpd's API":  http.NotFound,
	} {
		if _, err := serve(t, h).Status(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSocketIsPrivateWhateverTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0))
	info, err := os.Stat(serve(t, Handler(echo{})).socket)
	if err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("got %v, %v", info, err)
	}
}

func TestOneDaemonReplacesADeadSocket(t *testing.T) {
	path := socketPath(t)
	if _, err := NewClient(path).Status(t.Context()); !errors.Is(err, ErrNoDaemon) {
		t.Errorf("no socket: %v", err)
	}
	dead, err := listen(path)
	must(t, err)
	dead.SetUnlinkOnClose(false)
	dead.Close()
	if _, err := NewClient(path).Status(t.Context()); !errors.Is(err, ErrNoDaemon) {
		t.Errorf("dead socket: %v", err)
	}
	var (
		wg      sync.WaitGroup
		winners atomic.Int32
	)
	for range 8 {
		wg.Go(func() {
			if l, err := Listen(path); err == nil {
				winners.Add(1)
				t.Cleanup(func() { l.Close() })
			} else if !strings.Contains(err.Error(), "already running") {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if winners.Load() != 1 {
		t.Errorf("%d daemons got the socket", winners.Load())
	}
}

func TestListenRefusesOtherPaths(t *testing.T) {
	file := filepath.Join(filepath.Dir(filepath.Dir(socketPath(t))), "file")
	must(t, os.WriteFile(file, []byte("keep"), 0o600))
	for path, want := range map[string]string{
		file:                            "not a socket",
		"":                              "must be a file",
		"@srpd":                         "must be a file",
		file + strings.Repeat("x", 108): "limit of 107 bytes",
	} {
		if _, err := Listen(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", path, err, want)
		}
	}
	if kept, _ := os.ReadFile(file); string(kept) != "keep" {
		t.Error("the file was replaced")
	}
}

const strangerEnv = "SRPD_TEST_STRANGER_SOCKET"

// TestOtherUsersCanOnlyRead runs itself again as the user nobody.
func TestOtherUsersCanOnlyRead(t *testing.T) {
	if path := os.Getenv(strangerEnv); path != "" {
		if _, err := NewClient(path).Logout(t.Context(), LogoutRequest{}); !errors.Is(err, ErrNoPrivilege) {
			t.Errorf("the client says %v", err)
		}
		if status, err := NewClient(path).Status(t.Context()); err != nil || status.Version != "1.2" {
			t.Errorf("the status is %v, %v", status, err)
		}
		if conn, err := net.Dial("unix", path); err == nil {
			_, _ = io.WriteString(conn, "GET /v1/status HTTP/1.0\r\n\r\n")
			if answer, _ := io.ReadAll(conn); len(answer) > 0 {
				t.Errorf("the daemon answered %q", answer)
			}
		}
		return
	}
	if os.Geteuid() != 0 {
		if os.Getenv("CI") == "true" {
			t.Fatal("changing user needs root")
		}
		t.Skip("SKIPPED: changing user needs root")
	}
	path := serve(t, Handler(echo{})).socket
	must(t, os.Chmod(filepath.Dir(path), 0o755))
	l, err := ListenReadOnly(path)
	must(t, err)
	server := &http.Server{Handler: ReadOnlyHandler(echo{})}
	go func() { _ = ServePublic(server, l) }()
	defer server.Close()
	for _, mode := range []os.FileMode{0o600, 0o666} {
		must(t, os.Chmod(path, mode))
		cmd := exec.Command("/proc/self/exe", "-test.run=^TestOtherUsersCanOnlyRead$")
		cmd.Dir, cmd.Env = "/", []string{strangerEnv + "=" + path}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("mode %o: %v\n%s", mode, err, out)
		}
	}
}
