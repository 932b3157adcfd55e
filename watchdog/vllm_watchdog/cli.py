"""The command line. Each command imports its own code, so that `diagnose` runs on any system."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from vllm_watchdog import __version__
from vllm_watchdog.commands.diagnose import diagnose
from vllm_watchdog.config.options import with_settings
from vllm_watchdog.config.settings import OF_ONE_SERVER, NodeSettings, Settings
from vllm_watchdog.errors import WatchdogError

_ALL = tuple(Settings.model_fields)
_DUMP_OPTIONS = (
    "pid",
    "log",
    "url",
    "peer",
    "token_file",
    "stall_after",
    "node_name",
    "signatures",
    "redact",
    "pod",
    "container",
    "service_account_dir",
)
_Output = Annotated[Path, typer.Option("--output", "-o", help="A file, a folder, or - for stdout.")]
_Anonymize = Annotated[bool, typer.Option("--anonymize", help="Also mask hosts, addresses and model names.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """A hang and crash watchdog for vLLM. Each option is also a variable: VLLM_WATCHDOG_<NAME>."""
    if version or context.invoked_subcommand is None:
        print(f"vllm-watchdog {__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


@app.command()
@with_settings(_ALL)
def watch(settings: Settings) -> None:
    """Watch a vLLM server from beside it, and serve verdicts, metrics and bundles."""
    _require_linux()
    from vllm_watchdog.commands.watch import become_supervisor

    become_supervisor(settings, [])


@app.command(context_settings={"allow_interspersed_args": False})
@with_settings([name for name in _ALL if name != "pid"])
def run(settings: Settings, command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Start vLLM and watch it as its parent, which also shows its output and exit code."""
    _require_linux()
    from vllm_watchdog.commands.watch import become_supervisor

    become_supervisor(settings.model_copy(update={"pid": None}), command)


@app.command()
@with_settings([name for name in NodeSettings.model_fields if name not in OF_ONE_SERVER], shape=NodeSettings)
def node(settings: Settings) -> None:
    """Watch every vLLM server on this host, in containers or not, as they come and go."""
    _require_linux()
    from vllm_watchdog.commands.watch import become_supervisor

    unset = {name: NodeSettings.model_fields[name].default for name in OF_ONE_SERVER}
    become_supervisor(settings.model_copy(update=unset), [])


app.command()(diagnose)


@app.command()
def incidents(
    paths: Annotated[list[Path], typer.Argument(help="Bundles, folders of them, and state folders.", readable=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the groups as JSON.")] = False,
) -> None:
    """Group saved incidents by cause, and show the nodes, devices, ranks and versions of each."""
    from vllm_watchdog.commands.incidents.show import show_incidents

    raise typer.Exit(show_incidents(paths, as_json=as_json))


@app.command()
def runbook(kind: Annotated[str, typer.Argument(help="An incident's kind, such as engine_stall.")]) -> None:
    """Print what a kind of fault means, how to look into it and how to end it."""
    from vllm_watchdog.commands.runbook import print_runbook

    print_runbook(kind)


@app.command()
@with_settings(_DUMP_OPTIONS)
def dump(
    settings: Settings,
    output: _Output = Path(),
    wait: Annotated[bool, typer.Option(help="Give a server that looks stuck until --stall-after to move.")] = False,
    anonymize: _Anonymize = False,
) -> None:
    """Save one bundle now, with no watchdog running."""
    _require_linux()
    from vllm_watchdog.commands.dump import save_bundle

    save_bundle(settings, output, until_judged=wait, anonymize=anonymize)


@app.command()
def anonymize(bundle: Annotated[Path, typer.Argument(help="A saved bundle.")], output: _Output = Path()) -> None:
    """Copy a saved bundle, masking its hosts, addresses and model names."""
    from vllm_watchdog.commands.anonymize import save_anonymized_copy

    save_anonymized_copy(bundle, output)


@app.command()
@with_settings(("listen", "token_file"))
def status(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    anonymize: _Anonymize = False,
    server: Annotated[str | None, typer.Option(metavar="ID", help="One server of a node agent.")] = None,
) -> None:
    """Show the report of the watchdog at --listen. Exits 0 for no fault, 1 for a fault, 2 when it cannot tell."""
    from vllm_watchdog.commands.status import show_status

    raise typer.Exit(show_status(settings, server, as_json=as_json, anonymize=anonymize))


@app.command()
@with_settings(_ALL)
def doctor(settings: Settings) -> None:
    """Try each source, with the options that `watch` would get, and say how to fix each gap. Exits 1 for a gap."""
    _require_linux()
    from vllm_watchdog.commands.doctor.show import run_doctor

    raise typer.Exit(run_doctor(settings))


@app.command()
def demo() -> None:
    """Hang a stand-in server and watch the real watchdog catch it."""
    _require_linux()
    from vllm_watchdog.commands.demo.show import run_demo

    run_demo()


def _require_linux() -> None:
    if sys.platform != "linux":
        raise WatchdogError(
            "This command reads /proc and needs Linux. Those that read saved files work here, and so does `status`."
        )


def main() -> None:
    try:
        sys.exit(app(prog_name="vllm-watchdog", standalone_mode=False))
    except WatchdogError as error:
        print(f"vllm-watchdog: {error}", file=sys.stderr)
        sys.exit(2)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer does not export the class of its usage errors
            raise
        print(f"vllm-watchdog: {error.format_message().rstrip('.')}. See --help.", file=sys.stderr)
        sys.exit(2)
