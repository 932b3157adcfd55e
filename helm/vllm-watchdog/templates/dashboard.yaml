{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vllm-watchdog.fullname" . }}-dashboard
  labels: {{- mergeOverwrite (include "vllm-watchdog.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  vllm-watchdog.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
