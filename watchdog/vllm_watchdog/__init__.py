"""A hang and crash watchdog for vLLM. Its interfaces are commands, routes and files: every module is internal."""

__version__ = "0.2.0"
