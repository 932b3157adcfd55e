"""What to try for each kind of fault, and where to read more."""

from functools import cache

from pydantic import Field, TypeAdapter

from vllm_watchdog.knowledge.data_files import FOLDER, Entry, load_table
from vllm_watchdog.verdict import Kind


class Advice(Entry):
    page: str = Field(pattern=r"^[a-z-]+$")
    advice: tuple[str, ...] = Field(min_length=1)


def advice_for(kind: Kind) -> tuple[str, ...]:
    """Empty for a kind that a later release added."""
    entry = _entries().get(kind)
    return entry.advice if entry else ()


def runbook_for(kind: Kind) -> str:
    """A path below docs/, with its anchor."""
    entry = _entries().get(kind)
    return f"runbooks/{entry.page}.md#{kind}" if entry else "runbooks/"


@cache
def _entries() -> dict[Kind, Advice]:
    return load_table(FOLDER / "advice.toml", Kind, TypeAdapter(dict[str, Advice]))
