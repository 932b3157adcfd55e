"""What to try for each kind of fault, and where to read more."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from vllm_watchdog.verdict import Kind


@cache
def _entries() -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / "advice.toml").read_text(encoding="utf-8"))


def advice_for(kind: Kind) -> tuple[str, ...]:
    return tuple(_entries()[kind]["advice"])


def runbook_for(kind: Kind) -> str:
    """A path below docs/, with its anchor."""
    return f"runbooks/{_entries()[kind]['page']}.md#{kind}"
