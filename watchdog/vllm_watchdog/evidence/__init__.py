"""Bundles, their store, and reports."""
