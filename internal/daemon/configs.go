package daemon

// A mistake in the config must not leave mounted devices without a daemon. So each config that is put in
// force is copied, and the next daemon starts on the copy if it has to.

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/google/renameio/v2"
	"go.uber.org/zap"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/export"
	"srpd/internal/text"
)

// A loadedConfig has been checked against this host.
type loadedConfig struct {
	*config.Config
	exports export.Settings
}

// A configKeeper reads the config, and knows whether the one in force is that of the files. It is safe for
// concurrent use.
type configKeeper struct {
	read     func() (*config.Config, error)
	copyPath string
	log      *zap.Logger
	atStart  *config.Config

	mu      sync.Mutex
	refusal error
	warned  map[string]bool // Of tables that match nothing.
}

func (k *configKeeper) load() (c loadedConfig, err error) {
	if c.Config, err = k.read(); err == nil {
		c.exports, err = exportSettings(c.Config)
	}
	return c, err
}

func (k *configKeeper) loadAtStart(hasDevices func() bool) (loadedConfig, error) {
	c, err := k.load()
	if err != nil {
		var copyErr error
		if c, copyErr = readConfigCopy(k.copyPath); copyErr != nil || !hasDevices() {
			return c, err
		}
		k.refuse("starting on the last good config, to take the devices over", err)
	}
	k.atStart = c.Config
	return c, nil
}

func (k *configKeeper) refuse(outcome string, err error) {
	k.log.Error(outcome, zap.Error(err))
	k.mu.Lock()
	defer k.mu.Unlock()
	k.refusal = err
}

// accept follows a reload.
func (k *configKeeper) accept() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.refusal, k.warned = nil, nil
}

func (k *configKeeper) keepCopy(c loadedConfig) {
	if k.copyPath == "" {
		return
	}
	if err := writeConfigCopy(k.copyPath, c); err != nil {
		_ = os.Remove(k.copyPath) // An older one could undo a setting that keeps data safe.
		k.log.Warn("cannot copy the config, so a mistake in it will stop the next daemon", zap.Error(err))
	}
}

func (k *configKeeper) status(v view) control.ConfigStatus {
	st := control.ConfigStatus{UnmatchedLUNs: v.unmatchedLUNs(), AwaitRestart: k.awaitRestart(v.config)}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.refusal != nil {
		st.Error = text.CleanLines(k.refusal.Error())
	}
	return st
}

func (k *configKeeper) awaitRestart(c *config.Config) (keys []string) {
	for key, differs := range map[string]bool{
		"metrics_listen": c.MetricsListen != k.atStart.MetricsListen,
		"buffer_bytes":   c.BufferBytes != k.atStart.BufferBytes,
		"io_threads":     c.IOThreads != k.atStart.IOThreads,
	} {
		if differs {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

// warnOfUnmatched logs each table once for each reload.
func (k *configKeeper) warnOfUnmatched(v view) {
	unmatched := v.unmatchedLUNs()
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, line := range unmatched {
		if k.warned == nil {
			k.warned = map[string]bool{}
		}
		if !k.warned[line] {
			k.warned[line] = true
			k.log.Warn(line)
		}
	}
}

const configCopyVersion = 1

// A configCopy is the stored form. It has the group's number, since the name may be what has ceased to work.
type configCopy struct {
	Version     int          `json:"version"`
	Files       []copiedFile `json:"files"`
	Rules       copiedFile   `json:"rules"`
	SocketGroup int          `json:"socket_group"`
}

type copiedFile struct {
	Path string `json:"path"`
	Data []byte `json:"data"`
}

func writeConfigCopy(path string, c loadedConfig) error {
	stored := configCopy{Version: configCopyVersion, Rules: copiedFile(c.Sources.Rules), SocketGroup: c.exports.SocketGroup}
	for _, f := range c.Sources.TOML {
		stored.Files = append(stored.Files, copiedFile(f))
	}
	data, err := json.Marshal(stored)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}

func readConfigCopy(path string) (c loadedConfig, _ error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return c, err
	}
	var stored configCopy
	if err := json.Unmarshal(data, &stored); err != nil {
		return c, fmt.Errorf("read %s: %w", path, err)
	}
	if stored.Version != configCopyVersion {
		return c, errors.New(path + " is of another version")
	}
	sources := config.Sources{Rules: config.File(stored.Rules)}
	for _, f := range stored.Files {
		sources.TOML = append(sources.TOML, config.File(f))
	}
	c.exports.SocketGroup = stored.SocketGroup
	c.Config, err = config.Parse(sources)
	return c, err
}
