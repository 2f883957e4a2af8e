package daemon

// A stop removes the sockets, though their clients wait for the next daemon. A file says so to monitors.

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"srpd/config"
)

const leftSocketsName = "stopped"

// LeftSockets counts the socket exports that a daemon had when it stopped or died.
func LeftSockets(socketDir string) int {
	noted, _ := os.ReadFile(filepath.Join(socketDir, leftSocketsName))
	stopped, _ := strconv.Atoi(string(noted))
	entries, _ := os.ReadDir(socketDir)
	dead := 0
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), ".sock") {
			dead++
		}
	}
	return max(stopped, dead)
}

// noteLeftSockets belongs inside the gate. Only monitors miss it if it fails.
func (d *Daemon) noteLeftSockets() {
	count := 0
	for _, dev := range d.model.devices {
		if dev.kind == config.ExportSocket && dev.export != nil {
			count++
		}
	}
	if count > 0 {
		_ = os.WriteFile(filepath.Join(d.opts.SocketDir, leftSocketsName), []byte(strconv.Itoa(count)), 0o644)
	}
}

func (d *Daemon) forgetLeftSockets() { _ = os.Remove(filepath.Join(d.opts.SocketDir, leftSocketsName)) }
