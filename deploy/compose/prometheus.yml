global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: ckptsync
    static_configs:
      - targets: ["ckptsync:9753"]
        labels: {run: toy}
