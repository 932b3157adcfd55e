"""The one error that reaches users."""


class WatchdogError(Exception):
    """Its text names the cause and what to do next. The command line prints it and exits 2."""
