package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"srpd/config"
	"srpd/initiator"
	"srpd/internal/control"
)

func newLoginCommand(g *globals) *cobra.Command {
	var (
		req   control.LoginRequest
		quiet bool
	)
	cmd := &cobra.Command{
		Use:   "login [TARGET]",
		Short: "Log in to a target and attach its disks",
		Long: `Log in, wait until the LUNs work, and remember the target across restarts.

TARGET is a string in the syntax of the kernel's add_target file, or a configured
or discovered name. Flags can stand in for the string, or add to it. Repeating a
login is harmless. Another way to the same LUN adds a path to the same device.
A first login that fails is not remembered. Repeat a login with --sharing to change
that setting under a live device.`,
		Example: `  srpd login --dest 192.0.2.1:5555 --ioc-guid 0200c0ffee000010 --name array1
  srpd login "$(srpd discover -c | head -n 1)"
  mount "$(srpd login -q array1)" /mnt
  qemu-img info "$(srpd login -q --export socket --read-only "$TARGET")"`,
		ValidArgsFunction: completeFromStatus(g, loginNames),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if req.Target, err = targetFromCommandLine(cmd, args); err == nil {
				err = checkLoginRequest(req)
			}
			if err != nil {
				return invalidInput(err)
			}
			stop := showWaiting(cmd, "Logging in")
			result, err := g.client().Login(cmd.Context(), req)
			stop()
			if err != nil {
				return err
			}
			showNotes(cmd, result.Notes...)
			if t := result.Target; t.State == control.TargetNoLUNs {
				showNotes(cmd, noLUNsRemark(t))
			}
			if (quiet || g.json) && len(qemuDisks(result.Devices)) > 0 {
				showNotes(cmd, fmt.Sprintf("given the plain URI, qemu fails its I/O at a restart of srpd; 'srpd qemu %s' prints options with which it waits", result.Target.Name))
			}
			return showResult(cmd, g, result, func(p *page) { renderLogin(p, result, quiet) })
		},
	}
	flags := cmd.Flags()
	flags.BoolVarP(&quiet, "quiet", "q", false, "print only the device paths or URIs, in LUN order")
	flags.StringVar(&req.Name, "name", "", "call the target `NAME`; an existing name gains a path, and a repeated login renames")
	flags.BoolVar(&req.ReadOnly, "read-only", false, "refuse writes to its disks")
	flags.StringVar(&req.Export, "export", "", "`KIND` of export: device (/dev/nbdX), ublk (/dev/ublkbN) or socket (for qemu)")
	flags.StringVar(&req.Sharing, "sharing", "", "`WHO` writes its disks: exclusive (this host alone) or shared (other hosts too)")
	addTargetFlags(flags)
	_ = cmd.RegisterFlagCompletionFunc("sharing", cobra.FixedCompletions(
		[]string{string(initiator.SharingExclusive), string(initiator.SharingShared)}, cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("export", cobra.FixedCompletions(
		[]string{string(config.ExportDevice), string(config.ExportUblk), string(config.ExportSocket)}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func renderLogin(p *page, result control.LoginResult, quiet bool) {
	if quiet {
		for _, d := range result.Devices {
			if d.Path != "" {
				p.linef("%s", d.Path)
			}
		}
		return
	}
	p.linef("Logged in to %s.", result.Target.Name)
	renderDevices(p, result.Devices)
	if disks := qemuDisks(result.Devices); len(disks) > 0 {
		p.gap()
		p.linef("Given the plain URI, qemu fails its I/O at a restart of srpd.")
		p.linef("With these options it waits; for libvirt, see 'srpd qemu --libvirt %s'.", result.Target.Name)
		for _, d := range disks {
			p.linef("    %s", d.Qemu)
		}
	}
}

func checkLoginRequest(req control.LoginRequest) error {
	if req.Target == "" {
		return errors.New("name a target: give an add_target string, a name, or flags such as --dest and --ioc-guid")
	}
	if req.Name != "" {
		if err := config.CheckName(req.Name); err != nil {
			return fmt.Errorf("--name: %w", err)
		}
	}
	if req.Export != "" {
		if _, err := config.ParseExport(req.Export); err != nil {
			return fmt.Errorf("--export: %w", err)
		}
	}
	if req.Sharing != "" {
		if _, err := config.ParseSharing(req.Sharing); err != nil {
			return fmt.Errorf("--sharing: %w", err)
		}
	}
	return nil
}

// targetFlags each stand for the add_target key of the same name.
var targetFlags = []struct{ name, usage string }{
	{"dest", "the target's `ADDRESS:PORT`, for a login by IP"},
	{"src", "the local `ADDRESS` to log in from"},
	{"ioc-guid", "the target's I/O controller `GUID` (default: as --id-ext)"},
	{"id-ext", "the target's ID extension, a `GUID` (default: as --ioc-guid)"},
	{"dgid", "the target port's `GID`, for a native InfiniBand login"},
	{"pkey", "the partition `KEY` (default ffff)"},
	{"service-id", "the InfiniBand service `ID`"},
	{"port", "the local port, as `DEVICE:N`; a login by IP follows its route instead"},
	{"initiator-ext", "the initiator ID extension: a `GUID`, or \"reversed\""},
}

func addTargetFlags(flags *pflag.FlagSet) {
	flags.SortFlags = false
	for _, f := range targetFlags {
		flags.String(f.name, "", f.usage)
	}
}

func isTargetString(s string) bool { return strings.Contains(s, "=") }

// targetFromCommandLine returns a name, a target string that parses, or "" if neither was given.
func targetFromCommandLine(cmd *cobra.Command, args []string) (string, error) {
	// A string with spaces in it may have been pasted without quotes.
	target := strings.TrimSpace(strings.Join(args, " "))
	flags := cmd.Flags()
	var fields []string
	for _, f := range targetFlags {
		value := flags.Lookup(f.name).Value.String()
		switch {
		case strings.ContainsAny(value, ",="):
			return "", fmt.Errorf("--%s takes one value, not %.80q", f.name, value)
		case flags.Changed(f.name):
			fields = append(fields, strings.ReplaceAll(f.name, "-", "_")+"="+value)
		}
	}
	if target != "" && !isTargetString(target) {
		if len(args) > 1 || len(fields) > 0 {
			return "", fmt.Errorf("%.80q is a name, which goes alone; to give a new target a name, use --name", args[0])
		}
		return target, nil
	}
	// On Linux targets the two halves of the ID are the same.
	switch ext, guid := flags.Lookup("id-ext"), flags.Lookup("ioc-guid"); {
	case target != "":
		fields = append([]string{target}, fields...)
	case len(fields) == 0:
		return "", nil
	case !ext.Changed && !guid.Changed:
		return "", errors.New("--ioc-guid is missing: on a Linux target, it is in /sys/module/ib_srpt/parameters/srpt_service_guid")
	case !ext.Changed:
		if _, err := config.ParseGUID(guid.Value.String()); err != nil {
			return "", fmt.Errorf("--ioc-guid: %w", err)
		}
		fields = append(fields, "id_ext="+guid.Value.String())
	case !guid.Changed:
		fields = append(fields, "ioc_guid="+ext.Value.String())
	}
	target = strings.Join(fields, ",")
	_, _, err := config.ParseTarget(target)
	return target, err
}
