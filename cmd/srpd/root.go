package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"srpd/internal/control"
	"srpd/transport/ports"
)

// globals are the settings that every command shares. They are final once a command runs.
type globals struct {
	socket, stateDir string
	sysfs            ports.Sysfs
	json             bool
}

func (g *globals) client() *control.Client { return control.NewClient(g.socket) }

// statusTimeout keeps a report from hanging on a daemon that is stopped or stuck.
const statusTimeout = 30 * time.Second

func (g *globals) status(ctx context.Context) (control.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return g.client().Status(ctx)
}

func newRootCommand() *cobra.Command {
	g := &globals{sysfs: ports.Sysfs(cmp.Or(os.Getenv("SRPD_SYSFS"), "/sys"))}
	root := &cobra.Command{
		Use:   "srpd",
		Short: "Use the disks of SRP targets over InfiniBand or RoCE",
		Long: `srpd is an SRP initiator in user space. Its daemon logs in to storage targets over
InfiniBand or RoCE and serves each LUN as /dev/nbdX or /dev/ublkbN, or on a socket.
Results go to stdout and messages to stderr.

` + exitCodeHelp,
		Example: `  srpd doctor
  srpd login --dest 192.0.2.1:5555 --ioc-guid 0200c0ffee000010
  srpd list
  srpd logout /dev/nbd1000`,
		Version:           buildVersion(),
		SilenceErrors:     true,
		SilenceUsage:      true,
		DisableAutoGenTag: true,
	}
	root.SetVersionTemplate("srpd {{.Version}}\n")
	flags := root.PersistentFlags()
	flags.StringVar(&g.socket, "socket", control.DefaultSocket, "the daemon's control socket, at `PATH` (or $SRPD_SOCKET)")
	flags.StringVar(&g.stateDir, "state-dir", "/var/lib/srpd", "`DIR` in which the daemon remembers logins (or $SRPD_STATE_DIR)")
	flags.BoolVar(&g.json, "json", false, "print the result as JSON")
	// Set after the flags, so that help and man pages show the built-in defaults.
	g.socket = cmp.Or(os.Getenv("SRPD_SOCKET"), g.socket)
	g.stateDir = cmp.Or(os.Getenv("SRPD_STATE_DIR"), g.stateDir)

	root.AddCommand(
		newLoginCommand(g), newListCommand(g), newLogoutCommand(g), newRescanCommand(g), newReloadCommand(g),
		newPathCommand(g), newAcknowledgeCommand(g), newAcceptCommand(g),
		newReservationCommand(g), newFenceAgentCommand(g), newFenceCheckCommand(g), newInspectCommand(g),
		newIdentityCommand(g), newDoctorCommand(g), newHealthCommand(g), newWaitCommand(g), newTopCommand(g), newConfigCommand(g),
		newDetachCommand(g), newAttachCommand(g), newEventsCommand(g), newTraceCommand(g), newReportCommand(g),
		newDiscoverCommand(g), newQemuCommand(g), newReleaseCommand(g), newUblkCommand(g), newVersionCommand(g), newManualCommand(),
	)
	root.AddCommand(daemonCommands(g)...)
	return root
}

// newGroupCommand makes a command that only holds others. Cobra alone would exit 0 on a misspelt one.
func newGroupCommand(use, short string, children ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(children...)
	return cmd
}

// takesArgs is cobra.RangeArgs with a message that says what is wanted.
func takesArgs(least, most int, what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return fmt.Errorf("%s takes %s", cmd.Name(), what)
		}
		for _, arg := range args {
			if arg == "" { // An unset shell variable must not come to mean "all".
				return fmt.Errorf("%s takes %s, not an empty string", cmd.Name(), what)
			}
		}
		return nil
	}
}
