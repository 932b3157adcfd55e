{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "vllm-watchdog.fullname" . }}-watchdog
  labels: {{- include "vllm-watchdog.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "vllm-watchdog.podLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if not (.Values.node).enabled }}
    - ports: [{port: {{ .Values.vllm.port }}}]
    {{- end }}
    # The pods of one server talk to each other on ports of their own choosing.
    - from:
        - podSelector:
            matchLabels: {{- include "vllm-watchdog.podLabels" . | nindent 14 }}
    {{- /* An empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.watchdogFrom }}
    - ports: [{port: {{ $.Values.watchdog.port }}}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
