# Has one ipoibd ping RoCE hosts for Prometheus. The hosts need nothing installed.
# They must be that daemon's peers, or within its --probe-allow.
# alerts.yaml and dashboard.json expect the job's name and its target label.
scrape_configs:
  - job_name: roce
    scrape_interval: 15s
    metrics_path: /probe
    # params: {dscp: ["26"]}
    static_configs:
      - targets: [192.0.2.2, 192.0.2.3]
    relabel_configs:
      - {source_labels: [__address__], target_label: __param_target}
      - {source_labels: [__address__], target_label: target}
      - {target_label: __address__, replacement: "127.0.0.1:9791"} # the daemon that asks
