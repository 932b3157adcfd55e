"""The `doctor` command: what can be seen from here, and the fix for each gap."""
