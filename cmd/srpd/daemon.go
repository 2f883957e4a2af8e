package main

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/coreos/go-systemd/v22/journal"
	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"srpd/config"
	"srpd/internal/control"
	"srpd/internal/daemon"
	"srpd/internal/events"
	"srpd/internal/metrics"
	"srpd/internal/process"
)

func daemonCommands(g *globals) []*cobra.Command {
	var configPath, metricsListen string
	cmd := &cobra.Command{
		Use:   "daemon",
		Short: "Run the daemon in the foreground",
		Long: `Run the daemon in the foreground. It needs no config file, systemd or udev.
SIGHUP rereads the config. SIGTERM flushes and exits; devices and their mounts stay,
and their I/O waits for the next daemon.`,
		Example: `  srpd daemon
  srpd daemon --config ./srpd.toml --metrics-listen 127.0.0.1:9717`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			named := cmd.Flags().Changed("config")
			return runDaemon(g, metricsListen, func() (*config.Config, error) {
				c, _, err := loadConfig(configPath, !named)
				if err != nil {
					return nil, invalidInput(err)
				}
				return c, nil
			})
		},
	}
	cmd.Flags().StringVar(&configPath, "config", config.DefaultPath, "read the config from `FILE`")
	cmd.Flags().StringVar(&metricsListen, "metrics-listen", "", "serve Prometheus metrics at `ADDR`, such as 127.0.0.1:9717")
	return []*cobra.Command{cmd}
}

func runDaemon(g *globals, metricsListen string, load func() (*config.Config, error)) error {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	// A log reader that goes away must not take the devices' server with it.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	// Whatever must be private is made so. The folders above exported sockets must let their group in.
	syscall.Umask(0o022)

	// The event loop keeps one processor to itself while I/O flows, and blocking calls hold others.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 4))

	level := zap.NewAtomicLevel()
	toJournal, _ := journal.StderrIsJournalStream()
	log := process.AlsoLogTo(process.NewLogger(os.Stderr, toJournal, level), events.History(g.stateDir), events.Encoder())
	defer func() { _ = log.Sync() }()
	socket, err := filepath.Abs(g.socket)
	if err != nil {
		return err
	}
	var metricsServer metrics.Server
	opts := daemon.Options{
		Version: buildVersion(), StateDir: g.stateDir, SocketDir: exportsDir(socket),
		ResizeDir: resizeDir(socket), NamesDir: namesDir(socket), RecordDir: strings.TrimSuffix(socket, ".sock") + "-disks",
		ConfigCopy: strings.TrimSuffix(socket, ".sock") + "-config.json", MetricsErr: metricsServer.Err,
		Sysfs: g.sysfs, LoadConfig: load, Log: log, LogLevel: level,
	}
	wrap, err := takeRole(&opts)
	if err != nil {
		return err
	}
	d, err := daemon.Open(opts)
	if err != nil {
		return err
	}
	defer d.Stop()
	if err := events.History(g.stateDir).KeepCrash(); err != nil {
		log.Warn("a crash will be missing from 'srpd report'", zap.Error(err))
	}

	// Whatever can refuse the start comes before any device is touched.
	listener, err := control.Listen(g.socket)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	for _, warning := range process.Protect() {
		log.Warn(warning.Error())
	}
	configuredAddress := d.MetricsListen()
	if err := d.Start(); err != nil {
		return err
	}
	service := wrap(d)
	defer serveHTTP(listener, control.Handler(service), log)()
	defer serveReadOnly(g.socket, service, log)()
	if address := cmp.Or(metricsListen, configuredAddress); address != "" {
		defer metricsServer.Start(address, metrics.Handler(service.Status, g.sysfs), log)()
	}
	log.Info("ready", zap.String("version", buildVersion()), zap.String("socket", socket))
	notify(systemd.SdNotifyReady)
	defer notify(systemd.SdNotifyStopping)
	awaitStop(d, signals, log)
	return nil
}

func exportsDir(socket string) string { return filepath.Join(filepath.Dir(socket), "exports") }
func resizeDir(socket string) string  { return filepath.Join(filepath.Dir(socket), "resize") }
func namesDir(socket string) string   { return filepath.Join(filepath.Dir(socket), "names") }

// awaitStop feeds systemd's watchdog for as long as the event loop turns.
func awaitStop(d *daemon.Daemon, signals <-chan os.Signal, log *zap.Logger) {
	var feed <-chan time.Time
	if limit, _ := systemd.SdWatchdogEnabled(false); limit > 0 {
		feed = time.Tick(limit / 4)
	}
	for {
		select {
		case <-feed:
			d.Ping()
			notify(systemd.SdNotifyWatchdog)
		case s := <-signals:
			if s != syscall.SIGHUP {
				log.Info("stopping; devices stay in place")
				return
			}
			go func() { _, _ = d.Reload(context.Background()) }() // It logs its outcome.
		}
	}
}

func notify(state string) { _, _ = systemd.SdNotify(false, state) }

func serveHTTP(l net.Listener, h http.Handler, log *zap.Logger) (stop func()) {
	server := &http.Server{Handler: h, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute, ErrorLog: zap.NewStdLog(log)}
	go func() { _ = server.Serve(l) }()
	return func() { _ = server.Close() }
}

func serveReadOnly(socket string, r control.Reader, log *zap.Logger) (stop func()) {
	l, err := control.ListenReadOnly(socket)
	if err != nil {
		log.Warn("only root can run health, list and top", zap.Error(err))
		return func() {}
	}
	server := &http.Server{Handler: control.ReadOnlyHandler(r), ErrorLog: zap.NewStdLog(log)}
	go func() { _ = control.ServePublic(server, l) }()
	return func() { _ = server.Close() }
}
