"""The `dump` command: one bundle, with no watchdog running."""

from pathlib import Path

from rich.console import Console

from vllm_watchdog.commands.anonymize import refuse_a_terminal, write_bundle
from vllm_watchdog.commands.look_once import look_once
from vllm_watchdog.commands.preflight import check_settings
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.evidence.anonymize import anonymized
from vllm_watchdog.reports.terminal import print_verdict
from vllm_watchdog.storage.bundle import build_bundle
from vllm_watchdog.verdict import State


def save_bundle(settings: Settings, output: Path, *, until_judged: bool, anonymize: bool) -> None:
    check_settings(settings)
    refuse_a_terminal(output)
    capture = look_once(settings, until_judged=until_judged)
    verdict = capture.verdict
    if verdict.state is State.ABSENT:
        raise WatchdogError("No vLLM server was found. Give --pid, and in a container share its process namespace.")
    if verdict.state is State.UNKNOWN and not capture.processes:
        raise WatchdogError(verdict.summary)
    print_verdict(verdict, Console(stderr=True))
    write_bundle(build_bundle(anonymized(capture) if anonymize else capture), output)
