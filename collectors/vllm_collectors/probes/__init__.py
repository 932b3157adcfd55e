"""HTTP requests to vLLM's port and to other nodes' watchdogs."""
