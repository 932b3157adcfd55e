"""The `runbook` command."""

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.knowledge.runbooks import runbook_text
from vllm_watchdog.verdict import Kind


def print_runbook(name: str) -> None:
    text = runbook_text(Kind(name.strip().lower().replace("-", "_")))
    if not text:
        raise WatchdogError(f"{name!r} is no kind of fault. Give one of: {', '.join(sorted(Kind))}.")
    print(text, end="")
