# For a Prometheus that goes by annotations. A pod has one such port, so this replaces any that points at vLLM.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: Deployment|StatefulSet, name: "(.*-)?vllm"}
  - path: patch.yaml
    target: {kind: Deployment|StatefulSet, labelSelector: vllm-watchdog/inject=true}
