"""The commands, and the entry point of the watcher process."""
