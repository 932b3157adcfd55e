"""Bundles and the state folder."""
