package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"srpd/internal/control"
	"srpd/internal/doctor"
)

func newDoctorCommand(g *globals) *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host, and say how to fix what is wrong",
		Long: `Check privileges, the memlock limit, kernel modules, RDMA ports, the subnet manager,
clashes with the kernel's ib_srp, the config and whether it is in force, the daemon's
targets and devices, and their lines in fstab and crypttab.
It changes nothing and needs no daemon. It exits 1 if a check fails; warnings do not count.`,
		Example: `  sudo srpd doctor
  srpd doctor --json | jq '.findings[] | select(.level != "ok")'`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			host := doctor.ThisHost(g.sysfs)
			host.Version, host.ConfigFile = buildVersion(), file
			host.Config, host.ConfigErr = loadConfigToCheck(file)
			host.Status, host.StatusErr = g.status(cmd.Context())
			host.Unapplied = unappliedChanges(cmd.Context(), g, host.StatusErr)
			report := host.Examine()
			var rows []pageRow
			failures := 0
			for _, f := range report.Findings {
				row := pageRow{cells: []string{string(f.Level), f.Check, f.Detail}}
				if f.Fix != "" {
					row.remarks = []string{"fix: " + f.Fix}
				}
				if f.Level == doctor.Fail {
					failures++
				}
				rows = append(rows, row)
			}
			err := showResult(cmd, g, report, func(p *page) { p.table([]string{"STATE", "CHECK", "FINDING"}, rows) })
			if err == nil && !report.Healthy {
				err = fmt.Errorf("%s failed", counted(failures, "check"))
			}
			return err
		},
	}
	addConfigFlag(cmd, &file)
	return cmd
}

// unappliedChanges leaves a failure to the checks of the daemon and the config.
func unappliedChanges(ctx context.Context, g *globals, statusErr error) []control.Change {
	if statusErr != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	preview, _ := g.client().PreviewReload(ctx)
	return preview.Changes
}
