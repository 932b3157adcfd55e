{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "vllm-watchdog.fullname" . }}-watchdog
  labels: {{- mergeOverwrite (include "vllm-watchdog.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "vllm-watchdog.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: watchdog
      interval: {{ .Values.podMonitor.interval }}
      {{- if and .Values.podMonitor.sendToken (include "vllm-watchdog.tokenSecret" .) }}
      authorization:
        credentials: {name: {{ include "vllm-watchdog.tokenSecret" . | quote }}, key: token}
      {{- end }}
      {{- if (.Values.node).enabled }}
      # Each series names the pod that it is about, which is not the one that is scraped.
      honorLabels: true
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: workload, replacement: {{ include "vllm-watchdog.fullname" . | quote }}}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
