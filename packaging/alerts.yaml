# Alert rules for Prometheus. The first expects the scrape job to be named ipoibd.
groups:
  - name: ipoibd
    rules:
      - alert: IpoibdDown
        expr: up{job="ipoibd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ipoibd on {{ $labels.instance }} does not answer. See its log."

      - alert: IpoibdRestarting
        expr: changes(process_start_time_seconds[30m]) > 3 and on (job, instance) ipoibd_build_info
        labels: {severity: warning}
        annotations:
          summary: "ipoibd on {{ $labels.instance }} keeps restarting. See its log."

      - alert: IpoibdInterfaceNotActive
        expr: ipoibd_state_id != 4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is down or has no underlay address."

      # A peer that was merely discovered may be silent for as long as it likes.
      - alert: IpoibdPeerDown
        expr: ipoibd_peer_up == 0 and ipoibd_peer_listed == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} does not hear from {{ $labels.peer }}."

      - alert: IpoibdDuplicateAddress
        expr: ipoibd_duplicate_addresses > 0
        labels: {severity: critical}
        annotations:
          summary: "Another host claims an address of {{ $labels.device }} on {{ $labels.instance }}."

      - alert: IpoibdPacketLoss
        expr: |
          rate(ipoibd_retransmitted_packets_total[5m]) / rate(ipoibd_port_packets_transmitted_total[5m]) > 0.02
          and rate(ipoibd_port_packets_transmitted_total[5m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} resends {{ $value | humanizePercentage }} of its packets."

      - alert: IpoibdCorruptPackets
        expr: rate(ipoibd_rx_icrc_encapsulated_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} gets packets with a wrong ICRC. Look for NAT, masquerading or a faulty NIC."

      - alert: IpoibdKeyMismatch
        expr: rate(ipoibd_dropped_packets_total{reason=~"pkey_violation|qkey_violation"}[5m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} refuses packets for {{ $labels.reason }}."

      - alert: IpoibdOverloaded
        expr: rate(ipoibd_dropped_packets_total{reason=~"socket_full|no_buffer|table_full|cm_limit"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} drops packets for {{ $labels.reason }}."
