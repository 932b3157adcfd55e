"""Pasted `py-spy dump` output becomes stacks. Pure and streaming."""
