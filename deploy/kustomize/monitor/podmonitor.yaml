apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: vllm-watchdog}
spec:
  selector:
    matchLabels: {vllm-watchdog/sidecar: "true"}
  podMetricsEndpoints:
    - port: watchdog
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
