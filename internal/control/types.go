// Package control is the daemon's API: versioned JSON over HTTP on a unix socket.
package control

import (
	"cmp"
	"context"
	"errors"
	"time"
)

// Reader is the part of a Service that every user may call.
type Reader interface {
	Status(ctx context.Context) (Status, error)
	// Show describes one target or device in full.
	Show(ctx context.Context, req NameRequest) (ShowResult, error)
}

// Service is what the daemon does for its callers. It is safe for concurrent use.
type Service interface {
	Reader
	Login(ctx context.Context, req LoginRequest) (LoginResult, error)
	Logout(ctx context.Context, req LogoutRequest) (LogoutResult, error)
	// Rescan returns once every session that is up has examined its LUNs again.
	Rescan(ctx context.Context, req RescanRequest) (StatusResult, error)
	Reload(ctx context.Context) (ReloadResult, error)
	// PreviewReload gives the answer that Reload would, and changes nothing.
	PreviewReload(ctx context.Context) (ReloadResult, error)
	SetPath(ctx context.Context, req PathRequest) (StatusResult, error)
	// Acknowledge clears a device's loss, so that its flushes succeed again.
	Acknowledge(ctx context.Context, req DeviceRequest) (DeviceResult, error)
	// Detach removes one device and leaves its neighbours. Attach brings back what a name stands for.
	Detach(ctx context.Context, req DetachRequest) (DetachResult, error)
	Attach(ctx context.Context, req NameRequest) (AttachResult, error)
	// Trace gives the latest messages of the paths of a target or device.
	Trace(ctx context.Context, req NameRequest) (TraceResult, error)
	// Accept takes a refused or unconfirmed LUN for a device's disk.
	Accept(ctx context.Context, req AcceptRequest) (DeviceResult, error)
	// Reservation reads or changes the persistent reservations of a device's LUN.
	Reservation(ctx context.Context, req ReservationRequest) (ReservationResult, error)
	// Inspect asks each of a device's paths what the LUN is.
	Inspect(ctx context.Context, req DeviceRequest) (InspectResult, error)
}

// A Code classifies an Error for programs.
type Code string

// The kinds of failure.
const (
	CodeInvalid  Code = "invalid"   // The request or the config file is wrong.
	CodeNotFound Code = "not-found" // No such target, path or device.
	CodeBusy     Code = "busy"      // A device is mounted or open.
	CodeFailed   Code = "failed"    // The target or this host would not do it.

	CodeConflict    Code = "conflict"    // A reservation, or the lack of a key, forbids it.
	CodeUnsupported Code = "unsupported" // The target has no persistent reservations.
)

// An Error is a failed call. A Service's other errors count as CodeFailed.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// HasCode reports whether err is, or wraps, an Error of that code.
func HasCode(err error, code Code) bool {
	failure, ok := errors.AsType[*Error](err)
	return ok && failure.Code == code
}

// Status is everything the daemon knows. Its lists are never null.
type Status struct {
	Version    string           `json:"version"`
	Targets    []Target         `json:"targets"`
	Devices    []Device         `json:"devices"`
	Discovered []Discovered     `json:"discovered"`
	Discovery  []DiscoveryPort  `json:"discovery"`
	Unserved   []UnservedDevice `json:"unserved"`
	Loops      []Loop           `json:"loops"`
	// AbsentLosses are those of disks that are not logged in. Each stands again when its disk is.
	AbsentLosses []AbsentLoss `json:"absent_losses"`
	// StateError says why the state folder is out of date, for as long as it is.
	StateError string `json:"state_error,omitempty"`
	// MetricsError says why the metrics are not served, for as long as they are not.
	MetricsError string         `json:"metrics_error,omitempty"`
	Config       ConfigStatus   `json:"config"`
	Detached     []DetachedDisk `json:"detached"`
}

// A StatusResult is the Status after a call.
type StatusResult struct {
	Modified bool `json:"modified"`
	Status
}

// An UnservedDevice was made by an srpd for a disk that this daemon does not know. Its I/O waits, unless
// another daemon serves it.
type UnservedDevice struct {
	ID   string `json:"id"`
	Path string `json:"path"`
}

// A Loop is a thread that carries I/O.
type Loop struct {
	Name        string  `json:"name"`
	BusySeconds float64 `json:"busy_seconds"`
}

// An AbsentLoss is a disk's, by ID.
type AbsentLoss struct {
	ID     string `json:"id"`
	Reason string `json:"reason"`
}

// An Origin says why the daemon holds a target.
type Origin string

// The origins of a target.
const (
	OriginLogin     Origin = "login"
	OriginConfig    Origin = "config"
	OriginDiscovery Origin = "discovery"
)

// A TargetState sums up a target's paths.
type TargetState string

// The states of a target.
const (
	TargetUp       TargetState = "up"
	TargetDegraded TargetState = "degraded" // Some of its paths are up.
	TargetNoLUNs   TargetState = "no-luns"  // Logged in, but offered no disk.
	TargetDown     TargetState = "down"
)

// A Target is a named group of paths.
type Target struct {
	Name   string      `json:"name"`
	Origin Origin      `json:"origin"`
	Export string      `json:"export"` // "device" or "socket".
	State  TargetState `json:"state"`
	Hint   string      `json:"hint,omitempty"` // The likely cause of no-luns.
	Paths  []Path      `json:"paths"`
}

// A Path is one session with a target.
type Path struct {
	Name        string    `json:"name"`
	Spec        string    `json:"spec"`    // As an add_target string.
	Address     string    `json:"address"` // The far end.
	Port        string    `json:"port,omitempty"`
	State       string    `json:"state"` // An initiator.SessionState, or PathUnused.
	LastError   string    `json:"last_error,omitempty"`
	LastErrorAt time.Time `json:"last_error_at,omitzero"`
	TargetID    string    `json:"target_id"`
	InitiatorID string    `json:"initiator_id,omitempty"`
	Credits     int       `json:"credits"`
	InFlight    int       `json:"in_flight"`
	Reconnects  uint64    `json:"reconnects"`
	Evictions   int       `json:"evictions,omitempty"` // See initiator.SessionStatus.
	// RoundTripSeconds is that of the latest probe, which involves no disk. It is 0 until one is answered.
	RoundTripSeconds float64 `json:"round_trip_seconds"`
	// Scanned says that every LUN on this connection has been examined.
	Scanned bool      `json:"scanned"`
	LUNs    []PathLUN `json:"luns"`
}

// A PathLUN is one LUN as one path sees it.
type PathLUN struct {
	Target      string  `json:"target"`
	Path        string  `json:"path"`
	LUN         uint64  `json:"lun"`
	Device      string  `json:"device,omitempty"` // A Device.ID.
	State       string  `json:"state"`            // An initiator.PathState, or LUNDetached.
	ALUA        string  `json:"alua,omitempty"`   // An initiator.Access.
	Reason      string  `json:"reason,omitempty"`
	InFlight    int     `json:"in_flight"`
	Fences      uint64  `json:"fences"`
	Requests    uint64  `json:"requests"`
	Bytes       uint64  `json:"bytes"`
	BusySeconds float64 `json:"busy_seconds"`
	// Errors counts the commands that were refused or went unanswered.
	Errors uint64 `json:"errors"`
	// OldestSeconds is the age of the oldest command in flight.
	OldestSeconds float64 `json:"oldest_seconds"`
}

// A DeviceState says what happens to a device's I/O.
type DeviceState string

// The states of a device.
const (
	DeviceUp       DeviceState = "up"
	DeviceDegraded DeviceState = "degraded" // Serving, with a path lost.
	DeviceHolding  DeviceState = "holding"
	DeviceFailing  DeviceState = "failing"
	// DevicePreempted fails writes, since another host has removed its key.
	DevicePreempted DeviceState = "preempted"
	// DeviceDetached is only for a disk that a caller has named. A Status lists those apart.
	DeviceDetached DeviceState = "detached"
)

// A Device is one disk, over all its paths.
type Device struct {
	// Root says that the root instance serves it.
	Root bool `json:"root,omitempty"`

	ID string `json:"id"`
	// Path is "/dev/nbd0" or an nbd+unix URI. It is empty until the disk is exported.
	Path           string      `json:"path"`
	Export         string      `json:"export"`
	State          DeviceState `json:"state"`
	Reason         string      `json:"reason,omitempty"`
	Warning        string      `json:"warning,omitempty"` // What is wrong with the export.
	SizeBytes      int64       `json:"size_bytes"`
	BlockBytes     int         `json:"block_bytes"`
	ReadOnly       bool        `json:"read_only"`
	WriteCache     bool        `json:"write_cache"`
	WWID           string      `json:"wwid"`
	Vendor         string      `json:"vendor"`
	Model          string      `json:"model"`
	Serial         string      `json:"serial"`
	Mounts         []string    `json:"mounts"`
	Paths          []PathLUN   `json:"paths"`
	UnflushedBytes int64       `json:"unflushed_bytes"`
	BufferBytes    int64       `json:"buffer_bytes"`
	Replays        uint64      `json:"replays"`
	// IO has the keys "read", "write", "flush", "trim" and "zero".
	IO map[string]IO `json:"io"`
	// Flushes counts the flushes that were sent to the target, and FlushWait the writes that waited for one.
	Flushes   IO `json:"flushes"`
	FlushWait IO `json:"flush_wait"`
	// InFlight and OldestSeconds are over all its paths.
	InFlight      int     `json:"in_flight"`
	OldestSeconds float64 `json:"oldest_seconds"`

	Alias string `json:"alias,omitempty"`
	// LUNSizeBytes is set while the LUN is larger than the device.
	LUNSizeBytes int64 `json:"lun_size_bytes,omitempty"`
	// PathsLost counts the paths that do not work, but for those that were taken down on purpose.
	PathsLost int `json:"paths_lost"`
	// HeldSince is when a device that is holding or failing ceased to serve.
	HeldSince time.Time `json:"held_since,omitzero"`
	// Queued counts what waits for buffers or a path.
	Queued   int      `json:"queued"`
	Geometry Geometry `json:"geometry"`

	// The settings in force: "exclusive" or "shared"; an initiator.Unflushed; an initiator.Fence.
	Sharing         string `json:"sharing"`
	UnflushedWrites string `json:"unflushed_writes"`
	Fence           string `json:"fence"`
	// Conflicts lists the settings in force that some of the device's targets ask to be otherwise.
	Conflicts string `json:"conflicts,omitempty"`
	// Twin gives the cause and the cure, if another disk has the same name.
	Twin string `json:"twin,omitempty"`
	// Lost says that acknowledged writes may be gone. Flushes fail for as long as it is set.
	Lost       bool   `json:"lost"`
	LossReason string `json:"loss_reason,omitempty"`
	// LostAt is when this daemon learned of it.
	LostAt time.Time `json:"lost_at,omitzero"`
	// Reservation is absent unless the device has a key, or its LUN is known to have any.
	Reservation *Reservation `json:"reservation,omitempty"`
}

// Label names the device in a message, with its alias.
func (d Device) Label() string {
	name := cmp.Or(d.Path, d.ID)
	if d.Alias != "" {
		name += " (" + d.Alias + ")"
	}
	return name
}

// IO counts finished requests of one kind.
type IO struct {
	Requests uint64  `json:"requests"`
	Bytes    uint64  `json:"bytes"`
	Errors   uint64  `json:"errors"`
	Seconds  float64 `json:"seconds"`
	// Latency counts requests by the classes of initiator.LatencyBound; it is not cumulative.
	Latency []uint64 `json:"latency"`
	// Retries counts commands that were sent again, and Delayed the requests for which that took long.
	Retries uint64 `json:"retries"`
	Delayed uint64 `json:"delayed"`
}

// Mean is the time that a request took, to the microsecond. It is 0 if there was none.
func (io IO) Mean() time.Duration {
	if io.Requests == 0 {
		return 0
	}
	return time.Duration(io.Seconds / float64(io.Requests) * float64(time.Second)).Round(time.Microsecond)
}

// Discovered is a target seen on the subnet.
type Discovered struct {
	Name        string `json:"name"`
	Spec        string `json:"spec"`
	Port        string `json:"port"`
	Description string `json:"description"`
	LoggedIn    bool   `json:"logged_in"`
}

// A DiscoveryPort says how discovery fares on one local InfiniBand port.
type DiscoveryPort struct {
	Port        string  `json:"port"`
	Targets     int     `json:"targets"`
	SilentPorts int     `json:"silent_ports"`
	Scans       uint64  `json:"scans"`
	ScanSeconds float64 `json:"scan_seconds"` // Of the latest scan.
	Traps       bool    `json:"traps"`        // Whether it is subscribed to them.
	LastError   string  `json:"last_error,omitempty"`
}

// A LoginRequest names a target by add_target string, or by configured or discovered name.
type LoginRequest struct {
	Target   string `json:"target"`
	Name     string `json:"name,omitempty"`   // What to call it; an existing name gains a path.
	Export   string `json:"export,omitempty"` // Empty means the configured default.
	ReadOnly bool   `json:"read_only,omitempty"`
	Sharing  string `json:"sharing,omitempty"` // "exclusive" or "shared"; empty leaves it as it is.
}

// A LoginResult lists the target's devices in LUN order.
type LoginResult struct {
	Modified bool     `json:"modified"`
	Target   Target   `json:"target"`
	Devices  []Device `json:"devices"`
	Notes    []string `json:"notes"`
}

// A LogoutRequest names a target (as in a login), one of its paths, or a device (by path or ID).
type LogoutRequest struct {
	Target string `json:"target"`
	Force  bool   `json:"force,omitempty"`
}

// A LogoutResult says what was removed.
type LogoutResult struct {
	Modified bool     `json:"modified"`
	Targets  []string `json:"targets"`
	Paths    []string `json:"paths"`
	Devices  []string `json:"devices"`
	Notes    []string `json:"notes"`
}

// A RescanRequest names a target or a device; empty means all of them, and the subnet.
type RescanRequest struct {
	Target string `json:"target,omitempty"`
}

// A PathRequest takes a path, by name or add_target string, down for maintenance or back up.
type PathRequest struct {
	Path    string `json:"path"`
	Enabled bool   `json:"enabled"`
	Force   bool   `json:"force,omitempty"` // Take down even a device's last working path.
}

// A DeviceRequest names a device, by path or ID.
type DeviceRequest struct {
	Device string `json:"device"`
}

// An AcceptRequest names a device, and the LUN as PATH:NUMBER if more than one could be meant.
type AcceptRequest struct {
	Device string `json:"device"`
	LUN    string `json:"lun,omitempty"`
}

// A DeviceResult shows the device after the call.
type DeviceResult struct {
	Modified bool     `json:"modified"`
	Device   Device   `json:"device"`
	Notes    []string `json:"notes"`
}
