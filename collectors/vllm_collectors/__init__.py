"""Observes a vLLM server from outside, one source a module. Nothing here judges."""
