# The part of a Prometheus configuration that concerns iostall.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: iostall
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9747"] # one for each node
