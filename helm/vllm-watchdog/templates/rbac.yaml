{{- if and .Values.rbac.create .Values.kubernetesApi }}
{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) }}
{{- fail "The Role would be bound to the default service account, which other pods share. Set serviceAccount.name, or rbac.create=false." }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "vllm-watchdog.fullname" . }}-watchdog
  labels: {{- include "vllm-watchdog.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "vllm-watchdog.fullname" . }}-watchdog
  labels: {{- include "vllm-watchdog.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "vllm-watchdog.fullname" . }}-watchdog
subjects:
  - kind: ServiceAccount
    name: {{ include "vllm-watchdog.serviceAccountName" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
