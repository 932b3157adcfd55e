"""The first process. It restarts the watcher and, under `run`, is vLLM's parent. Standard library only."""
