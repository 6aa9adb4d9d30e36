# These fire when gpuvigil itself is in trouble, since its silence would otherwise pass for a healthy fleet.
groups:
  - name: gpuvigil
    rules:
      - alert: GpuvigilHeartbeatStopped
        expr: time() - min by (job) (max by (job, partition) (gpuvigil_heartbeat_timestamp_seconds)) > 180
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: gpuvigil's heartbeat has stopped, so GPU faults may go unreported. Check Kafka and the workers.
      - alert: GpuvigilHeartbeatAbsent
        expr: absent(gpuvigil_heartbeat_timestamp_seconds)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No gpuvigil worker is at work, so GPU faults go unreported. Start `gpuvigil process`.
      - alert: GpuvigilNoTelemetry
        expr: sum by (job) (gpuvigil_nodes_reporting) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: gpuvigil runs, but no node reports to it. Check the collectors.
      - alert: GpuvigilCheckpointOverdue
        expr: max by (job) (gpuvigil_checkpoint_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A gpuvigil worker has not saved its state for 15 minutes. Check its log.
      - alert: GpuvigilDeadLetters
        expr: sum by (job) (increase(gpuvigil_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: gpuvigil has set records aside. The dead letters topic gives the reasons.
      - alert: GpuvigilTelemetryLost
        expr: >
          sum by (job) (increase(gpuvigil_spool_dropped_total[15m])) > 0
          or sum by (job) (increase(gpuvigil_records_expired_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Telemetry was lost, from a full spool or to Kafka's retention.
      - alert: GpuvigilCollectorsCutOff
        expr: count by (job) (min_over_time(gpuvigil_spool_records[5m]) > 60)
        labels: {severity: warning}
        annotations:
          summary: "Collectors that cannot reach Kafka: {{ $value }}."
      - alert: GpuvigilReceiverDown
        expr: gpuvigil_receiver_up == 0 and on (job, instance) gpuvigil_notify_leader == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "gpuvigil cannot deliver to {{ $labels.receiver }}. Its alerts wait in Kafka."
      - alert: GpuvigilActionCapReached
        expr: gpuvigil_nodes_over_cap > 0
        labels: {severity: critical}
        annotations:
          summary: "Faulty nodes that the cap on actions has left in service: {{ $value }}."
      - alert: GpuvigilConfigRefused
        expr: gpuvigil_config_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on an older config, since its file has a mistake. See its log."
