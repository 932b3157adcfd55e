{{- if and (or .Values.token.create (.Values.node).enabled) (not .Values.token.existingSecret) }}
{{- $name := include "vllm-watchdog.tokenSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "vllm-watchdog.labels" . | nindent 4 }}
data:
  {{- /* An upgrade keeps the token. */}}
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 48 | b64enc) }}
{{- end }}
