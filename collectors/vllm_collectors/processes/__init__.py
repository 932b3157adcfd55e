"""Finds the server, lists its processes and sees them exit."""
