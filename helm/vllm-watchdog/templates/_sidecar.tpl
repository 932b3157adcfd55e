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
  args: {{ prepend $watchdog.args "watch" | toJson }}
  {{- /* Variables, not arguments, so that `doctor`, `status` and `dump` under `kubectl exec` have them too. */}}
  env:
    - name: POD_NAME
      valueFrom: {fieldRef: {fieldPath: metadata.name}}
    - {name: VLLM_WATCHDOG_LISTEN, value: "{{ $watchdog.host }}:{{ $watchdog.port }}"}
    - {name: VLLM_WATCHDOG_STALL_AFTER, value: {{ $watchdog.stallAfter }}}
    - {name: VLLM_WATCHDOG_STARTUP_STALL_AFTER, value: {{ $watchdog.startupStallAfter }}}
    {{- if .Values.kubernetesApi }}
    - {name: VLLM_WATCHDOG_POD, value: $(POD_NAME)}
    - {name: VLLM_WATCHDOG_CONTAINER, value: {{ quote $watchdog.container }}}
    {{- end }}
    {{- if include "vllm-watchdog.tokenSecret" . }}
    - {name: VLLM_WATCHDOG_TOKEN_FILE, value: /etc/vllm-watchdog/token/token}
    {{- end }}
    {{- with $watchdog.onIncident }}
    - {name: VLLM_WATCHDOG_ON_INCIDENT, value: {{ quote . }}}
    {{- end }}
    {{- if $watchdog.readiness }}
    - {name: VLLM_WATCHDOG_READY_FILE, value: /tmp/stuck}
    {{- end }}
    {{- if $watchdog.canary }}
    - {name: VLLM_WATCHDOG_CANARY, value: "true"}
    {{- end }}
    {{- if $watchdog.nvml }}
    - {name: NVIDIA_VISIBLE_DEVICES, value: all}
    - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
    {{- end }}
    {{- if $watchdog.cudaCoreDump }}
    - {name: VLLM_WATCHDOG_CUDA_CORE_DUMP, value: "true"}
    {{- end }}
    {{- if $recovery.restartAfter }}
    - {name: VLLM_WATCHDOG_RESTART_AFTER, value: {{ $recovery.restartAfter }}}
    - {name: VLLM_WATCHDOG_RESTART_DRY_RUN, value: {{ quote $recovery.dryRun }}}
    - {name: VLLM_WATCHDOG_RESTART_DURING_STARTUP, value: {{ quote $recovery.duringStartup }}}
    - {name: VLLM_WATCHDOG_MAX_RESTARTS_PER_HOUR, value: {{ quote $recovery.maxPerHour }}}
    - {name: VLLM_WATCHDOG_HOLD_FILE, value: /etc/vllm-watchdog/hold/hold}
    {{- end }}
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
      add: [SYS_PTRACE, DAC_READ_SEARCH{{ if and $recovery.restartAfter (not $recovery.dryRun) }}, KILL{{ end }}{{ if $watchdog.cudaCoreDump }}, DAC_OVERRIDE{{ end }}]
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
