"""Fits a sentence by the options, variables and tools that it names."""

import re
from functools import cache

from pydantic import Field, TypeAdapter

from vllm_watchdog.knowledge.data_files import FOLDER, load
from vllm_watchdog.knowledge.situation import Conditions, Platform, Situation


class Term(Conditions):
    """An option, variable or tool that applies only somewhere. advice_terms.toml describes the fields."""

    instead: dict[Platform, str] = Field(default_factory=dict)
    otherwise: str | None = None


def reworded(text: str, situation: Situation) -> str | None:
    """The sentence with stand-ins for the terms that do not apply, or None if one of those has no stand-in."""
    parts = _any_term().split(text)
    words = [_stand_in(part, situation) if index % 2 else part for index, part in enumerate(parts)]
    return None if None in words else "".join(filter(None, words))


def _stand_in(name: str, situation: Situation) -> str | None:
    term = _terms()[name]
    if term.hold_in(situation):
        return name
    other = next((text for platform, text in term.instead.items() if platform == situation.platform), term.otherwise)
    return other and reworded(other, situation)


@cache
def _any_term() -> re.Pattern[str]:
    longest_first = sorted(_terms(), key=len, reverse=True)
    return re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, longest_first))})(?![\w-])")


@cache
def _terms() -> dict[str, Term]:
    return load(FOLDER / "advice_terms.toml", TypeAdapter(dict[str, Term]))
