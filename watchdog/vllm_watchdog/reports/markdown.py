"""Keeps text from logs, titles and frames inert in Markdown, with no backslashes for a terminal's reader."""

import re
from collections.abc import Iterable

from vllm_watchdog.reports.phrases import one_line

_CODE_OR_WORD = re.compile(r"(?P<code>\(?`[^`]+`[.,;:)]*(?!\S))|\S+")
# Markup, and what GitHub turns into links, mentions, formulas and pictures.
_ACTIVE = re.compile(r"[<>\[\]*`~&\\@#|$]|(?<![^\W_])_|_(?![^\W_])|://|www\.|:[a-z+-][\w+-]*:")


def prose(text: str) -> str:
    """One line of outside text, in which each word that Markdown would act on is written as code."""

    def inert(word: re.Match[str]) -> str:
        starts_a_block = word.start() == 0 and not re.match(r"[^\W\d_]|\d+$", word[0])
        if word["code"] or not (starts_a_block or _ACTIVE.search(word[0])):
            return word[0]
        body = word[0].rstrip(".,;") or word[0]
        ticks, pad = _more_ticks_than_in(body, 1), " " * ("`" in body)
        return f"{ticks}{pad}{body}{pad}{ticks}{word[0][len(body) :]}"

    return _CODE_OR_WORD.sub(inert, one_line(text).strip())


def block(lines: Iterable[str], width: int = 300) -> list[str]:
    shown = [one_line(line, width).rstrip() for line in lines]
    fence = _more_ticks_than_in("\n".join(shown), 3)
    return [f"{fence}text", *shown, fence] if shown else []


def _more_ticks_than_in(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
