"""Tells people and their programs of each change: --webhook and --notify."""
