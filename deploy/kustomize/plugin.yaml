# Helm 4 takes a post-renderer only as a plugin: helm plugin install deploy/kustomize
apiVersion: v1
type: postrenderer/v1
name: vllm-watchdog
version: 0.2.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: ${HELM_PLUGIN_DIR}/post-render
