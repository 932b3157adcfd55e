{{- if .Values.prometheusRule.enabled }}
{{- $docs := .Values.prometheusRule.docsUrl | default "docs" | trimSuffix "/" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "vllm-watchdog.fullname" . }}-watchdog
  labels: {{- mergeOverwrite (include "vllm-watchdog.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "runbook_url: docs/" (printf "runbook_url: %s/" $docs) | nindent 2 }}
{{- end }}
