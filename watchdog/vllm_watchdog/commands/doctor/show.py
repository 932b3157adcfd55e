"""Runs the checks and prints them."""

import shutil
import sys
import textwrap

from vllm_watchdog.commands.doctor.checks import Result, run_checks
from vllm_watchdog.commands.look_once import look_once
from vllm_watchdog.commands.preflight import check_settings
from vllm_watchdog.config.settings import Settings
from vllm_watchdog.reports.phrases import one_line


def run_doctor(settings: Settings) -> int:
    """Prints a line for each source, and returns 1 if there is something to fix."""
    check_settings(settings)
    checks = run_checks(settings, look_once(settings))
    width = max(60, shutil.get_terminal_size().columns) if sys.stdout.isatty() else sys.maxsize
    for check in checks:
        label = f"{check.result:5}{check.source:14}"
        wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_on_hyphens=False, break_long_words=False)
        print(wrapper.fill(one_line(check.text)))
    gaps = sum(check.result is Result.GAP for check in checks)
    print(f"\n{gaps} to fix." if gaps else "\nNothing to fix.")
    return 1 if gaps else 0
