"""What to try for each kind of fault, and where to read more."""

from functools import cache
from typing import Self

from pydantic import Field, TypeAdapter, model_validator

from vllm_watchdog.knowledge.advice_terms import reworded
from vllm_watchdog.knowledge.data_files import FOLDER, Entry, load_table
from vllm_watchdog.knowledge.situation import Conditions, Situation, Trait
from vllm_watchdog.verdict import Kind, PathStage, Side

# The rules know nothing of the situation. What they advise is fitted afterwards, by fitting.py.
_ASSUMED = Situation(traits=frozenset({Trait.LIVE, Trait.STACKS}))


class _Phrase(Conditions):
    say: str

    @model_validator(mode="before")
    @classmethod
    def _a_string_always_applies(cls, value: object) -> object:
        return {"say": value} if isinstance(value, str) else value

    def text_in(self, situation: Situation) -> str | None:
        return reworded(self.say, situation) if self.hold_in(situation) else None


class _Sentence(_Phrase):
    each: tuple[_Phrase, ...] = ()
    joined: str = ", then "

    @model_validator(mode="after")
    def _has_a_place_for_its_list(self) -> Self:
        if ("{}" in self.say) != bool(self.each):
            raise ValueError("`each` and a {} in `say` go together")
        return self

    def text_in(self, situation: Situation) -> str | None:
        text = super().text_in(situation)
        if text is None or not self.each:
            return text
        items = [item for phrase in self.each if (item := phrase.text_in(situation))]
        return text.replace("{}", self.joined.join(items)) if items else None


class Advice(Entry):
    page: str = Field(pattern=r"^[a-z-]+$")
    advice: tuple[_Sentence, ...] = Field(min_length=1)
    on_host: tuple[_Sentence, ...] = ()
    on_device: tuple[_Sentence, ...] = ()
    at_stage: dict[str, tuple[_Sentence, ...]] = Field(default_factory=dict)


@cache
def advice_for(kind: Kind, side: Side | None = None, stage: PathStage | None = None) -> tuple[str, ...]:
    return advice_in(_ASSUMED, kind, side, stage)


def advice_in(situation: Situation, kind: Kind, side: Side | None, stage: PathStage | None) -> tuple[str, ...]:
    """Empty for a kind that a later release added."""
    entry = _entries().get(kind)
    if entry is None:
        return ()
    by_side = entry.on_host if side is Side.HOST else entry.on_device if side else ()
    sentences = entry.at_stage.get(stage or "") or by_side or entry.advice
    return tuple(text for sentence in sentences if (text := sentence.text_in(situation)))


def page_for(kind: Kind) -> str | None:
    """The name of its runbook."""
    entry = _entries().get(kind)
    return entry.page if entry else None


def runbook_for(kind: Kind) -> str:
    """A path below docs/, with its anchor."""
    page = page_for(kind)
    return f"runbooks/{page}.md#{kind}" if page else "runbooks/"


@cache
def _entries() -> dict[Kind, Advice]:
    return load_table(FOLDER / "advice.toml", Kind, TypeAdapter(dict[str, Advice]))
