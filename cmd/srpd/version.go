package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
)

func newVersionCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:               "version",
		Short:             "Print this program's version",
		Example:           "  srpd version --json",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			result := struct {
				Version string `json:"version"`
				Go      string `json:"go"`
			}{buildVersion(), runtime.Version()}
			return showResult(cmd, g, result, func(p *page) { p.linef("srpd %s", result.Version) })
		},
	}
}

func newManualCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "manual DIR [CONFIG.md]",
		Short:  "Write the man pages into a folder",
		Hidden: true,
		Args:   takesArgs(1, 2, "a folder, and optionally the config file's page"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := os.MkdirAll(args[0], 0o755); err != nil {
				return err
			}
			header := &doc.GenManHeader{Section: "8", Source: "srpd " + buildVersion(), Manual: "System Administration"}
			if err := doc.GenManTree(cmd.Root(), header, args[0]); err != nil || len(args) == 1 {
				return err
			}
			return writeConfigPage(args[1], filepath.Join(args[0], "srpd.toml.5"))
		},
	}
}

var markdownLink = regexp.MustCompile(`\[([^]]+)]\([^)]+\)`)

func writeConfigPage(from, to string) error {
	page, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	_, body, _ := strings.Cut(markdownLink.ReplaceAllString(string(page), "$1"), "\n")
	head := fmt.Sprintf("%% SRPD.TOML 5 \"\" \"srpd %s\" \"File Formats\"\n# NAME\nsrpd.toml - the config file of srpd(8)\n\n# DESCRIPTION\n", buildVersion())
	return os.WriteFile(to, md2man.Render([]byte(head+tablesAsLists(body))), 0o644)
}

var markdownTable = regexp.MustCompile(`(?m)(^\|.*\n)+`)

// tablesAsLists makes a paragraph of each row, since man cannot fold a table into a terminal's width.
func tablesAsLists(page string) string {
	cells := func(row string) []string { return strings.Split(strings.Trim(row, "|"), "|") }
	return markdownTable.ReplaceAllStringFunc(page, func(table string) string {
		rows := strings.Split(strings.TrimSpace(table), "\n")
		header := cells(rows[0])
		var list strings.Builder
		for _, row := range rows[min(len(rows), 2):] {
			values := cells(row)
			last := len(values) - 1
			fmt.Fprintf(&list, "%s\n: %s", strings.TrimSpace(values[0]), strings.TrimSpace(values[last]))
			for i := 1; i < min(last, len(header)); i++ {
				if value := strings.TrimSpace(values[i]); value != "" {
					fmt.Fprintf(&list, " %s: %s.", strings.TrimSpace(header[i]), value)
				}
			}
			list.WriteString("\n\n")
		}
		return list.String()
	})
}
