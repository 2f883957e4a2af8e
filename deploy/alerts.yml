# Prometheus alert rules for srpd. They expect its scrape job to be named "srpd".
groups:
  - name: srpd
    rules:
      - alert: SrpdDown
        expr: up{job="srpd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "srpd on {{ $labels.instance }} does not answer; I/O on its devices may be waiting."

      - alert: SrpdDeviceHolding
        expr: srpd_device_state{state="holding"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "I/O on {{ or $labels.alias $labels.device }} is waiting for its target, and will fail when the hold time ends."

      - alert: SrpdDeviceFailing
        expr: srpd_device_state{state="failing"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.alias $labels.device }} has been unreachable past its hold time and fails I/O."

      - alert: SrpdWritesLost
        expr: srpd_device_writes_lost == 1
        labels: {severity: critical}
        annotations:
          summary: "Acknowledged writes to {{ or $labels.alias $labels.device }} may be lost, and its flushes fail; srpd list shows why."

      - alert: SrpdDevicePreempted
        expr: srpd_device_state{state="preempted"} == 1
        labels: {severity: critical}
        annotations:
          summary: "This host's key was removed from {{ or $labels.alias $labels.device }}, so its writes fail."

      - alert: SrpdDeviceKeptOut
        expr: srpd_device_kept_out * on (instance, device) group_left (holder, type) srpd_device_reservation_info == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.type }} reservation of {{ or $labels.holder \"all registrants\" }} keeps this host from writing {{ or $labels.alias $labels.device }}."

      - alert: SrpdStateFailing
        expr: srpd_state_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "srpd on {{ $labels.instance }} cannot write its state folder; srpd list shows why."

      - alert: SrpdConfigRefused
        expr: srpd_config_refused == 1
        labels: {severity: warning}
        annotations:
          summary: "srpd on {{ $labels.instance }} has refused its config, and runs on the last good one; srpd list shows why."

      - alert: SrpdConfigMatchesNothing
        expr: srpd_config_unmatched_luns > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A [[lun]] on {{ $labels.instance }} matches nothing, so its settings do not apply; srpd list shows which."

      - alert: SrpdDeviceErrors
        expr: sum without (op) (increase(srpd_device_errors_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Requests to {{ or $labels.alias $labels.device }} have failed."

      - alert: SrpdDeviceDegraded
        # Not the state "degraded", which a path that was taken down on purpose also causes.
        expr: srpd_device_paths_lost > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.alias $labels.device }} has lost a path."

      - alert: SrpdDeviceSlow
        expr: |
          histogram_quantile(0.99, sum without (op) (rate(srpd_device_request_duration_seconds_bucket{op=~"read|write"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of reads and writes on {{ or $labels.alias $labels.device }} take more than a second."

      - alert: SrpdDeviceStuck
        expr: srpd_device_oldest_command_seconds > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.alias $labels.device }} has left a command unanswered for over 10 s."

      - alert: SrpdLUNUnconfirmed
        expr: srpd_path_unconfirmed_luns > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A LUN on {{ $labels.path }} has the name of another, and is not used; srpd list shows what to type."

      - alert: SrpdPathDown
        # Summed, so that a change from one state to the other does not restart the wait.
        expr: sum without (state) (srpd_path_state{state=~"connecting|reconnecting"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Path {{ $labels.path }} cannot log in; srpd list shows why."

      - alert: SrpdPathFlapping
        expr: increase(srpd_path_reconnects_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Path {{ $labels.path }} keeps losing its connection."

      - alert: SrpdTargetHasNoLUNs
        expr: srpd_target_state{state="no-luns"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Target {{ $labels.target }} admits this host but offers it no LUN."

      - alert: SrpdDiscoveryFailing
        # A spare port with no cable is not a fault.
        expr: srpd_discovery_failing == 1 and srpd_port_active == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Discovery fails on {{ $labels.port }}; srpd list shows why."
