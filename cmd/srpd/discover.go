package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"srpd/config"
	"srpd/internal/discovery"
	"srpd/internal/text"
	"srpd/transport/ports"
)

func newDiscoverCommand(g *globals) *cobra.Command {
	var (
		lines   bool
		device  string
		port    uint8
		timeout time.Duration
	)
	cmd := &cobra.Command{
		Use:   "discover",
		Short: "List the SRP targets on the InfiniBand subnet",
		Long: `Ask the subnet of every InfiniBand port for its SRP targets. This needs no daemon, but
it does need the ib_umad module and, usually, root.

A port that stays silent or answers badly is reported on stderr and holds up no other.
The command fails only if no local port could be scanned.`,
		Example: `  srpd discover
  srpd discover --device mlx5_0 --port 2
  srpd discover -c | xargs -n1 srpd login`,
		Args:              takesArgs(0, 0, "no arguments; choose an adapter with --device"),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch {
			case lines && g.json:
				return invalidInput(errors.New("-c and --json are two formats: choose one"))
			case timeout < 10*time.Millisecond || timeout > 10*time.Minute:
				return invalidInput(fmt.Errorf("--timeout %v is not between 10ms and 10m", timeout))
			}
			local, err := discovery.ChoosePorts(g.sysfs, device, int(port))
			if errors.Is(err, discovery.ErrNoInfiniBand) {
				return err
			} else if err != nil {
				return invalidInput(err)
			}
			scan := &discovery.Scan{Sysfs: g.sysfs, Ports: local, Timeout: timeout}
			return runDiscover(cmd, scan, lines, g.json)
		},
	}
	flags := cmd.Flags()
	flags.BoolVarP(&lines, "connection-strings", "c", false, `print a string to log in with for each path, as "ibsrpdm -c" does; from several local ports, with port=`)
	flags.StringVarP(&device, "device", "d", "", "scan only from `DEVICE`: mlx5_0, mlx5_0:1 or /dev/infiniband/umad0")
	flags.Uint8VarP(&port, "port", "p", 0, "scan only from port number `N`")
	flags.DurationVarP(&timeout, "timeout", "t", discovery.DefaultTimeout, "how long to wait for each answer")
	return cmd
}

// A discoverResult is what --json prints. Its lists are never null.
type discoverResult struct {
	Targets  []discoveredTarget `json:"targets"`
	Problems []discoverProblem  `json:"problems"`
}

type discoveredTarget struct {
	Name        string `json:"name"`
	Spec        string `json:"spec"`
	Port        string `json:"port"`
	Description string `json:"description"`
	IDExt       string `json:"id_ext"`
	IOCGUID     string `json:"ioc_guid"`
	DGID        string `json:"dgid"`
	PKey        string `json:"pkey"`
	ServiceID   string `json:"service_id"`
	LID         uint16 `json:"lid"`
}

type discoverProblem struct {
	Port    string `json:"port"`
	LID     uint16 `json:"lid,omitempty"` // Absent if the local port is at fault.
	Silent  bool   `json:"silent"`
	Message string `json:"message"`
}

func newDiscoveredTarget(r *discovery.Remote, f discovery.Found) discoveredTarget {
	t, a := f.Target, f.Target.Address
	return discoveredTarget{
		Name: f.Name, Spec: config.FormatTarget(t), Port: a.Port.String(), Description: f.Description,
		IDExt: t.IDExt.String(), IOCGUID: t.IOCGUID.String(), DGID: a.DGID.String(), PKey: a.PKey.String(),
		ServiceID: a.ServiceID.String(), LID: uint16(r.LID),
	}
}

// runDiscover prints lines and rows as they come, so that none waits for a silent port.
func runDiscover(cmd *cobra.Command, scan *discovery.Scan, lines, asJSON bool) error {
	progress := showScanProgress(cmd.ErrOrStderr(), scan)
	defer progress.stop()
	out := bufio.NewWriterSize(progress.around(cmd.OutOrStdout()), 64<<10)
	messages := progress.around(cmd.ErrOrStderr())
	result := discoverResult{Targets: []discoveredTarget{}, Problems: []discoverProblem{}}
	immediateBytes, row := discovery.ImmediateBytes(scan.Sysfs), discoverRowFormat(scan.Ports)
	found, settled := 0, false
	var failures []error

	scan.Remote = func(r *discovery.Remote) {
		for _, f := range r.Found {
			switch t := f.Target; {
			case asJSON:
				result.Targets = append(result.Targets, newDiscoveredTarget(r, f))
			case lines && len(scan.Ports) > 1:
				fmt.Fprintf(out, "%s,port=%s\n", f.Line(immediateBytes), text.Clean(r.Local.String()))
			case lines:
				fmt.Fprintln(out, f.Line(immediateBytes))
			default:
				if found == 0 {
					fmt.Fprintf(out, row, "NAME", "PORT", "TARGET PORT", "PKEY", "ID_EXT", "DESCRIPTION")
				}
				fmt.Fprintf(out, row, f.Name, text.Clean(r.Local.String()), t.Address.DGID.GUID(), t.Address.PKey, t.IDExt, cmp.Or(f.Description, "-"))
			}
			found++
		}
		if settled || len(r.Problems) > 0 {
			_ = out.Flush() // The error stays for the last Flush.
		}
		for _, err := range r.Problems {
			message := text.Clean(fmt.Sprintf("%v: %v", r, err))
			result.Problems = append(result.Problems, discoverProblem{r.Local.String(), uint16(r.LID), r.Silent, message})
			fmt.Fprintf(messages, "warning: %s: %s\n", text.Clean(r.Local.String()), message)
		}
	}
	scan.Settled = func() { settled = true; _ = out.Flush() }
	scan.Failed = func(local ports.Port, err error) {
		result.Problems = append(result.Problems, discoverProblem{Port: local.Port.String(), Message: err.Error()})
		failures = append(failures, fmt.Errorf("%v: %w", local.Port, err))
	}
	if err := scan.Run(cmd.Context()); err != nil {
		return err
	}
	if asJSON {
		if err := encodeResult(out, result, "  "); err != nil {
			return err
		}
	}
	if err := out.Flush(); err != nil {
		return err
	}
	if len(failures) == len(scan.Ports) {
		return errors.Join(failures...)
	}
	for _, err := range failures {
		fmt.Fprintln(messages, "warning:", text.Clean(err.Error()))
	}
	if found == 0 && !lines && !asJSON {
		fmt.Fprintln(messages, "No SRP target answered. Check that the target's port is active, and in a partition with this host.")
	}
	return nil
}

// discoverRowFormat can fix the widths before any row is known: only the local port's varies.
func discoverRowFormat(local []ports.Port) string {
	widths := []int{len("PORT")}
	for _, p := range local {
		widths = append(widths, len(p.Port.String()))
	}
	return fmt.Sprintf("%%-12s  %%-%ds  %%-16s  %%-4s  %%-16s  %%s\n", slices.Max(widths))
}

// A scanProgress keeps a count on the terminal's last line, once a scan has taken a second.
type scanProgress struct {
	terminal   io.Writer
	quit, gone chan struct{}

	mu      sync.Mutex
	showing bool
	midLine bool // Other output has stopped short of a newline.
}

func showScanProgress(w io.Writer, scan *discovery.Scan) *scanProgress {
	p := &scanProgress{terminal: w, quit: make(chan struct{}), gone: make(chan struct{})}
	go func() {
		defer close(p.gone)
		if _, ok := terminalOf(w); !ok {
			return
		}
		for wait := time.Second; ; wait = time.Second / 5 {
			select {
			case <-time.After(wait):
				p.draw(scan.Progress())
			case <-p.quit:
				return
			}
		}
	}()
	return p
}

func (p *scanProgress) draw(finished, total int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.midLine {
		return
	}
	p.showing = true
	if finished == total {
		fmt.Fprint(p.terminal, "\rWaiting for the subnet manager...\x1b[K")
	} else {
		fmt.Fprintf(p.terminal, "\rScanning... %d of %s done\x1b[K", finished, counted(total, "port"))
	}
}

func (p *scanProgress) eraseLocked() {
	if p.showing {
		p.showing = false
		fmt.Fprint(p.terminal, "\r\x1b[K")
	}
}

func (p *scanProgress) stop() {
	close(p.quit)
	<-p.gone
	p.eraseLocked()
}

// around returns a writer that takes the count off the screen before it writes to w.
func (p *scanProgress) around(w io.Writer) io.Writer { return progressWriter{p, w} }

type progressWriter struct {
	progress *scanProgress
	w        io.Writer
}

func (w progressWriter) Write(b []byte) (int, error) {
	w.progress.mu.Lock()
	defer w.progress.mu.Unlock()
	w.progress.eraseLocked()
	w.progress.midLine = len(b) > 0 && b[len(b)-1] != '\n'
	return w.w.Write(b)
}
