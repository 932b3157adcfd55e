"""The command line."""

import sys

import typer

from vllm_watchdog.diagnose import diagnose
from vllm_watchdog.errors import WatchdogError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(diagnose)


@app.callback()
def _root() -> None:
    """A hang and crash watchdog for vLLM."""


def main() -> None:
    try:
        app()
    except WatchdogError as error:
        print(f"vllm-watchdog: {error}", file=sys.stderr)
        sys.exit(2)
