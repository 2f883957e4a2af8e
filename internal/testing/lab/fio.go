//go:build lab

package lab

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"time"
)

// FioVerify makes fio check all that it writes, as it goes.
const FioVerify = "--ioengine=libaio --direct=1 --rw=randwrite --verify=crc32c --verify_fatal=1 " +
	"--verify_state_save=0 --thread --clocksource=clock_gettime --eta=never"

// FioUntilStopped keeps a job going until SIGINT.
const FioUntilStopped = "--size=4M --bsrange=4k-64k --iodepth=8 --verify_backlog=32 --time_based --runtime=1d --thinktime=5ms"

// StartFio writes and verifies a file in each folder. The returned function ends that, checks
// that there was no error, and returns the longest request.
func (l *Lab) StartFio(dirs ...string) (finish func() time.Duration) {
	l.Helper()
	script := "exec fio --output-format=json " + FioVerify + " " + FioUntilStopped
	for _, dir := range dirs {
		l.Must(os.RemoveAll(dir + "/fio"))
		script += " --name=job --filename=" + dir + "/fio"
	}
	var out, stderr bytes.Buffer
	cmd := exec.Command("bash", "-c", script)
	cmd.Stdout, cmd.Stderr = &out, &stderr
	l.Must(cmd.Start())
	for _, dir := range dirs {
		l.Await("fio to write in "+dir, Patience, func() bool {
			data, _ := os.ReadFile(dir + "/fio")
			return bytes.Contains(data, []byte{0xca, 0xac}) // The magic of its headers.
		})
	}
	return func() (longest time.Duration) {
		l.Helper()
		l.Must(cmd.Process.Signal(os.Interrupt))
		_ = cmd.Wait() // The status only tells of the signal.
		type direction struct {
			IOs     int                         `json:"total_ios"`
			Latency struct{ Max time.Duration } `json:"lat_ns"`
		}
		var report struct {
			Jobs []struct {
				Error       int
				Read, Write direction
			}
		}
		text := out.Bytes()[max(0, bytes.IndexByte(out.Bytes(), '{')):]
		if err := json.NewDecoder(bytes.NewReader(text)).Decode(&report); err != nil || len(report.Jobs) != len(dirs) {
			l.Fatalf("fio's report: %v\n%s%s", err, &stderr, &out)
		}
		for _, job := range report.Jobs {
			if job.Error != 0 || job.Read.IOs == 0 || job.Write.IOs == 0 {
				l.Fatalf("fio: %+v\n%s", job, &stderr)
			}
			longest = max(longest, job.Read.Latency.Max, job.Write.Latency.Max)
		}
		return longest
	}
}
