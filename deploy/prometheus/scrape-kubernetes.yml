# For a Prometheus without the operator. With it, use the chart's PodMonitor.
scrape_configs:
  - job_name: ckptsync
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: ckptsync/run}
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: ckptsync}
      # Nothing listens while `resume` downloads, and that is no outage.
      - {action: keep, source_labels: [__meta_kubernetes_pod_phase], regex: Running}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_label_ckptsync_run], target_label: run}
