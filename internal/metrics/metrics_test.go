package metrics

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/transport/ports"
)

func sampleStatus() control.Status {
	latency := make([]uint64, initiator.LatencyBuckets+1)
	latency[0], latency[2], latency[initiator.LatencyBuckets] = 5, 2, 1
	return control.Status{
		Version: "1.2",
		Loops:   []control.Loop{{Name: "front1", BusySeconds: 2.5}},
		Devices: []control.Device{{
			ID: "d", Path: "/dev/nbd0", Export: "device", State: control.DeviceDegraded, Model: "\xff\x1b\"x",
			Reservation: &control.Reservation{Key: "0xa1"},
			IO:          map[string]control.IO{"read": {Requests: 8, Bytes: 4096, Errors: 1, Seconds: 40, Latency: latency}},
		}, {ID: "e", Alias: "db", PathsLost: 1, OldestSeconds: 15, Flushes: control.IO{Seconds: 3}, FlushWait: control.IO{Seconds: 4}}},
		Config: control.ConfigStatus{Error: "no", UnmatchedLUNs: []string{"one", "two"}},
		Targets: []control.Target{{Name: "t", State: control.TargetUp, Paths: []control.Path{{
			Name: "t/1", State: "up", Credits: 120, InFlight: 7, Reconnects: 3, RoundTripSeconds: 0.25,
			LUNs: []control.PathLUN{{LUN: 4, Device: "d", State: "up", Fences: 2}, {LUN: 5, Device: "e", ALUA: "standby", Errors: 6}, {LUN: 6, State: "unconfirmed"}},
		}}}},
		Discovery: []control.DiscoveryPort{{Port: "hca:1", Targets: 9, LastError: "no answer"}},
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sampleSysfs(t *testing.T) ports.Sysfs {
	root := t.TempDir()
	for name, content := range map[string]string{
		"state": "4: ACTIVE", "counters/symbol_error": "6", "hw_counters/out_of_buffer": "11", "hw_counters/lifespan": "10",
	} {
		path := filepath.Join(root, "devices/hca/ports/1", name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(t, os.WriteFile(path, []byte(content+"\n"), 0o644))
	}
	must(t, os.MkdirAll(filepath.Join(root, "class/infiniband"), 0o755))
	must(t, os.Symlink("../../devices/hca", filepath.Join(root, "class/infiniband/hca")))
	return ports.Sysfs(root)
}

func get(h http.Handler, path string) (int, string) {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	return w.Code, w.Body.String()
}

func scrape(t *testing.T, status control.Status) string {
	code, body := get(Handler(func(context.Context) (control.Status, error) { return status, nil }, sampleSysfs(t)), "/metrics")
	if code != http.StatusOK {
		t.Fatalf("got %d %s", code, body)
	}
	return body
}

func TestScrape(t *testing.T) {
	body := scrape(t, sampleStatus())
	for _, want := range []string{
		`srpd_build_info{version="1.2"} 1`,
		`srpd_loop_busy_seconds_total{loop="front1"} 2.5`,
		`srpd_device_info{device="d",export="device",model="??\"x",name="/dev/nbd0",vendor="",wwid=""} 1`,
		`srpd_device_state{device="d",state="degraded"} 1`,
		`srpd_device_state{device="d",state="up"} 0`,
		`srpd_device_paths_lost{alias="db",device="e"} 1`,
		`srpd_device_paths_lost{device="d"} 0`,
		`srpd_path_alua_info{alias="db",device="e",lun="5",path="t/1",state="standby",target="t"} 1`,
		`srpd_device_oldest_command_seconds{alias="db",device="e"} 15`,
		`srpd_device_flush_duration_seconds_sum{alias="db",device="e"} 3`,
		`srpd_device_flush_wait_seconds_sum{alias="db",device="e"} 4`,
		`srpd_path_errors_total{alias="db",device="e",lun="5",path="t/1",target="t"} 6`,
		`srpd_path_round_trip_seconds{path="t/1",target="t"} 0.25`,
		`srpd_path_unconfirmed_luns{path="t/1",target="t"} 1`,
		`srpd_config_refused 1`,
		`srpd_config_unmatched_luns 2`,
		`srpd_device_requests_total{device="d",op="read"} 8`,
		`srpd_device_bytes_total{device="d",op="read"} 4096`,
		`srpd_device_errors_total{device="d",op="read"} 1`,
		`srpd_device_request_duration_seconds_bucket{device="d",op="read",le="3.2e-05"} 5`,
		`srpd_device_request_duration_seconds_bucket{device="d",op="read",le="6.4e-05"} 7`,
		`srpd_device_request_duration_seconds_bucket{device="d",op="read",le="33.554432"} 7`,
		`srpd_device_request_duration_seconds_bucket{device="d",op="read",le="+Inf"} 8`,
		`srpd_device_request_duration_seconds_sum{device="d",op="read"} 40`,
		`srpd_path_state{path="t/1",state="up",target="t"} 1`,
		`srpd_path_credits{path="t/1",target="t"} 120`,
		`srpd_path_commands_in_flight{path="t/1",target="t"} 7`,
		`srpd_path_reconnects_total{path="t/1",target="t"} 3`,
		`srpd_path_fences_total{device="d",lun="4",path="t/1",target="t"} 2`,
		`srpd_discovery_targets{port="hca:1"} 9`,
		`srpd_discovery_failing{port="hca:1"} 1`,
		`srpd_port_active{port="hca:1"} 1`,
		`srpd_port_statistic_total{name="symbol_error",port="hca:1"} 6`,
		`srpd_port_statistic_total{name="out_of_buffer",port="hca:1"} 11`,
	} {
		if !strings.Contains(body, "\n"+want+"\n") {
			t.Errorf("no line %s", want)
		}
	}
	for line := range strings.Lines(body) {
		if !strings.HasPrefix(line, "# ") && !strings.HasPrefix(line, prefix) || strings.Contains(line, "lifespan") {
			t.Errorf("stray line %q", line)
		}
	}
	if problems, err := promlint.New(strings.NewReader(body)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("lint: %v, %v", problems, err)
	}
}

func TestARepeatedSeriesHidesNoOther(t *testing.T) {
	status := sampleStatus()
	status.Devices = append(status.Devices, status.Devices[0])
	if body := scrape(t, status); !strings.Contains(body, "srpd_path_credits{") {
		t.Errorf("got %s", body)
	}
}

func TestAlertsAndManualMatchTheMetrics(t *testing.T) {
	body := scrape(t, sampleStatus())
	alerts, err := os.ReadFile("../../deploy/alerts.yml")
	must(t, err)
	for _, name := range regexp.MustCompile(`srpd_\w+`).FindAllString(string(alerts), -1) {
		if !regexp.MustCompile("\n" + name + "[{ ]").MatchString(body) {
			t.Errorf("an alert uses %s, which does not exist", name)
		}
	}
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, page := range append(pages, "../../README.md") {
		text, err := os.ReadFile(page)
		must(t, err)
		for _, name := range regexp.MustCompile(`\bsrpd_[a-z_]+\*?`).FindAllString(string(text), -1) {
			pattern := "\n(# TYPE )?" + strings.Replace(name, "*", `\w+`, 1) + "[{ ]"
			if name != "srpd_" && name != "srpd_*" && !regexp.MustCompile(pattern).MatchString(body) {
				t.Errorf("%s shows %s, which does not exist", page, name)
			}
		}
	}
	manual, err := os.ReadFile("../../docs/metrics.md")
	must(t, err)
	for _, m := range regexp.MustCompile(`# TYPE (srpd_(go_|process_)?\w+)`).FindAllStringSubmatch(body, -1) {
		if m[2] == "" && !strings.Contains(string(manual), "`"+m[1]+"`") {
			t.Errorf("docs/metrics.md lacks %s", m[1])
		}
	}
}

func TestHealthFollowsTheStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		never := make(chan struct{}) // A stuck event loop heeds no context.
		defer close(never)
		for name, c := range map[string]struct {
			status func(context.Context) (control.Status, error)
			want   int
		}{
			"degraded": {func(context.Context) (control.Status, error) { return sampleStatus(), nil }, 200},
			"failing":  {func(context.Context) (control.Status, error) { return control.Status{}, errors.New("closed") }, 503},
			"stuck":    {func(context.Context) (control.Status, error) { <-never; return sampleStatus(), nil }, 503},
		} {
			h := Handler(c.status, ports.Sysfs(t.TempDir()))
			// More calls than slots, to show that each is given back.
			for range maxInFlight + 1 {
				for _, path := range []string{"/healthz", "/metrics"} {
					if code, body := get(h, path); code != c.want {
						t.Errorf("%s, %s: got %d %.80s", name, path, code, body)
					}
				}
			}
		}
	})
}
