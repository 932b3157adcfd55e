"""vLLM's own syntax: its command line, config file, process titles and metrics."""
