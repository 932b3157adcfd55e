# Runs the same workloads as a service account with the sidecar's rights. It replaces the one that they name.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rbac.yaml
patches:
  - path: patch.yaml
    target: {kind: Deployment|StatefulSet, name: "(.*-)?vllm"}
  - path: patch.yaml
    target: {kind: Deployment|StatefulSet, labelSelector: vllm-watchdog/inject=true}
