package main

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"srpd/internal/control"
	"srpd/internal/text"
)

// completionTimeout is how long a Tab key may wait for the daemon.
const completionTimeout = 2 * time.Second

// completeFromStatus completes a command's one argument with names that the daemon knows.
func completeFromStatus(g *globals, sources ...func(control.Status) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		status, err := g.status(ctx)
		if err != nil || len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		var names []string
		for _, source := range sources {
			for _, name := range source(status) {
				if strings.HasPrefix(name, prefix) {
					names = append(names, text.Clean(name))
				}
			}
		}
		slices.Sort(names)
		return slices.Compact(names), cobra.ShellCompDirectiveNoFileComp
	}
}

func targetNames(s control.Status) (names []string) {
	for _, t := range s.Targets {
		names = append(names, t.Name)
	}
	return names
}

func loginNames(s control.Status) []string {
	names := targetNames(s)
	for _, d := range s.Discovered {
		names = append(names, d.Name)
	}
	return names
}

func pathNames(s control.Status) (names []string) {
	for _, t := range s.Targets {
		for _, p := range t.Paths {
			names = append(names, p.Name)
		}
	}
	return names
}

func deviceNames(s control.Status) (names []string) {
	for _, d := range s.Devices {
		if names = append(names, deviceLabel(d)); d.Alias != "" {
			names = append(names, d.Alias)
		}
	}
	return names
}

func detachedNames(s control.Status) (names []string) {
	for _, d := range s.Detached {
		names = append(names, cmp.Or(d.Alias, d.ID))
	}
	return names
}
