{{- if .Values.vllm.enabled }}
{{- $vllm := .Values.vllm }}
{{- $isRestricted := eq .Values.watchdog.profile "restricted" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "vllm-watchdog.fullname" . | quote }}
  labels: {{- include "vllm-watchdog.labels" . | nindent 4 }}
spec:
  replicas: {{ $vllm.replicas }}
  progressDeadlineSeconds: {{ add $vllm.startupSeconds 600 }}
  {{- with $vllm.strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "vllm-watchdog.podLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "vllm-watchdog.podLabels" . | nindent 8 }}
        {{- with $vllm.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        kubectl.kubernetes.io/default-container: {{ .Values.watchdog.container }}
        {{- with $vllm.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "vllm-watchdog.podSpec" . | nindent 6 }}
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ $vllm.terminationGracePeriodSeconds }}
      {{- if $isRestricted }}
      securityContext:
        fsGroup: {{ int64 .Values.watchdog.runAsGroup }}
        fsGroupChangePolicy: OnRootMismatch
      {{- end }}
      {{- range $name := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{- with get $vllm $name }}
      {{ $name }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      initContainers:
        {{- include "vllm-watchdog.sidecar" . | nindent 8 }}
      containers:
        - name: {{ .Values.watchdog.container }}
          image: "{{ $vllm.image.repository }}:{{ $vllm.image.tag }}"
          imagePullPolicy: {{ $vllm.image.pullPolicy }}
          command: {{ toJson $vllm.command }}
          args:
            - {{ quote $vllm.model }}
            - "--host={{ ternary "::" "0.0.0.0" (hasPrefix "[" .Values.watchdog.host) }}"
            - --port={{ $vllm.port }}
            {{- range $vllm.args }}
            - {{ quote . }}
            {{- end }}
          {{- $defaults := dict "HF_HOME" "/cache/huggingface" "VLLM_CACHE_ROOT" "/cache/vllm" }}
          {{- if $isRestricted }}
          {{- $defaults = merge $defaults (dict "HOME" "/cache" "USER" "vllm") }}
          {{- end }}
          {{- range $vllm.env }}
          {{- $defaults = unset $defaults .name }}
          {{- end }}
          env:
            {{- range $name, $value := $defaults }}
            - {name: {{ $name }}, value: {{ $value }}}
            {{- end }}
            {{- with $vllm.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $vllm.port }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $vllm.startupSeconds 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml $vllm.resources | nindent 12 }}
          {{- if $isRestricted }}
          securityContext: {{- include "vllm-watchdog.restrictedContext" . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
            {{- with $vllm.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $vllm.shmSize }}}
        - name: cache
          {{- with $vllm.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- include "vllm-watchdog.volumes" . | nindent 8 }}
        {{- with $vllm.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
