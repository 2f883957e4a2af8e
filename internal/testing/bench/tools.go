package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// output runs a command to its end.
func output(name string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w\n%s%s", name, strings.Join(args, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}

func shell(script string) (string, error) { return output("bash", "-ec", script) }

// A server is a process that runs for the length of a benchmark.
type server struct{ *exec.Cmd }

// startServer waits until the file at ready exists.
func startServer(ready, name string, args ...string) (server, error) {
	s := server{exec.Command(name, args...)}
	s.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	var stderr bytes.Buffer
	s.Stderr, s.WaitDelay = &stderr, time.Second
	if err := s.Start(); err != nil {
		return s, err
	}
	if err := await(func() bool { _, err := os.Stat(ready); return err == nil }); err != nil {
		s.stop()
		return s, fmt.Errorf("%s did not start: %w\n%s", name, err, &stderr)
	}
	return s, nil
}

func await(done func() bool) error {
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("gave up waiting")
		}
	}
	return nil
}

func (s server) stop() {
	_ = s.Process.Signal(syscall.SIGTERM)
	_ = s.Wait()
}

func (s server) proc(name string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", s.Process.Pid, name))
	return string(text)
}

// cpu is the time that the process has run, its dead threads included.
func (s server) cpu() time.Duration {
	stat := s.proc("stat")
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	if len(fields) < 13 {
		return 0
	}
	user, _ := strconv.Atoi(fields[11])
	system, _ := strconv.Atoi(fields[12])
	return time.Duration(user+system) * 10 * time.Millisecond
}

// runTime is finer than cpu, but leaves out dead threads.
func (s server) runTime() (total time.Duration) {
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", s.Process.Pid))
	for _, file := range files {
		text, _ := os.ReadFile(file)
		var nanoseconds int64
		_, _ = fmt.Sscan(string(text), &nanoseconds)
		total += time.Duration(nanoseconds)
	}
	return total
}

// mebibytes reads a line of the process's status, such as "VmRSS".
func (s server) mebibytes(key string) float64 {
	_, rest, _ := strings.Cut(s.proc("status"), key+":")
	var kibibytes float64
	_, _ = fmt.Sscan(rest, &kibibytes)
	return kibibytes / 1024
}

// An srpd is a daemon with a socket and a state of its own.
type srpd struct {
	server
	socket string
}

func startSrpd(dir, config string) (d srpd, err error) {
	if dir, err = os.MkdirTemp(dir, ""); err != nil {
		return d, err
	}
	d.socket = filepath.Join(dir, "control.sock")
	configFile := filepath.Join(dir, "srpd.toml")
	if err := os.WriteFile(configFile, []byte(config), 0o644); err != nil {
		return d, err
	}
	d.server, err = startServer(d.socket, "srpd", "daemon", "--config", configFile, "--socket", d.socket, "--state-dir", dir)
	return d, err
}

func (d srpd) run(args ...string) ([]string, error) {
	out, err := output("srpd", append([]string{"--socket", d.socket}, args...)...)
	return strings.Fields(out), err
}

// fio runs one job on each of the devices or NBD URIs at once, and returns a sample for each.
func fio(w workload, length time.Duration, devices ...string) ([]sample, error) {
	rw := "randread"
	if w.write {
		rw = "randwrite"
	}
	args := []string{
		"--output-format=json", "--thread", "--time_based", "--norandommap", "--rw=" + rw, fmt.Sprint("--size=", spanBytes),
		fmt.Sprint("--bs=", w.bytes), fmt.Sprint("--iodepth=", w.depth), fmt.Sprintf("--runtime=%dms", length.Milliseconds()),
	}
	if !w.write {
		args = append(args, "--readonly")
	}
	for _, device := range devices {
		if args = append(args, "--name=bench"); strings.HasPrefix(device, "nbd+") {
			args = append(args, "--ioengine=nbd", "--uri="+device)
		} else {
			args = append(args, "--ioengine=libaio", "--direct=1", "--filename="+device)
		}
	}
	out, err := output("fio", args...)
	if err != nil {
		return nil, err
	}
	type direction struct {
		IOPS    float64
		Latency struct{ Percentile map[string]float64 } `json:"clat_ns"`
	}
	var report struct {
		Jobs []struct{ Read, Write direction }
	}
	if err := json.Unmarshal([]byte(out[max(strings.IndexByte(out, '{'), 0):]), &report); err != nil || len(report.Jobs) != len(devices) {
		return nil, fmt.Errorf("cannot read fio's report: %s", out)
	}
	var samples []sample
	for _, job := range report.Jobs {
		if w.write {
			job.Read = job.Write
		}
		samples = append(samples, sample{iops: job.Read.IOPS, p99Micros: job.Read.Latency.Percentile["99.000000"] / 1000})
	}
	return samples, nil
}

// throughFio is a contender that fio drives. Its server's CPU time is counted if it has one.
func throughFio(name, device string, s *server) contender {
	return contender{name, func(w workload, length time.Duration) (sample, error) {
		var before time.Duration
		if s != nil {
			before = s.cpu()
		}
		samples, err := fio(w, length, device)
		if err != nil {
			return sample{}, err
		}
		if s != nil {
			samples[0].cpuMicros = float64((s.cpu() - before).Microseconds()) / (samples[0].iops * length.Seconds())
		}
		if w.write && strings.HasPrefix(device, "/dev/") {
			err = syncFile(device) // Or a later flush would fall into the next contender's round.
		}
		return samples[0], err
	}}
}

func syncFile(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}
