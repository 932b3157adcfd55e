"""Follows log files, and the output of `run`."""
