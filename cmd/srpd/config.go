package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"srpd/config"
	"srpd/internal/control"
)

func newReloadCommand(g *globals) *cobra.Command {
	var dryRun bool
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Apply changes in the config file",
		Long: `Make the daemon read its config again, as SIGHUP does, and list each change. Devices whose
settings are unchanged are not touched. A bad file leaves the running configuration in force.`,
		Example:           "  srpd reload --dry-run\n  srpd config check && srpd reload",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			call := g.client().Reload
			if dryRun {
				call = g.client().PreviewReload
			}
			stop := showWaiting(cmd, "Reloading")
			result, err := call(cmd.Context())
			stop()
			if err != nil {
				return err
			}
			showNotes(cmd, result.Notes...)
			return showResult(cmd, g, result, func(p *page) { renderReload(p, result, dryRun) })
		},
	}
	cmd.Flags().BoolVarP(&dryRun, "dry-run", "n", false, "list the changes, and make none")
	return cmd
}

func renderReload(p *page, r control.ReloadResult, dryRun bool) {
	for _, c := range r.Changes {
		p.linef("%v", c)
	}
	if dryRun {
		p.linef("A reload would make %s.", counted(len(r.Changes), "change"))
		return
	}
	p.each("Added %s.", r.Added)
	p.each("Changed %s.", r.Changed)
	p.each("Removed %s.", r.Removed)
	p.linef("Reloaded.")
}

// checkedConfig is the result of "config check".
type checkedConfig struct {
	File    string          `json:"file"`
	Targets []checkedTarget `json:"targets"`
	Rules   int             `json:"rules"`
	Notes   []string        `json:"notes"`
}

type checkedTarget struct {
	Name  string   `json:"name"`
	Paths []string `json:"paths"`
}

func newConfigCommand(g *globals) *cobra.Command {
	var file string
	check := &cobra.Command{
		Use:   "check [FILE]",
		Short: "Check a config file without a daemon",
		Long: `Check a config file, the conf.d beside it and the rules file that they name. It needs no daemon
and no adapter. If a daemon answers, a [[lun]] whose target it does not know is a mistake too.`,
		Example: `  srpd config check
  srpd config check new.toml`,
		Args: takesArgs(0, 1, "at most one file"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				file = args[0]
			}
			c, err := loadConfigToCheck(file)
			if err == nil {
				err = checkTargetsOfLUNs(cmd.Context(), g, c)
			}
			if err != nil {
				return invalidInput(err)
			}
			result := checkedConfig{file, []checkedTarget{}, len(c.Discovery.Rules), append([]string{}, c.Notes...)}
			paths := 0
			for _, t := range c.Targets {
				checked := checkedTarget{Name: t.Name}
				for _, path := range t.Paths {
					checked.Paths = append(checked.Paths, config.FormatTarget(path))
				}
				paths += len(t.Paths)
				result.Targets = append(result.Targets, checked)
			}
			showNotes(cmd, c.Notes...)
			return showResult(cmd, g, result, func(p *page) {
				p.linef("%s is valid: %s, %s, %s.", file, counted(len(c.Targets), "target"), counted(paths, "path"), counted(result.Rules, "rule"))
			})
		},
	}
	addConfigFlag(check, &file)
	return newGroupCommand("config", "Work with the config file", check)
}

// checkTargetsOfLUNs only adds a note if it cannot be known that a target is missing: with no daemon to
// ask for the logins, or where discovery may yet bring it.
func checkTargetsOfLUNs(ctx context.Context, g *globals, c *config.Config) error {
	var known []string
	for _, t := range c.Targets {
		known = append(known, t.Name)
	}
	if len(tablesOfUnknownTargets(c, known)) == 0 {
		return nil
	}
	status, err := g.status(ctx)
	status.Targets = slices.DeleteFunc(status.Targets, func(t control.Target) bool { return t.Origin == control.OriginConfig })
	unknown := tablesOfUnknownTargets(c, append(known, loginNames(status)...))
	if err != nil || c.Discovery.AutoLogin {
		c.Notes = append(c.Notes, unknown...)
		return nil
	}
	var errs []error
	for _, table := range unknown {
		errs = append(errs, errors.New(table))
	}
	return errors.Join(errs...)
}

func tablesOfUnknownTargets(c *config.Config, known []string) (all []string) {
	for name, table := range c.LUNs {
		if name.WWID == "" && !slices.Contains(known, name.Target) {
			all = append(all, fmt.Sprintf("the [[lun]] on %v matches nothing until a target is named %s%s",
				table.At, name.Target, config.NearestTarget(name.Target, known)))
		}
	}
	slices.Sort(all)
	return all
}

func addConfigFlag(cmd *cobra.Command, file *string) {
	cmd.Flags().StringVar(file, "config", config.DefaultPath, "the config `FILE`")
}

func loadConfig(file string, optional bool) (c *config.Config, missing bool, err error) {
	if optional {
		return config.LoadOptional(file)
	}
	c, err = config.Load(file)
	return c, false, err
}

// loadConfigToCheck refuses all that the daemon would, and says in a note what it passes over in silence.
func loadConfigToCheck(file string) (*config.Config, error) {
	c, missing, err := loadConfig(file, file == config.DefaultPath)
	if err != nil {
		return nil, err
	}
	if _, err := c.SocketGroupID(); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	if missing {
		c.Notes = append(c.Notes, file+" does not exist, so the defaults apply")
	}
	return c, nil
}
