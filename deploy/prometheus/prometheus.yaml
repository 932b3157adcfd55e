# For hosts outside Kubernetes. There, the chart's PodMonitor does this.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: vllm-watchdog
    # A node agent's series say themselves which pod and workload they are about.
    honor_labels: true
    static_configs:
      - targets: ["127.0.0.1:20411"]
        labels: {workload: vllm}
