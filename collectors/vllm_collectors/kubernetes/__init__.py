"""The pod's log and status, through the Kubernetes API."""
