# Alerts on the metrics of `iostall watch --listen`. The thresholds are starting points: see docs/deployment.md.
groups:
  - name: iostall-jobs
    rules:
      - alert: IostallLoaderStalls
        expr: max by (instance, user, run) (rate(iostall_job_loader_wait_seconds_sum[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} on {{ $labels.instance }} waits for its loader {{ $value | humanizePercentage }} of the time"
          description: "`iostall report` on the job's recording says whether storage is to blame."
      - alert: IostallStorageHung
        expr: iostall_job_hung_requests > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Requests of run {{ $labels.run }} hang on {{ $labels.mount }} of {{ $labels.instance }}"
          description: "The storage or its path has stopped answering. Killing the job may not free them."
      - alert: IostallCheckpointOld
        # Only while that user trains here, since a finished run's last checkpoint grows old harmlessly. A job that has
        # just started is not blamed for an earlier one's.
        expr: |
          time() - max by (instance, user) (iostall_checkpoint_durable_timestamp_seconds) > 7200
            and on (instance, user) (iostall_job_steps_total and iostall_job_steps_total offset 2h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The newest durable checkpoint of {{ $labels.user }} on {{ $labels.instance }} is {{ $value | humanizeDuration }} old"
          description: "A failure now would lose that much training."
      - alert: IostallCheckpointNotFlushed
        expr: time() - iostall_checkpoint_oldest_queued_timestamp_seconds > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A checkpoint for {{ $labels.destination }} has been only on {{ $labels.instance }} for {{ $value | humanizeDuration }}"
          description: "It dies with the node. `iostall checkpoint status` says why, and `iostall checkpoint drain` flushes it."

  - name: iostall-fabric
    rules:
      - alert: IostallLinkPaused
        # By duration: a few long pauses stop a link, and many short ones need not.
        expr: |
          rate(iostall_nic_pause_seconds_total[5m]) > 0.05
            or rate(iostall_slingshot_pause_seconds_total[5m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} of {{ $labels.instance }} is paused {{ $value | humanizePercentage }} of the time"
          description: "With direction rx the network stops this host, and with tx this host stops the network."
      - alert: IostallPauseFrames
        # By count, only where the driver does not time its pauses.
        expr: rate(iostall_nic_pause_frames_total[5m]) > 1000 unless iostall_nic_pause_seconds_total
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} of {{ $labels.instance }} has {{ $value | humanize }} pause frames a second"
          description: "The switch's port may know for how long."
      - alert: IostallPausesWithoutEcn
        expr: |
          max by (instance, interface) (rate(iostall_nic_pause_seconds_total{direction="rx"}[5m])) > 0.01
            and on (instance, interface) rate(iostall_rdma_ecn_marks_total[5m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} of {{ $labels.instance }} is paused, and nothing is marked"
          description: "ECN should slow the senders before PFC stops the link. Compare the switch's thresholds for the two."
      - alert: IostallEcnMarks
        # Some marks are congestion control at work. The share assumes packets of 4,096 bytes.
        expr: |
          4096 * rate(iostall_rdma_marked_packets_total[5m]) / (rate(iostall_rdma_rx_bytes_total[5m]) > 1e6) > 0.05
            or 4096 * rate(iostall_nic_marked_packets_total[5m]) / (rate(iostall_nic_priority_bytes_total[5m]) > 1e6) > 0.05
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "About {{ $value | humanizePercentage }} of the packets to {{ $labels.interface }} of {{ $labels.instance }} are marked"
          description: "A queue on the way here stays full."
      - alert: IostallQueueDrops
        # Not interface_rx_drops, which also counts frames of protocols that the host does not speak.
        expr: |
          rate(iostall_nic_discards_total[5m]) > 1
            or rate(iostall_rdma_discards_total[5m]) > 1
            or rate(iostall_slingshot_discards_total[5m]) > 1
            or rate(iostall_interface_tx_drops_total[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.interface $labels.port }} of {{ $labels.instance }} drops {{ $value | humanize }} packets a second"
          description: "A buffer overflows. On a lossless class, check that PFC is on for its priority at both ends."
      - alert: IostallMtuMismatch
        # It takes interfaces of one name in one scrape job to be on one network.
        expr: |
          iostall_interface_mtu_bytes{interface=~"(eth|en|ib|bond|hsn).*"}
            < on (job, interface) group_left max by (job, interface) (iostall_interface_mtu_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} of {{ $labels.instance }} has an MTU of {{ $value }}, and others have more"
          description: "Large packets to it may vanish while small ones arrive."
      - alert: IostallOversizePackets
        expr: rate(iostall_nic_oversize_packets_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} of {{ $labels.instance }} gets packets longer than its MTU"
          description: "A peer or a switch has a larger MTU."
      - alert: IostallTcpRetransmits
        expr: rate(iostall_tcp_retransmits_total[5m]) / (rate(iostall_tcp_out_segments_total[5m]) > 100) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sends {{ $value | humanizePercentage }} of its TCP segments again"
          description: "The path loses packets."
      - alert: IostallRdmaRetries
        expr: rate(iostall_rdma_retries_total[5m]) > 1 or rate(iostall_slingshot_retries_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.port $labels.device }} of {{ $labels.instance }} retries {{ $value | humanize }} times a second"
          description: "The fabric loses or reorders packets."

  - name: iostall-storage
    rules:
      - alert: IostallDiskAwait
        expr: |
          rate(iostall_disk_read_seconds_total{medium="flash", device!~"(loop|nbd|rbd).*"}[5m])
            / (rate(iostall_disk_reads_total[5m]) > 10) > 0.002
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Reads of {{ $labels.device }} on {{ $labels.instance }} take {{ $value | humanizeDuration }}"
          description: "That is slow for flash, unless the requests are large or the queue is deep on purpose."
      - alert: IostallNvmePathDown
        expr: iostall_nvme_paths_down > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A path to {{ $labels.device }} of {{ $labels.instance }} is down"
          description: "`nvme list-subsys` shows which."
      - alert: IostallNfsLatency
        expr: |
          rate(iostall_nfs_round_trip_seconds_total{operation=~"read|write|open|getattr|lookup|access"}[5m])
            / (rate(iostall_nfs_operations_total[5m]) > 1) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "NFS {{ $labels.operation }} on {{ $labels.mount }} of {{ $labels.instance }} takes {{ $value | humanizeDuration }}"
          description: "That time passes on the network or at the server."
      - alert: IostallNfsQueueing
        # Not writes, which queue whenever the page cache is flushed.
        expr: |
          rate(iostall_nfs_queue_seconds_total{operation=~"read|open|getattr|lookup|access"}[5m])
            / (rate(iostall_nfs_operations_total[5m]) > 1) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "NFS {{ $labels.operation }} on {{ $labels.mount }} queues in {{ $labels.instance }} for {{ $value | humanizeDuration }}"
          description: "The client lacks slots or connections. See nconnect and max_session_slots."
      - alert: IostallNfsRetransmits
        expr: |
          sum by (instance, mount) (rate(iostall_nfs_transmissions_total[5m]))
            / (sum by (instance, mount) (rate(iostall_nfs_operations_total[5m])) > 0) - 1 > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sends {{ $value | humanizePercentage }} of its calls to {{ $labels.mount }} again"
          description: "The server does not answer in time, or connections break."
      - alert: IostallLustreLatency
        expr: rate(iostall_lustre_wait_seconds_total[5m]) / (rate(iostall_lustre_requests_total[5m]) > 1) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.filesystem }}-{{ $labels.target }} takes {{ $value | humanizeDuration }} for {{ $labels.operation }} RPCs of {{ $labels.instance }}"
          description: "If many hosts say so of one target, it is that target. If one says so of all, it is that host's path."
      - alert: IostallLustreEvicted
        expr: increase(iostall_lustre_target_evictions_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.filesystem }}-{{ $labels.target }} has evicted {{ $labels.instance }}"
          description: "Writes that were still cached may be lost. Verify the checkpoints of that time."
      - alert: IostallSourceFailed
        expr: iostall_source_status{status="failed"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read its {{ $labels.source }} counters"
          description: "Alerts on them are silent meanwhile. `iostall watch` on the node shows the reason."
