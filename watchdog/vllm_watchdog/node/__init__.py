"""The node agent: a watcher for each server on a host."""
