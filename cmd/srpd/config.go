package main

import (
	"errors"
	"io/fs"

	"github.com/spf13/cobra"

	"srpd/config"
)

func newReloadCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "reload",
		Short: "Apply changes in the config file",
		Long: `Make the daemon read its config file again, as SIGHUP does. Devices whose settings
are unchanged are not touched. A bad file leaves the running configuration in force.`,
		Example:           "  srpd config check && srpd reload",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			stop := showWaiting(cmd, "Reloading")
			result, err := g.client().Reload(cmd.Context())
			stop()
			if err != nil {
				return err
			}
			showNotes(cmd, result.Notes...)
			return showResult(cmd, g, result, func(p *page) {
				p.each("Added %s.", result.Added)
				p.each("Changed %s.", result.Changed)
				p.each("Removed %s.", result.Removed)
				p.linef("Reloaded.")
			})
		},
	}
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
		Long:  "Check a config file, and the rules file that it names. It needs no daemon and no adapter.",
		Example: `  srpd config check
  srpd config check new.toml`,
		Args: takesArgs(0, 1, "at most one file"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				file = args[0]
			}
			c, err := loadConfigOrDefault(file)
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

func addConfigFlag(cmd *cobra.Command, file *string) {
	cmd.Flags().StringVar(file, "config", config.DefaultPath, "the config `FILE`")
}

// loadConfigOrDefault follows the daemon: only the default file may be missing.
func loadConfigOrDefault(file string) (*config.Config, error) {
	c, err := config.Load(file)
	if file == config.DefaultPath && errors.Is(err, fs.ErrNotExist) {
		c, err = config.Default(), nil
		c.Notes = []string{file + " does not exist, so the defaults apply"}
	}
	return c, err
}
