package control

import (
	"context"
	"fmt"
	"strings"
)

// ConfigStatus says how the config in force differs from what its author would expect.
type ConfigStatus struct {
	// Error says why the files were refused, at the start or the latest reload. An earlier config is in force.
	Error string `json:"error,omitempty"`
	// UnmatchedLUNs has a sentence for each [[lun]] that applies to nothing.
	UnmatchedLUNs []string `json:"unmatched_luns,omitempty"`
	// AwaitRestart names the keys whose new values only the next daemon can apply.
	AwaitRestart []string `json:"await_restart,omitempty"`
}

// A ReloadRequest with DryRun changes nothing, and gets the answer that a reload would.
type ReloadRequest struct {
	DryRun bool `json:"dry_run,omitempty"`
}

// A ReloadResult names the configured targets that a reload touched, and lists every change.
type ReloadResult struct {
	Modified bool     `json:"modified"`
	Added    []string `json:"added"`
	Changed  []string `json:"changed"`
	Removed  []string `json:"removed"`
	Changes  []Change `json:"changes"`
	Notes    []string `json:"notes"`
}

// A Change is of one key. From or To is empty where the key is not set.
type Change struct {
	// Of is "defaults", "discovery", "target NAME", "LUN N of TARGET" or a WWID. It is empty at the top level.
	Of   string `json:"of"`
	Key  string `json:"key"`
	From string `json:"from"`
	To   string `json:"to"`
}

func (c Change) String() string {
	what := strings.TrimPrefix(c.Of+": "+c.Key, ": ")
	switch {
	case c.From == "":
		return fmt.Sprintf("%s %s is added", what, c.To)
	case c.To == "":
		return fmt.Sprintf("%s %s is removed", what, c.From)
	}
	return fmt.Sprintf("%s goes from %s to %s", what, c.From, c.To)
}

// Reload implements Service.
func (c *Client) Reload(ctx context.Context) (ReloadResult, error) {
	return post[ReloadResult](ctx, c, "/v1/reload", ReloadRequest{})
}

// PreviewReload implements Service.
func (c *Client) PreviewReload(ctx context.Context) (ReloadResult, error) {
	return post[ReloadResult](ctx, c, "/v1/reload", ReloadRequest{DryRun: true})
}
