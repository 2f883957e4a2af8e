package metrics

import (
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"srpd/initiator"
	"srpd/internal/control"
	"srpd/internal/text"
	"srpd/transport/ports"
)

const prefix = "srpd_"

// A snapshot collects one status. It describes nothing beforehand, which registries allow.
type snapshot struct {
	status control.Status
	sysfs  ports.Sysfs
}

func (snapshot) Describe(chan<- *prometheus.Desc) {}

func (s snapshot) Collect(out chan<- prometheus.Metric) {
	all := series{out: out, descs: map[descKey]*prometheus.Desc{}}
	all.with("version", s.status.Version).gauge("build_info", "The daemon's version.", 1)
	all.gauge("state_failing", "Whether the state folder cannot be brought up to date.", truth(s.status.StateError != ""))
	all.gauge("config_refused", "Whether the config's files were refused, so that an earlier config is in force.", truth(s.status.Config.Error != ""))
	all.gauge("config_unmatched_luns", "[[lun]] tables that apply to nothing.", float64(len(s.status.Config.UnmatchedLUNs)))
	for _, l := range s.status.Loops {
		all.with("loop", l.Name).counter("loop_busy_seconds_total", "Time that an I/O thread has worked, without sleep or spinning.", l.BusySeconds)
	}
	aliases := map[string]string{}
	for _, d := range s.status.Devices {
		aliases[d.ID] = d.Alias
		collectDevice(all.ofDevice(d.ID, d.Alias), d)
	}
	for _, l := range s.status.AbsentLosses {
		collectLoss(all.with("device", l.ID), true)
	}
	for _, t := range s.status.Targets {
		collectTarget(all.with("target", t.Name), t, aliases)
	}
	for _, p := range s.status.Discovery {
		collectDiscovery(all.with("port", p.Port), p)
	}
	for _, p := range s.sysfs.List() {
		m := all.with("port", p.Port.String())
		m.gauge("port_active", "Whether the local RDMA port can carry traffic.", truth(p.Active()))
		for name, n := range s.sysfs.Counters(p.Port) {
			if name != "lifespan" { // A setting that lives among the counters.
				m.with("name", name).counter("port_statistic_total", "The port's counters, as sysfs names and counts them.", float64(n))
			}
		}
	}
}

func collectDevice(m series, d control.Device) {
	m.with("name", d.Path).with("export", d.Export).with("wwid", d.WWID).with("vendor", d.Vendor).with("model", d.Model).
		gauge("device_info", "What the device is, and where it is exported.", 1)
	states(m, "device_state", "1 for the device's present state.", d.State,
		control.DeviceUp, control.DeviceDegraded, control.DeviceHolding, control.DeviceFailing, control.DevicePreempted)
	collectReservation(m, d.Reservation)
	m.gauge("device_paths_lost", "Paths that do not work, but for those that were taken down on purpose.", float64(d.PathsLost))
	m.gauge("device_size_bytes", "The device's size.", float64(d.SizeBytes))
	m.gauge("device_read_only", "Whether the device refuses writes.", truth(d.ReadOnly))
	m.gauge("device_unflushed_bytes", "Acknowledged writes that are kept for replay.", float64(d.UnflushedBytes))
	m.gauge("device_buffer_bytes", "Buffer memory that the device has borrowed.", float64(d.BufferBytes))
	m.counter("device_replays_total", "Replays of unflushed writes after a fault.", float64(d.Replays))
	m.gauge("device_queued_requests", "Requests that wait for a buffer or a path.", float64(d.Queued))
	m.gauge("device_commands_in_flight", "Commands sent and not yet answered.", float64(d.InFlight))
	m.gauge("device_oldest_command_seconds", "The age of the oldest command in flight.", d.OldestSeconds)
	m.latency("device_flush_duration_seconds", "Time that the target took to flush its cache.", d.Flushes)
	m.latency("device_flush_wait_seconds", "Time that writes waited for the flush that stored them.", d.FlushWait)
	collectLoss(m, d.Lost)
	m.with("sharing", d.Sharing).with("unflushed_writes", d.UnflushedWrites).with("fence", d.Fence).
		gauge("device_settings_info", "The settings in force.", 1)
	for op, io := range d.IO {
		m := m.with("op", op)
		m.counter("device_requests_total", "Finished requests.", float64(io.Requests))
		m.counter("device_bytes_total", "Bytes that finished requests covered.", float64(io.Bytes))
		m.counter("device_errors_total", "Requests that failed.", float64(io.Errors))
		m.counter("device_retries_total", "Commands that were sent again.", float64(io.Retries))
		m.counter("device_delayed_requests_total", "Requests that were retried for long.", float64(io.Delayed))
		m.latency("device_request_duration_seconds", "Time that requests took inside srpd.", io)
	}
}

func collectLoss(m series, lost bool) {
	m.gauge("device_writes_lost", "Whether acknowledged writes may be lost, so that flushes fail.", truth(lost))
}

func collectTarget(m series, t control.Target, aliases map[string]string) {
	states(m, "target_state", "1 for the target's present state.", t.State,
		control.TargetUp, control.TargetDegraded, control.TargetNoLUNs, control.TargetDown)
	for _, p := range t.Paths {
		m := m.with("path", p.Name)
		m.with("address", p.Address).with("port", p.Port).gauge("path_info", "The two ends of the path.", 1)
		states(m, "path_state", "1 for the path's present state.", initiator.SessionState(p.State),
			initiator.SessionConnecting, initiator.SessionUp, initiator.SessionReconnecting, initiator.SessionDisabled, control.PathUnused)
		m.gauge("path_credits", "Commands that the target would accept now.", float64(p.Credits))
		m.gauge("path_commands_in_flight", "Commands sent and not yet answered.", float64(p.InFlight))
		m.counter("path_reconnects_total", "Logins after a lost connection.", float64(p.Reconnects))
		m.gauge("path_round_trip_seconds", "The round trip of the latest probe, which involves no disk.", p.RoundTripSeconds)
		m.gauge("path_unconfirmed_luns", "LUNs that have another's name, and wait for the operator.", float64(unconfirmed(p)))
		for _, l := range p.LUNs {
			m := m.with("lun", strconv.FormatUint(l.LUN, 10)).ofDevice(l.Device, aliases[l.Device])
			if l.ALUA != "" {
				m.with("state", l.ALUA).gauge("path_alua_info", "The LUN's ALUA state on this path.", 1)
			}
			m.gauge("path_lun_up", "Whether the path can carry this LUN's I/O.", truth(l.State == string(initiator.PathUp)))
			m.gauge("path_oldest_command_seconds", "The age of this LUN's oldest command in flight.", l.OldestSeconds)
			m.counter("path_errors_total", "Commands that were refused or went unanswered.", float64(l.Errors))
			m.counter("path_fences_total", "LUN resets sent to fence writes of unknown outcome.", float64(l.Fences))
			m.counter("path_requests_total", "Finished read and write commands.", float64(l.Requests))
			m.counter("path_bytes_total", "Bytes read and written.", float64(l.Bytes))
			m.counter("path_busy_seconds_total", "Time that read and write commands took, summed.", l.BusySeconds)
		}
	}
}

func unconfirmed(p control.Path) (n int) {
	for _, l := range p.LUNs {
		if l.State == string(initiator.PathUnconfirmed) {
			n++
		}
	}
	return n
}

func collectDiscovery(m series, p control.DiscoveryPort) {
	m.gauge("discovery_targets", "Targets seen from the port.", float64(p.Targets))
	m.gauge("discovery_silent_ports", "Ports that did not answer the latest scan.", float64(p.SilentPorts))
	m.counter("discovery_scans_total", "Scans of the subnet.", float64(p.Scans))
	m.gauge("discovery_scan_duration_seconds", "How long the latest scan took.", p.ScanSeconds)
	m.gauge("discovery_traps_subscribed", "Whether the subnet manager reports changes to this port.", truth(p.Traps))
	m.gauge("discovery_failing", "Whether discovery reports an error on this port.", truth(p.LastError != ""))
}

// A series sends metrics that share some labels.
type series struct {
	out            chan<- prometheus.Metric
	descs          map[descKey]*prometheus.Desc
	labels, values []string
}

func (s series) with(label, value string) series {
	s.labels, s.values = append(slices.Clip(s.labels), label), append(slices.Clip(s.values), text.Clean(value))
	return s
}

// ofDevice leaves an empty alias out, which Prometheus takes for the same.
func (s series) ofDevice(id, alias string) series {
	if alias != "" {
		s = s.with("alias", alias)
	}
	return s.with("device", id)
}

// A descKey tells a metric with an alias from the same without.
type descKey struct {
	name   string
	labels int
}

func (s series) desc(name, help string) *prometheus.Desc {
	key := descKey{name, len(s.labels)}
	if s.descs[key] == nil {
		s.descs[key] = prometheus.NewDesc(prefix+name, help, s.labels, nil)
	}
	return s.descs[key]
}

func (s series) gauge(name, help string, value float64) {
	s.out <- prometheus.MustNewConstMetric(s.desc(name, help), prometheus.GaugeValue, value, s.values...)
}

func (s series) counter(name, help string, value float64) {
	s.out <- prometheus.MustNewConstMetric(s.desc(name, help), prometheus.CounterValue, value, s.values...)
}

func (s series) latency(name, help string, io control.IO) {
	buckets := make(map[float64]uint64, initiator.LatencyBuckets)
	var count uint64
	for i, n := range io.Latency {
		if count += n; i < initiator.LatencyBuckets {
			buckets[initiator.LatencyBound(i).Seconds()] = count
		}
	}
	s.out <- prometheus.MustNewConstHistogram(s.desc(name, help), count, io.Seconds, buckets, s.values...)
}

// states sends a series for every state, so that none appears or vanishes with a change.
func states[State ~string](s series, name, help string, present State, all ...State) {
	for _, state := range all {
		s.with("state", string(state)).gauge(name, help, truth(state == present))
	}
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
