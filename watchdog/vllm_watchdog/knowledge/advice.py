"""What to try for each kind of fault, and where to read more."""

from functools import cache

from pydantic import Field, TypeAdapter

from vllm_watchdog.knowledge.data_files import FOLDER, Entry, load_table
from vllm_watchdog.verdict import Kind, PathStage, Side


class Advice(Entry):
    page: str = Field(pattern=r"^[a-z-]+$")
    advice: tuple[str, ...] = Field(min_length=1)
    on_host: tuple[str, ...] = ()
    on_device: tuple[str, ...] = ()
    at_stage: dict[str, tuple[str, ...]] = Field(default_factory=dict)


def advice_for(kind: Kind, side: Side | None = None, stage: PathStage | None = None) -> tuple[str, ...]:
    """Empty for a kind that a later release added."""
    entry = _entries().get(kind)
    if entry is None:
        return ()
    if stage and stage in entry.at_stage:
        return entry.at_stage[stage]
    return (entry.on_host if side is Side.HOST else entry.on_device if side else ()) or entry.advice


def page_for(kind: Kind) -> str | None:
    """The name of its runbook."""
    entry = _entries().get(kind)
    return entry.page if entry else None


def runbook_for(kind: Kind) -> str:
    """A path below docs/, with its anchor."""
    entry = _entries().get(kind)
    return f"runbooks/{entry.page}.md#{kind}" if entry else "runbooks/"


@cache
def _entries() -> dict[Kind, Advice]:
    return load_table(FOLDER / "advice.toml", Kind, TypeAdapter(dict[str, Advice]))
