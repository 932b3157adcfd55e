# Adds the sidecar to each Deployment or StatefulSet that is named `vllm` or `*-vllm`, or has the label below.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: Deployment|StatefulSet, name: "(.*-)?vllm"}
  - path: patch.yaml
    target: {kind: Deployment|StatefulSet, labelSelector: vllm-watchdog/inject=true}
