apiVersion: v1
kind: ServiceAccount
metadata: {name: vllm-watchdog}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: vllm-watchdog}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: vllm-watchdog}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: vllm-watchdog}
subjects:
  - {kind: ServiceAccount, name: vllm-watchdog}
