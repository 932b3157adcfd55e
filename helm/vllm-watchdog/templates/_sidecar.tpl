{{/* Fields of the pod's spec. */}}
{{- define "vllm-watchdog.podSpec" -}}
shareProcessNamespace: true
serviceAccountName: {{ include "vllm-watchdog.serviceAccountName" . | quote }}
automountServiceAccountToken: false
{{- end }}

{{/* In the restricted profile vLLM's container needs this too: tracing takes the same user and group. */}}
{{- define "vllm-watchdog.restrictedContext" -}}
runAsNonRoot: true
runAsUser: {{ int64 .Values.watchdog.runAsUser }}
runAsGroup: {{ int64 .Values.watchdog.runAsGroup }}
allowPrivilegeEscalation: false
seccompProfile: {type: RuntimeDefault}
capabilities:
  drop: [ALL]
{{- end }}

{{/* An item of initContainers. It has no liveness probe: a restarting sidecar makes the pod unready. */}}
{{- define "vllm-watchdog.sidecar" -}}
{{- $watchdog := .Values.watchdog -}}
{{- $recovery := .Values.recovery -}}
- name: vllm-watchdog
  image: "{{ $watchdog.image.repository }}:{{ $watchdog.image.tag | default .Chart.AppVersion }}"
  imagePullPolicy: {{ $watchdog.image.pullPolicy }}
  restartPolicy: Always
  args:
    - watch
    - "--listen={{ $watchdog.host }}:{{ $watchdog.port }}"
    - --stall-after={{ $watchdog.stallAfter }}
    - --startup-stall-after={{ $watchdog.startupStallAfter }}
    {{- if .Values.kubernetesApi }}
    - --pod=$(POD_NAME)
    - --container={{ $watchdog.container }}
    {{- end }}
    {{- if include "vllm-watchdog.tokenSecret" . }}
    - --token-file=/etc/vllm-watchdog/token/token
    {{- end }}
    {{- with $watchdog.onIncident }}
    - {{ printf "--on-incident=%s" . | quote }}
    {{- end }}
    {{- if $watchdog.readiness }}
    - --ready-file=/tmp/stuck
    {{- end }}
    {{- if $recovery.restartAfter }}
    - --restart-after={{ $recovery.restartAfter }}
    - --max-restarts-per-hour={{ $recovery.maxPerHour }}
    - --hold-file=/etc/vllm-watchdog/hold/hold
    {{- if $recovery.dryRun }}
    - --restart-dry-run
    {{- end }}
    {{- if $recovery.duringStartup }}
    - --restart-during-startup
    {{- end }}
    {{- end }}
    {{- range $watchdog.args }}
    - {{ quote . }}
    {{- end }}
  env:
    - name: POD_NAME
      valueFrom: {fieldRef: {fieldPath: metadata.name}}
    {{- with $watchdog.env }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  ports:
    - {name: watchdog, containerPort: {{ $watchdog.port }}}
  {{- if $watchdog.readiness }}
  readinessProbe:
    exec:
      command:
        - sh
        - -c
        - |
          read -r until kind 2>/dev/null </tmp/stuck || exit 0
          [ "$(date +%s)" -lt "$until" ] 2>/dev/null || exit 0
          echo "vLLM is stuck: $kind"
          exit 1
    periodSeconds: 3
    timeoutSeconds: 10
    failureThreshold: 2
  {{- end }}
  resources: {{- toYaml $watchdog.resources | nindent 4 }}
  securityContext:
    readOnlyRootFilesystem: true
    {{- if eq $watchdog.profile "restricted" }}
    {{- include "vllm-watchdog.restrictedContext" . | nindent 4 }}
    {{- else }}
    runAsNonRoot: false
    runAsUser: 0
    allowPrivilegeEscalation: false
    seccompProfile: {type: RuntimeDefault}
    capabilities:
      drop: [ALL]
      add: [SYS_PTRACE, DAC_READ_SEARCH{{ if and $recovery.restartAfter (not $recovery.dryRun) }}, KILL{{ end }}]
    {{- end }}
  volumeMounts:
    - name: watchdog-evidence
      mountPath: /var/lib/vllm-watchdog
      {{- if .Values.evidence.claim }}
      subPathExpr: $(POD_NAME)
      {{- end }}
    - {name: watchdog-tmp, mountPath: /tmp}
    {{- if .Values.kubernetesApi }}
    - {name: watchdog-api, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    {{- end }}
    {{- if include "vllm-watchdog.tokenSecret" . }}
    - {name: watchdog-token, mountPath: /etc/vllm-watchdog/token, readOnly: true}
    {{- end }}
    {{- if $recovery.restartAfter }}
    - {name: watchdog-hold, mountPath: /etc/vllm-watchdog/hold, readOnly: true}
    {{- end }}
    {{- with $watchdog.volumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* Items of volumes. No emptyDir has a size limit: passing one would evict vLLM too. */}}
{{- define "vllm-watchdog.volumes" -}}
- name: watchdog-evidence
  {{- with .Values.evidence.claim }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
- name: watchdog-tmp
  emptyDir: {}
{{- if .Values.kubernetesApi }}
- name: watchdog-api
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap:
          name: kube-root-ca.crt
          items: [{key: ca.crt, path: ca.crt}]
      - downwardAPI:
          items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- end }}
{{- with include "vllm-watchdog.tokenSecret" . }}
- name: watchdog-token
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- if .Values.recovery.restartAfter }}
- name: watchdog-hold
  configMap: {name: vllm-watchdog-hold, optional: true}
{{- end }}
{{- end }}
