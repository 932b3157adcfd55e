{{- if and .Values.vllm.enabled (not (.Values.node).enabled) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "vllm-watchdog.fullname" . | quote }}
  labels: {{- include "vllm-watchdog.labels" . | nindent 4 }}
spec:
  selector: {{- include "vllm-watchdog.podLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.vllm.port }}, targetPort: http}
{{- end }}
