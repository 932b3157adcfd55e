"""Observations to a verdict: no I/O and no clock."""
