"""The `incidents` command: saved incidents, grouped by cause."""
