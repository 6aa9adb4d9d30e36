# promtool test rules rules.test.yml
rule_files: [rules.yml]
tests:
  - name: a sound pipeline is quiet, also while it starts and while a partition moves
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="0"}', values: 0 0 120+60x38}
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="1"}', values: 0+60x10 stale}
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="b",partition="1"}', values: _x11 600+60x29}
      - {series: 'gpuvigil_nodes_reporting{job="w"}', values: 0 0 5x38}
      - {series: 'gpuvigil_checkpoint_age_seconds{job="w"}', values: 59x40}
      - {series: 'gpuvigil_dead_letters_total{job="w"}', values: 3x40}
      - {series: 'gpuvigil_spool_records{job="c"}', values: 1x10 200 1x29}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 13m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: []
  - name: the heartbeat of one partition stops
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="0"}', values: 0+60x40}
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="1"}', values: 0+60x10 600x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="GpuvigilHeartbeatStopped"}', value: 1}]
  - name: all workers die
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="0"}', values: 0+60x10 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples: []
      - expr: *firing
        eval_time: 14m
        exp_samples: [{labels: '{alertname="GpuvigilHeartbeatAbsent"}', value: 1}]
  - name: no node reports
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="0"}', values: 0+60x40}
      - {series: 'gpuvigil_nodes_reporting{job="w"}', values: 5x5 0x35}
    promql_expr_test:
      - expr: *firing
        eval_time: 19m
        exp_samples: []
      - expr: *firing
        eval_time: 22m
        exp_samples: [{labels: '{alertname="GpuvigilNoTelemetry"}', value: 1}]
  - name: checkpoints stop
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="0"}', values: 0+60x40}
      - {series: 'gpuvigil_checkpoint_age_seconds{job="w"}', values: 0+60x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 22m
        exp_samples: [{labels: '{alertname="GpuvigilCheckpointOverdue"}', value: 1}]
  - name: a record is set aside
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="0"}', values: 0+60x40}
      - {series: 'gpuvigil_dead_letters_total{job="w"}', values: 0x5 1x35}
    promql_expr_test:
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="GpuvigilDeadLetters"}', value: 1}]
      - expr: *firing
        eval_time: 30m
        exp_samples: []
  - name: a collector is cut off until its spool is full
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",instance="a",partition="0"}', values: 0+60x40}
      - {series: 'gpuvigil_spool_records{job="c"}', values: 0+60x40}
      - {series: 'gpuvigil_spool_dropped_total{job="c"}', values: 0x20 60+60x19}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="GpuvigilCollectorsCutOff"}', value: 1}]
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="GpuvigilCollectorsCutOff"}', value: 1}, {labels: '{alertname="GpuvigilTelemetryLost"}', value: 1}]
  - name: a receiver is down, and the cap is reached
    interval: 1m
    input_series:
      - {series: 'gpuvigil_heartbeat_timestamp_seconds{job="w",partition="0"}', values: 0+60x40}
      - {series: 'gpuvigil_notify_leader{job="n",instance="a"}', values: 1x40}
      - {series: 'gpuvigil_receiver_up{job="n",instance="a",receiver="r"}', values: 1 0x39}
      - {series: 'gpuvigil_nodes_over_cap{job="n"}', values: 0x5 3x35}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="GpuvigilReceiverDown"}', value: 1}
          - {labels: '{alertname="GpuvigilActionCapReached"}', value: 1}
