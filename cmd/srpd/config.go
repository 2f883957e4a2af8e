package main

import (
	"errors"
	"io/fs"
	"os"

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
			c, err := loadConfigToCheck(file)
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

// loadConfig gives the defaults for an optional file that is missing. A dangling link is a mistake.
func loadConfig(file string, optional bool) (c *config.Config, missing bool, err error) {
	if _, err := os.Lstat(file); optional && errors.Is(err, fs.ErrNotExist) {
		return config.Default(), true, nil
	}
	c, err = config.Load(file)
	return c, false, err
}

// loadConfigToCheck says in a note what the daemon passes over in silence.
func loadConfigToCheck(file string) (*config.Config, error) {
	c, missing, err := loadConfig(file, file == config.DefaultPath)
	if missing {
		c.Notes = []string{file + " does not exist, so the defaults apply"}
	}
	return c, err
}
