"""The host: /proc, clocks, child programs, files and versions."""
