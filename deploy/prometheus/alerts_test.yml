# promtool test rules alerts_test.yml
# In each case one alert fires for the host `bad`, and none at all for `good`. Counters rise by the minute.
rule_files: [alerts.yml]
tests:
  - name: "IostallLoaderStalls: a fifth of the time, against a twentieth"
    interval: 1m
    input_series:
      - {series: 'iostall_job_loader_wait_seconds_sum{instance="bad", user="u", run="7.0", rank="0"}', values: 0+12x30}
      - {series: 'iostall_job_loader_wait_seconds_sum{instance="good", user="u", run="7.0", rank="0"}', values: 0+3x30}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallLoaderStalls", instance="bad"}', value: 1}]
  - name: "IostallStorageHung: a request that stands still"
    interval: 1m
    input_series:
      - {series: 'iostall_job_hung_requests{instance="bad", user="u", run="7.0", mount="/data"}', values: 2x30}
      - {series: 'iostall_job_hung_requests{instance="good", user="u", run="7.0", mount="/data"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallStorageHung", instance="bad"}', value: 1}]
  - name: "IostallCheckpointNotFlushed: queued for 25 minutes, against 5"
    interval: 1m
    input_series:
      - {series: 'iostall_checkpoint_oldest_queued_timestamp_seconds{instance="bad", user="u", destination="/run1"}', values: 0x30}
      - {series: 'iostall_checkpoint_oldest_queued_timestamp_seconds{instance="good", user="u", destination="/run1"}', values: 1200x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallCheckpointNotFlushed", instance="bad"}', value: 1}]
  - name: "IostallLinkPaused: a few long pauses, against very many short ones"
    interval: 1m
    input_series:
      - {series: 'iostall_nic_pause_seconds_total{instance="bad", interface="eth0", direction="rx", priority="3"}', values: 0+6x30}
      - {series: 'iostall_nic_pause_seconds_total{instance="good", interface="eth0", direction="rx", priority="3"}', values: 0+0.3x30}
      - {series: 'iostall_nic_pause_frames_total{instance="bad", interface="eth0", direction="rx", priority="3"}', values: 0+60x30}
      - {series: 'iostall_nic_pause_frames_total{instance="good", interface="eth0", direction="rx", priority="3"}', values: 0+600000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallLinkPaused", instance="bad"}', value: 1}]
  - name: "IostallLinkPaused: on Slingshot"
    interval: 1m
    input_series:
      - {series: 'iostall_slingshot_pause_seconds_total{instance="bad", device="cxi0", direction="rx"}', values: 0+6x30}
      - {series: 'iostall_slingshot_pause_seconds_total{instance="good", device="cxi0", direction="rx"}', values: 0+0.3x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallLinkPaused", instance="bad"}', value: 1}]
  - name: "IostallPauseFrames: the count decides only where there is no duration"
    interval: 1m
    input_series:
      - {series: 'iostall_nic_pause_frames_total{instance="bad", interface="eth0", direction="rx", priority="3"}', values: 0+600000x30}
      - {series: 'iostall_nic_pause_frames_total{instance="good", interface="eth0", direction="rx", priority="3"}', values: 0+600000x30}
      - {series: 'iostall_nic_pause_seconds_total{instance="good", interface="eth0", direction="rx", priority="3"}', values: 0+0.3x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallPauseFrames", instance="bad"}', value: 1}]
  - name: "IostallPausesWithoutEcn: pauses without marks, against pauses with them"
    interval: 1m
    input_series:
      - {series: 'iostall_nic_pause_seconds_total{instance="bad", interface="eth0", direction="rx", priority="3"}', values: 0+1.2x30}
      - {series: 'iostall_nic_pause_seconds_total{instance="good", interface="eth0", direction="rx", priority="3"}', values: 0+1.2x30}
      - {series: 'iostall_rdma_ecn_marks_total{instance="bad", port="mlx5_0/1", interface="eth0"}', values: 0+0x30}
      - {series: 'iostall_rdma_ecn_marks_total{instance="good", port="mlx5_0/1", interface="eth0"}', values: 0+600x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallPausesWithoutEcn", instance="bad"}', value: 1}]
  - name: "IostallEcnMarks: a tenth of the packets, against a thousandth"
    interval: 1m
    input_series:
      - {series: 'iostall_rdma_marked_packets_total{instance="bad", port="mlx5_0/1", interface="eth0"}', values: 0+100000x30}
      - {series: 'iostall_rdma_marked_packets_total{instance="good", port="mlx5_0/1", interface="eth0"}', values: 0+1000x30}
      - {series: 'iostall_rdma_rx_bytes_total{instance="bad", port="mlx5_0/1", interface="eth0"}', values: 0+4096000000x30}
      - {series: 'iostall_rdma_rx_bytes_total{instance="good", port="mlx5_0/1", interface="eth0"}', values: 0+4096000000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallEcnMarks", instance="bad"}', value: 1}]
  - name: "IostallEcnMarks: by the NIC's own count"
    interval: 1m
    input_series:
      - {series: 'iostall_nic_marked_packets_total{instance="bad", interface="eth0", direction="rx", priority="3"}', values: 0+100000x30}
      - {series: 'iostall_nic_marked_packets_total{instance="good", interface="eth0", direction="rx", priority="3"}', values: 0+1000x30}
      - {series: 'iostall_nic_priority_bytes_total{instance="bad", interface="eth0", direction="rx", priority="3"}', values: 0+4096000000x30}
      - {series: 'iostall_nic_priority_bytes_total{instance="good", interface="eth0", direction="rx", priority="3"}', values: 0+4096000000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallEcnMarks", instance="bad"}', value: 1}]
  - name: "IostallQueueDrops: at the port"
    interval: 1m
    input_series:
      - {series: 'iostall_nic_discards_total{instance="bad", interface="eth0", direction="rx"}', values: 0+600x30}
      - {series: 'iostall_nic_discards_total{instance="good", interface="eth0", direction="rx"}', values: 0+6x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallQueueDrops", instance="bad"}', value: 1}]
  - name: "IostallQueueDrops: on InfiniBand"
    interval: 1m
    input_series:
      - {series: 'iostall_rdma_discards_total{instance="bad", port="mlx5_0/1"}', values: 0+600x30}
      - {series: 'iostall_rdma_discards_total{instance="good", port="mlx5_0/1"}', values: 0+6x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallQueueDrops", instance="bad"}', value: 1}]
  - name: "IostallQueueDrops: on Slingshot"
    interval: 1m
    input_series:
      - {series: 'iostall_slingshot_discards_total{instance="bad", device="cxi0", direction="rx"}', values: 0+600x30}
      - {series: 'iostall_slingshot_discards_total{instance="good", device="cxi0", direction="rx"}', values: 0+6x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallQueueDrops", instance="bad"}', value: 1}]
  - name: "IostallQueueDrops: in sending, against frames of foreign protocols"
    interval: 1m
    input_series:
      - {series: 'iostall_interface_tx_drops_total{instance="bad", interface="eth0"}', values: 0+600x30}
      - {series: 'iostall_interface_tx_drops_total{instance="good", interface="eth0"}', values: 0+0x30}
      - {series: 'iostall_interface_rx_drops_total{instance="good", interface="eth0"}', values: 0+600x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallQueueDrops", instance="bad"}', value: 1}]
  - name: "IostallMtuMismatch: the host with the smaller one"
    interval: 1m
    input_series:
      - {series: 'iostall_interface_mtu_bytes{instance="bad", interface="eth0"}', values: 1500x30}
      - {series: 'iostall_interface_mtu_bytes{instance="good", interface="eth0"}', values: 9000x30}
      - {series: 'iostall_interface_mtu_bytes{instance="bad", interface="docker0"}', values: 1500x30}
      - {series: 'iostall_interface_mtu_bytes{instance="good", interface="docker0"}', values: 1400x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallMtuMismatch", instance="bad"}', value: 1}]
  - name: "IostallOversizePackets: any at all"
    interval: 1m
    input_series:
      - {series: 'iostall_nic_oversize_packets_total{instance="bad", interface="eth0", direction="rx"}', values: 0+6x30}
      - {series: 'iostall_nic_oversize_packets_total{instance="good", interface="eth0", direction="rx"}', values: 0+0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallOversizePackets", instance="bad"}', value: 1}]
  - name: "IostallTcpRetransmits: on a busy host, against an idle one"
    interval: 1m
    input_series:
      - {series: 'iostall_tcp_retransmits_total{instance="bad"}', values: 0+3000x30}
      - {series: 'iostall_tcp_retransmits_total{instance="good"}', values: 0+3x30}
      - {series: 'iostall_tcp_out_segments_total{instance="bad"}', values: 0+60000x30}
      - {series: 'iostall_tcp_out_segments_total{instance="good"}', values: 0+60x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallTcpRetransmits", instance="bad"}', value: 1}]
  - name: "IostallRdmaRetries: ten a second"
    interval: 1m
    input_series:
      - {series: 'iostall_rdma_retries_total{instance="bad", port="mlx5_0/1", interface="eth0"}', values: 0+600x30}
      - {series: 'iostall_rdma_retries_total{instance="good", port="mlx5_0/1", interface="eth0"}', values: 0+6x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallRdmaRetries", instance="bad"}', value: 1}]
  - name: "IostallRdmaRetries: on Slingshot"
    interval: 1m
    input_series:
      - {series: 'iostall_slingshot_retries_total{instance="bad", device="cxi0", direction="rx"}', values: 0+600x30}
      - {series: 'iostall_slingshot_retries_total{instance="good", device="cxi0", direction="rx"}', values: 0+6x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallRdmaRetries", instance="bad"}', value: 1}]
  - name: "IostallDiskAwait: 5 ms on flash, against 0.2 ms, and 5 ms on a spinning disk"
    interval: 1m
    input_series:
      - {series: 'iostall_disk_read_seconds_total{instance="bad", device="nvme0n1", medium="flash"}', values: 0+30x30}
      - {series: 'iostall_disk_read_seconds_total{instance="good", device="nvme0n1", medium="flash"}', values: 0+1.2x30}
      - {series: 'iostall_disk_reads_total{instance="bad", device="nvme0n1", medium="flash"}', values: 0+6000x30}
      - {series: 'iostall_disk_reads_total{instance="good", device="nvme0n1", medium="flash"}', values: 0+6000x30}
      - {series: 'iostall_disk_read_seconds_total{instance="good", device="sda", medium="rotational"}', values: 0+30x30}
      - {series: 'iostall_disk_reads_total{instance="good", device="sda", medium="rotational"}', values: 0+6000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallDiskAwait", instance="bad"}', value: 1}]
  - name: "IostallNvmePathDown: one path"
    interval: 1m
    input_series:
      - {series: 'iostall_nvme_paths_down{instance="bad", device="nvme0n1"}', values: 1x30}
      - {series: 'iostall_nvme_paths_down{instance="good", device="nvme0n1"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallNvmePathDown", instance="bad"}', value: 1}]
  - name: "IostallNfsLatency: 100 ms, against 1 ms"
    interval: 1m
    input_series:
      - {series: 'iostall_nfs_round_trip_seconds_total{instance="bad", mount="/data", operation="read"}', values: 0+600x30}
      - {series: 'iostall_nfs_round_trip_seconds_total{instance="good", mount="/data", operation="read"}', values: 0+6x30}
      - {series: 'iostall_nfs_operations_total{instance="bad", mount="/data", operation="read"}', values: 0+6000x30}
      - {series: 'iostall_nfs_operations_total{instance="good", mount="/data", operation="read"}', values: 0+6000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallNfsLatency", instance="bad"}', value: 1}]
  - name: "IostallNfsQueueing: 100 ms, against 1 ms"
    interval: 1m
    input_series:
      - {series: 'iostall_nfs_queue_seconds_total{instance="bad", mount="/data", operation="read"}', values: 0+600x30}
      - {series: 'iostall_nfs_queue_seconds_total{instance="good", mount="/data", operation="read"}', values: 0+6x30}
      - {series: 'iostall_nfs_operations_total{instance="bad", mount="/data", operation="read"}', values: 0+6000x30}
      - {series: 'iostall_nfs_operations_total{instance="good", mount="/data", operation="read"}', values: 0+6000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallNfsQueueing", instance="bad"}', value: 1}]
  - name: "IostallNfsRetransmits: a twentieth, against none"
    interval: 1m
    input_series:
      - {series: 'iostall_nfs_transmissions_total{instance="bad", mount="/data", operation="read"}', values: 0+6300x30}
      - {series: 'iostall_nfs_transmissions_total{instance="good", mount="/data", operation="read"}', values: 0+6000x30}
      - {series: 'iostall_nfs_operations_total{instance="bad", mount="/data", operation="read"}', values: 0+6000x30}
      - {series: 'iostall_nfs_operations_total{instance="good", mount="/data", operation="read"}', values: 0+6000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallNfsRetransmits", instance="bad"}', value: 1}]
  - name: "IostallLustreLatency: 200 ms, against 10 ms"
    interval: 1m
    input_series:
      - {series: 'iostall_lustre_wait_seconds_total{instance="bad", filesystem="scratch", target="OST0003", operation="read"}', values: 0+1200x30}
      - {series: 'iostall_lustre_wait_seconds_total{instance="good", filesystem="scratch", target="OST0003", operation="read"}', values: 0+60x30}
      - {series: 'iostall_lustre_requests_total{instance="bad", filesystem="scratch", target="OST0003", operation="read"}', values: 0+6000x30}
      - {series: 'iostall_lustre_requests_total{instance="good", filesystem="scratch", target="OST0003", operation="read"}', values: 0+6000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallLustreLatency", instance="bad"}', value: 1}]
  - name: "IostallSourceFailed: one that fails, against one that is absent"
    interval: 1m
    input_series:
      - {series: 'iostall_source_status{instance="bad", source="nfs", status="failed"}', values: 1x30}
      - {series: 'iostall_source_status{instance="good", source="nfs", status="failed"}', values: 0x30}
      - {series: 'iostall_source_status{instance="bad", source="nfs", status="absent"}', values: 0x30}
      - {series: 'iostall_source_status{instance="good", source="nfs", status="absent"}', values: 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallSourceFailed", instance="bad"}', value: 1}]
  - name: "IostallLustreEvicted: just now, against long ago"
    interval: 1m
    input_series:
      - {series: 'iostall_lustre_target_evictions_total{instance="bad", target="OST0003"}', values: 0x20 1x10}
      - {series: 'iostall_lustre_target_evictions_total{instance="good", target="OST0003"}', values: 3x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="IostallLustreEvicted", instance="bad"}', value: 1}]
  - name: "IostallCheckpointOld: of a job that trains, against a fresh one, a finished job and one just begun"
    interval: 1m
    input_series:
      - {series: 'iostall_checkpoint_durable_timestamp_seconds{instance="bad", user="u"}', values: 0x180}
      - {series: 'iostall_job_steps_total{instance="bad", user="u"}', values: 0+60x180}
      - {series: 'iostall_checkpoint_durable_timestamp_seconds{instance="good", user="fresh"}', values: 0+60x180}
      - {series: 'iostall_job_steps_total{instance="good", user="fresh"}', values: 0+60x180}
      - {series: 'iostall_checkpoint_durable_timestamp_seconds{instance="good", user="finished"}', values: 0x180}
      - {series: 'iostall_job_steps_total{instance="good", user="finished"}', values: 0+60x30}
      - {series: 'iostall_checkpoint_durable_timestamp_seconds{instance="good", user="begun"}', values: 0x180}
      - {series: 'iostall_job_steps_total{instance="good", user="begun"}', values: _x150 0+60x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 3h
        exp_samples: [{labels: '{alertname="IostallCheckpointOld", instance="bad"}', value: 1}]
    alert_rule_test:
      - alertname: IostallCheckpointOld
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, user: u}
            exp_annotations:
              summary: The newest durable checkpoint of u on bad is 3h 0m 0s old
              description: A failure now would lose that much training.
