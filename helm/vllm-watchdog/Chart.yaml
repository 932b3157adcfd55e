apiVersion: v2
name: vllm-watchdog
description: Catches vLLM's hangs and crashes, names the rank and keeps the evidence, as a sidecar or on every node
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecars. The suffix admits vendors' versions, such as 1.30.2-gke.1.
kubeVersion: ">=1.29.0-0"
