# Run with: promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a daemon that does not answer
    interval: 1m
    input_series:
      - {series: 'up{job="srpd",instance="h"}', values: '1 1 0x5'}
      - {series: 'up{job="other",instance="h"}', values: '0x7'}
    alert_rule_test:
      - {alertname: SrpdDown, eval_time: 2m, exp_alerts: []}
      - alertname: SrpdDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: srpd, instance: h}
            exp_annotations: {summary: "srpd on h does not answer; I/O on its devices may be waiting."}

  - name: a short hold passes, and a long one does not
    interval: 1m
    input_series:
      - {series: 'srpd_device_state{device="d",state="holding"}', values: '0 1 0 1 1'}
    alert_rule_test:
      - {alertname: SrpdDeviceHolding, eval_time: 1m, exp_alerts: []}
      - alertname: SrpdDeviceHolding
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, device: d, state: holding}
            exp_annotations: {summary: "I/O on d is waiting for its target, and will fail when the hold time ends."}

  - name: a hold that has ended
    interval: 1m
    input_series:
      - {series: 'srpd_device_state{device="d",state="failing"}', values: '0 0 1'}
    alert_rule_test:
      - {alertname: SrpdDeviceFailing, eval_time: 1m, exp_alerts: []}
      - alertname: SrpdDeviceFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, device: d, state: failing}
            exp_annotations: {summary: "d has been unreachable past its hold time and fails I/O."}

  - name: a loss, until it is acknowledged
    interval: 1m
    input_series:
      - {series: 'srpd_device_writes_lost{device="d"}', values: '0 1 1 0'}
    alert_rule_test:
      - alertname: SrpdWritesLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, device: d}
            exp_annotations: {summary: "Acknowledged writes to d may be lost, and its flushes fail; srpd list shows why."}
      - {alertname: SrpdWritesLost, eval_time: 3m, exp_alerts: []}

  - name: a state folder that stays full
    interval: 1m
    input_series:
      - {series: 'srpd_state_failing{instance="h"}', values: '0 1x6'}
    alert_rule_test:
      - {alertname: SrpdStateFailing, eval_time: 5m, exp_alerts: []}
      - alertname: SrpdStateFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h}
            exp_annotations: {summary: "srpd on h cannot write its state folder; srpd list shows why."}

  - name: new errors, not old ones
    interval: 1m
    input_series:
      - {series: 'srpd_device_errors_total{device="d",op="read"}', values: '3x6 4'}
      - {series: 'srpd_device_errors_total{device="d",op="write"}', values: '0x6 1'}
    alert_rule_test:
      - {alertname: SrpdDeviceErrors, eval_time: 6m, exp_alerts: []}
      - alertname: SrpdDeviceErrors
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, device: d}
            exp_annotations: {summary: "Requests to d have failed."}

  - name: lost redundancy
    interval: 1m
    input_series:
      - {series: 'srpd_device_paths_lost{alias="db",device="d"}', values: '1x6'}
      # A path of this one was taken down on purpose.
      - {series: 'srpd_device_paths_lost{device="e"}', values: '0x6'}
      - {series: 'srpd_device_state{device="e",state="degraded"}', values: '1x6'}
    alert_rule_test:
      - {alertname: SrpdDeviceDegraded, eval_time: 4m, exp_alerts: []}
      - alertname: SrpdDeviceDegraded
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, device: d, alias: db}
            exp_annotations: {summary: "db has lost a path."}

  - name: a LUN that hangs, and one that waits for the operator
    interval: 1m
    input_series:
      - {series: 'srpd_device_oldest_command_seconds{device="d"}', values: '1 15'}
      - {series: 'srpd_path_unconfirmed_luns{path="a/2"}', values: '1x11'}
    alert_rule_test:
      - {alertname: SrpdDeviceStuck, eval_time: 0m, exp_alerts: []}
      - alertname: SrpdDeviceStuck
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, device: d}
            exp_annotations: {summary: "d has left a command unanswered for over 10 s."}
      - alertname: SrpdLUNUnconfirmed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, path: a/2}
            exp_annotations: {summary: "A LUN on a/2 has the name of another, and is not used; srpd list shows what to type."}

  - name: faults of the config
    interval: 1m
    input_series:
      - {series: 'srpd_config_refused{instance="h"}', values: '0 1'}
      - {series: 'srpd_config_unmatched_luns{instance="h"}', values: '2x11'}
    alert_rule_test:
      - {alertname: SrpdConfigRefused, eval_time: 0m, exp_alerts: []}
      - alertname: SrpdConfigRefused
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h}
            exp_annotations: {summary: "srpd on h has refused its config, and runs on the last good one; srpd list shows why."}
      - {alertname: SrpdConfigMatchesNothing, eval_time: 9m, exp_alerts: []}
      - alertname: SrpdConfigMatchesNothing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h}
            exp_annotations: {summary: "A [[lun]] on h matches nothing, so its settings do not apply; srpd list shows which."}

  - name: slow reads, but not slow flushes
    interval: 1m
    input_series:
      - {series: 'srpd_device_request_duration_seconds_bucket{device="d",op="read",le="1.048576"}', values: '0+90x20'}
      - {series: 'srpd_device_request_duration_seconds_bucket{device="d",op="read",le="2.097152"}', values: '0+100x20'}
      - {series: 'srpd_device_request_duration_seconds_bucket{device="d",op="read",le="+Inf"}', values: '0+100x20'}
      - {series: 'srpd_device_request_duration_seconds_bucket{device="e",op="flush",le="1.048576"}', values: '0+90x20'}
      - {series: 'srpd_device_request_duration_seconds_bucket{device="e",op="flush",le="2.097152"}', values: '0+100x20'}
      - {series: 'srpd_device_request_duration_seconds_bucket{device="e",op="flush",le="+Inf"}', values: '0+100x20'}
    alert_rule_test:
      - {alertname: SrpdDeviceSlow, eval_time: 5m, exp_alerts: []}
      - alertname: SrpdDeviceSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, device: d}
            exp_annotations: {summary: "Over 1% of reads and writes on d take more than a second."}

  - name: a lost path, but not one under maintenance
    interval: 1m
    input_series:
      - {series: 'srpd_path_state{path="p",state="reconnecting"}', values: '1 1 1 0x3'}
      - {series: 'srpd_path_state{path="p",state="connecting"}', values: '0 0 0 1x3'}
      - {series: 'srpd_path_state{path="q",state="disabled"}', values: '1x6'}
    alert_rule_test:
      - {alertname: SrpdPathDown, eval_time: 4m, exp_alerts: []}
      - alertname: SrpdPathDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, path: p}
            exp_annotations: {summary: "Path p cannot log in; srpd list shows why."}

  - name: many reconnects, but not one
    interval: 1m
    input_series:
      - {series: 'srpd_path_reconnects_total{path="p"}', values: '0+1x15'}
      - {series: 'srpd_path_reconnects_total{path="q"}', values: '0 1x14'}
    alert_rule_test:
      - {alertname: SrpdPathFlapping, eval_time: 2m, exp_alerts: []}
      - alertname: SrpdPathFlapping
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, path: p}
            exp_annotations: {summary: "Path p keeps losing its connection."}

  - name: a login with no LUNs
    interval: 1m
    input_series:
      - {series: 'srpd_target_state{target="t",state="no-luns"}', values: '1x6'}
    alert_rule_test:
      - {alertname: SrpdTargetHasNoLUNs, eval_time: 4m, exp_alerts: []}
      - alertname: SrpdTargetHasNoLUNs
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, target: t, state: no-luns}
            exp_annotations: {summary: "Target t admits this host but offers it no LUN."}

  - name: failing discovery, but not on a port that is down
    interval: 1m
    input_series:
      - {series: 'srpd_discovery_failing{port="a:1"}', values: '1x11'}
      - {series: 'srpd_port_active{port="a:1"}', values: '1x11'}
      - {series: 'srpd_discovery_failing{port="a:2"}', values: '1x11'}
      - {series: 'srpd_port_active{port="a:2"}', values: '0x11'}
    alert_rule_test:
      - {alertname: SrpdDiscoveryFailing, eval_time: 9m, exp_alerts: []}
      - alertname: SrpdDiscoveryFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, port: "a:1"}
            exp_annotations: {summary: "Discovery fails on a:1; srpd list shows why."}

  - name: a fenced host, and one that a reservation admits
    interval: 1m
    input_series:
      - {series: 'srpd_device_state{device="a",state="preempted"}', values: '0 1x2'}
      - {series: 'srpd_device_kept_out{device="a"}', values: '0 1x2'}
      - {series: 'srpd_device_reservation_info{device="a",holder="0xb2",type="write-exclusive"}', values: '1x3'}
      - {series: 'srpd_device_kept_out{device="b"}', values: '0x3'}
      - {series: 'srpd_device_reservation_info{device="b",holder="0xa1",type="write-exclusive"}', values: '1x3'}
    alert_rule_test:
      - {alertname: SrpdDevicePreempted, eval_time: 0m, exp_alerts: []}
      - alertname: SrpdDevicePreempted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, device: a, state: preempted}
            exp_annotations: {summary: "This host's key was removed from a, so its writes fail."}
      - {alertname: SrpdDeviceKeptOut, eval_time: 1m, exp_alerts: []}
      - alertname: SrpdDeviceKeptOut
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, device: a, holder: "0xb2", type: write-exclusive}
            exp_annotations: {summary: "A write-exclusive reservation of 0xb2 keeps this host from writing a."}
