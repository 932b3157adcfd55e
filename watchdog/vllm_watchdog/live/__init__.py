"""The watcher process: the loop that joins collectors, diagnosis and outputs."""
