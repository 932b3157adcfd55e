# Adds the sidecar to each Deployment whose name is `vllm` or ends in `-vllm`, or that has the label below.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: Deployment, name: "(.*-)?vllm"}
  - path: patch.yaml
    target: {kind: Deployment, labelSelector: vllm-watchdog/inject=true}
