# Has the Prometheus Operator scrape every sidecar in the namespace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
