"""Reads what log services export, and tells in which order a log runs. docs/exports.md lists the forms."""
