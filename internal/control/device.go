package control

import (
	"context"
	"time"
)

// LUNDetached is the state of a LUN whose disk is not to be exported.
const LUNDetached = "detached"

// PathUnused is the state of a path to a target port that has only ever refused, while another serves. It is no fault.
const PathUnused = "unused"

// Geometry is an initiator.Geometry.
type Geometry struct {
	PhysicalBlockBytes int64 `json:"physical_block_bytes"`
	AlignmentBytes     int64 `json:"alignment_bytes"`
	MinimumIOBytes     int64 `json:"minimum_io_bytes"`
	OptimalIOBytes     int64 `json:"optimal_io_bytes"`
	TrimGranuleBytes   int64 `json:"trim_granule_bytes"`
	TrimAlignmentBytes int64 `json:"trim_alignment_bytes"`
}

// A DetachRequest names a device, by path, ID or alias.
type DetachRequest struct {
	Device string `json:"device"`
	Force  bool   `json:"force,omitempty"`
}

// A DetachResult has the ID by which the disk can be attached again.
type DetachResult struct {
	Modified bool     `json:"modified"`
	ID       string   `json:"id"`
	Notes    []string `json:"notes"`
}

// A DetachedDisk has no device until it is attached.
type DetachedDisk struct {
	ID    string `json:"id"`
	WWID  string `json:"wwid"`
	Alias string `json:"alias,omitempty"`
}

// A NameRequest names a target, a path or a device.
type NameRequest struct {
	Name string `json:"name"`
}

// An AttachResult lists the devices that are back.
type AttachResult struct {
	Modified bool     `json:"modified"`
	Devices  []Device `json:"devices"`
	Notes    []string `json:"notes"`
}

// A ShowResult is the part of a Status that concerns one name.
type ShowResult struct {
	// Device is the ID, if the name is a device's.
	Device   string    `json:"device,omitempty"`
	Targets  []Target  `json:"targets"`
	Devices  []Device  `json:"devices"`
	Settings []Setting `json:"settings"`
}

// A Setting is an option in force, and where it came from.
type Setting struct {
	Key    string `json:"key"`
	Value  string `json:"value"`
	Source string `json:"source"`
}

// A TraceResult has an entry for each path.
type TraceResult struct {
	Paths []PathTrace `json:"paths"`
}

// A PathTrace is a path's latest messages, for all its LUNs, oldest first.
type PathTrace struct {
	Path     string    `json:"path"`
	Messages []Message `json:"messages"`
}

// A Message is one to or from a target, in words.
type Message struct {
	Time time.Time `json:"time"`
	Text string    `json:"text"`
}

// Detach implements Service.
func (c *Client) Detach(ctx context.Context, req DetachRequest) (DetachResult, error) {
	return post[DetachResult](ctx, c, "/v1/detach", req)
}

// Attach implements Service.
func (c *Client) Attach(ctx context.Context, req NameRequest) (AttachResult, error) {
	return post[AttachResult](ctx, c, "/v1/attach", req)
}

// Show implements Service.
func (c *Client) Show(ctx context.Context, req NameRequest) (ShowResult, error) {
	return read(c, func(c *Client) (ShowResult, error) { return post[ShowResult](ctx, c, "/v1/show", req) })
}

// Trace implements Service.
func (c *Client) Trace(ctx context.Context, req NameRequest) (TraceResult, error) {
	return post[TraceResult](ctx, c, "/v1/trace", req)
}
