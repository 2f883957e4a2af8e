package rig

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

//go:embed shim/*.c
var shimSources embed.FS

// A Shim is a library to preload under a real program.
type Shim string

const (
	shimUMAD Shim = "umad"
	// Verbs stands in for libibverbs: ibsrpdm needs it, and it gives srpd port events.
	Verbs Shim = "verbs"
	// Adapter makes the real libibverbs refuse to free things or hang, and records ACK timeouts.
	Adapter Shim = "adapter"
)

// Build compiles the shim, unless an earlier run has, and returns its path.
func (s Shim) Build() (string, error) {
	source, err := shimSources.ReadFile("shim/" + string(s) + ".c")
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "srpd/rig")
	path := filepath.Join(dir, fmt.Sprintf("%s-%.8x.so", s, sha256.Sum256(source)))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	fresh := fmt.Sprintf("%s.%d", path, os.Getpid())
	cc := exec.Command("gcc", "-O1", "-Wall", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-o", fresh, "-xc", "-", "-ldl")
	cc.Stdin = bytes.NewReader(source)
	if said, err := cc.CombinedOutput(); err != nil {
		return "", fmt.Errorf("compile shim/%s.c: %w\n%s", s, err, said)
	}
	return path, os.Rename(fresh, path)
}
