{{- define "vllm-watchdog.fullname" -}}
{{- default .Release.Name .Values.fullnameOverride | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{/* The PodMonitor and the NetworkPolicy select pods by these. */}}
{{- define "vllm-watchdog.podLabels" -}}
vllm-watchdog/workload: {{ include "vllm-watchdog.fullname" . | quote }}
{{- end }}

{{- define "vllm-watchdog.labels" -}}
app.kubernetes.io/name: vllm-watchdog
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "vllm-watchdog.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary (include "vllm-watchdog.fullname" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{- define "vllm-watchdog.tokenSecret" -}}
{{- if .Values.token.existingSecret -}}
{{ .Values.token.existingSecret }}
{{- else if or .Values.token.create (.Values.node).enabled -}}
{{ include "vllm-watchdog.fullname" . }}-watchdog
{{- end -}}
{{- end }}

{{/* Takes an image's values, and the tag to use where they give none. */}}
{{- define "vllm-watchdog.image" -}}
{{- $image := first . -}}
{{- if $image.digest }}{{ $image.repository }}@{{ $image.digest }}{{ else }}{{ $image.repository }}:{{ $image.tag | default (last .) }}{{ end -}}
{{- end }}
