package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"srpd/internal/control"
)

var updateScripts = flag.Bool("update", false, "rewrite the expected output in testdata/scripts")

func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"srpd": main, fenceAgentName: main})
}

// TestScripts runs the transcripts. Each has its own socket, state folder and empty sysfs, and a copy
// of testdata/status.json.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata/scripts",
		UpdateScripts:       *updateScripts,
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("SRPD_SOCKET", filepath.Join(env.WorkDir, "run/c.sock"))
			env.Setenv("SRPD_STATE_DIR", filepath.Join(env.WorkDir, "state"))
			env.Setenv("SRPD_SYSFS", filepath.Join(env.WorkDir, "sys"))
			env.Values[simulationKey{}] = &simulation{}
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			env.Setenv("IDS", "id_ext=0200c0ffee000010,ioc_guid=0200c0ffee000010")
			status, err := os.ReadFile("testdata/status.json")
			if err != nil {
				return err
			}
			return os.WriteFile(filepath.Join(env.WorkDir, "status.json"), status, 0o600)
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": scriptExits, "serve": scriptServe, "port": scriptPort, "await": scriptAwait, "fetch": scriptFetch,
			"simulate": scriptSimulate, "expand": scriptExpand, "pick": scriptPick, "twice": scriptTwice,
		},
	})
}

// scriptExits is "exits CODE COMMAND...".
func scriptExits(ts *testscript.TestScript, _ bool, args []string) {
	code := 0
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(code) != args[0] {
		ts.Fatalf("exit code %d, want %s", code, args[0])
	}
}

// scriptAwait is "await FILE WORDS".
func scriptAwait(ts *testscript.TestScript, _ bool, args []string) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		content, _ := os.ReadFile(ts.MkAbs(args[0])) // It may not be there yet.
		if bytes.Contains(content, []byte(args[1])) {
			return
		}
		if time.Now().After(deadline) {
			ts.Fatalf("%s never said %q:\n%s", args[0], args[1], content)
		}
	}
}

// scriptFetch is "fetch ROUTE", from the metrics address that the daemon wrote to the file "log".
func scriptFetch(ts *testscript.TestScript, _ bool, args []string) {
	address := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(ts.ReadFile("log"))
	if address == "" {
		ts.Fatalf("the log names no metrics address")
	}
	resp, err := http.Get("http://" + address + args[0])
	ts.Check(err)
	defer resp.Body.Close()
	_, err = io.Copy(ts.Stdout(), resp.Body)
	ts.Check(err)
}

// scriptPort is "port DEVICE N LINK_LAYER STATE SM_LID GID...": it makes or changes a port in sysfs.
func scriptPort(ts *testscript.TestScript, _ bool, args []string) {
	device, port := ts.MkAbs("sys/devices/"+args[0]), "ports/"+args[1]+"/"
	files := map[string]string{
		"node_guid": "0200:c0ff:ee00:0020", port + "link_layer": args[2], port + "state": "4: " + args[3],
		port + "sm_lid": args[4], port + "rate": "100 Gb/sec (4X EDR)",
	}
	for i, gid := range args[5:] {
		files[port+"gids/"+strconv.Itoa(i)] = gid
	}
	for name, content := range files {
		path := filepath.Join(device, name)
		ts.Check(os.MkdirAll(filepath.Dir(path), 0o755))
		ts.Check(os.WriteFile(path, []byte(content+"\n"), 0o644))
	}
	link := ts.MkAbs("sys/class/infiniband/" + args[0])
	ts.Check(os.MkdirAll(filepath.Dir(link), 0o755))
	if err := os.Symlink(device, link); !errors.Is(err, os.ErrExist) {
		ts.Check(err)
	}
}

// scriptServe is "serve": it puts a scriptedService behind the real API.
func scriptServe(ts *testscript.TestScript, _ bool, _ []string) {
	l, err := control.Listen(ts.Getenv("SRPD_SOCKET"))
	ts.Check(err)
	server := &http.Server{Handler: control.Handler(&scriptedService{dir: ts.MkAbs("."), calls: map[string]int{}})}
	go func() { _ = server.Serve(l) }()
	ts.Defer(func() { server.Close() })
}

// A scriptedService writes each request to the file "request". It answers the Nth call of a method
// from the first that exists of error.json, METHOD-N.json, METHOD.json and status.json.
type scriptedService struct {
	dir string

	mu    sync.Mutex
	calls map[string]int
}

func scriptedAnswer[Result, Request any](s *scriptedService, method string, req Request) (result Result, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls[method]++
	if err := os.WriteFile(filepath.Join(s.dir, "request"), fmt.Appendf(nil, "%s %+v\n", method, req), 0o600); err != nil {
		return result, err
	}
	for _, name := range []string{"error", fmt.Sprint(method, "-", s.calls[method]), method, "status"} {
		data, err := os.ReadFile(filepath.Join(s.dir, name+".json"))
		if err != nil {
			continue
		}
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.DisallowUnknownFields()
		if name == "error" {
			failure := new(control.Error)
			return result, errors.Join(decoder.Decode(failure), failure)
		}
		err = decoder.Decode(&result)
		return result, err
	}
	return result, errors.New("the script has no answer to " + method)
}

func (s *scriptedService) Status(context.Context) (control.Status, error) {
	return scriptedAnswer[control.Status](s, "status", struct{}{})
}

func (s *scriptedService) Login(_ context.Context, r control.LoginRequest) (control.LoginResult, error) {
	return scriptedAnswer[control.LoginResult](s, "login", r)
}

func (s *scriptedService) Logout(_ context.Context, r control.LogoutRequest) (control.LogoutResult, error) {
	return scriptedAnswer[control.LogoutResult](s, "logout", r)
}

func (s *scriptedService) Rescan(_ context.Context, r control.RescanRequest) (control.StatusResult, error) {
	return scriptedAnswer[control.StatusResult](s, "rescan", r)
}

func (s *scriptedService) Reload(context.Context) (control.ReloadResult, error) {
	return scriptedAnswer[control.ReloadResult](s, "reload", struct{}{})
}

func (s *scriptedService) PreviewReload(context.Context) (control.ReloadResult, error) {
	return scriptedAnswer[control.ReloadResult](s, "preview", struct{}{})
}

func (s *scriptedService) SetPath(_ context.Context, r control.PathRequest) (control.StatusResult, error) {
	return scriptedAnswer[control.StatusResult](s, "path", r)
}

func (s *scriptedService) Detach(_ context.Context, r control.DetachRequest) (control.DetachResult, error) {
	return scriptedAnswer[control.DetachResult](s, "detach", r)
}

func (s *scriptedService) Attach(_ context.Context, r control.NameRequest) (control.AttachResult, error) {
	return scriptedAnswer[control.AttachResult](s, "attach", r)
}

func (s *scriptedService) Show(_ context.Context, r control.NameRequest) (control.ShowResult, error) {
	return scriptedAnswer[control.ShowResult](s, "show", r)
}

func (s *scriptedService) Trace(_ context.Context, r control.NameRequest) (control.TraceResult, error) {
	return scriptedAnswer[control.TraceResult](s, "trace", r)
}

func (s *scriptedService) Acknowledge(_ context.Context, r control.DeviceRequest) (control.DeviceResult, error) {
	return scriptedAnswer[control.DeviceResult](s, "acknowledge", r)
}

func (s *scriptedService) Accept(_ context.Context, r control.AcceptRequest) (control.DeviceResult, error) {
	return scriptedAnswer[control.DeviceResult](s, "accept", r)
}

func (s *scriptedService) Reservation(_ context.Context, r control.ReservationRequest) (control.ReservationResult, error) {
	return scriptedAnswer[control.ReservationResult](s, "reservation", r)
}

func (s *scriptedService) Inspect(_ context.Context, r control.DeviceRequest) (control.InspectResult, error) {
	return scriptedAnswer[control.InspectResult](s, "inspect", r)
}
