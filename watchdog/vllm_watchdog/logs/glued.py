"""Separates messages that share a line: a progress bar ends in no newline, and processes write at the same time."""

import re
from dataclasses import replace
from itertools import zip_longest

from vllm_watchdog.logs.layers import Line, peel
from vllm_watchdog.logs.mentions import REQUEST_ORIGIN

_SEAM = re.compile(
    r"\r|\^M|(?:(?<=it/s\])|(?<=s/it\])|(?<=B/s\])|(?<=toks/s\]))(?=.)"
    r"|(?<=\S)(?=\([A-Z]\w{1,40}(?: rank=\d{1,6})? pid=\d{1,9}\) [A-Z]{4,8} \d|\[rank\d{1,6}\]:\[E)"
)
_MAY_HOLD_A_SEAM = ("\r", "^M", "/s]", "/it]", " pid=", "]:[E")
_BAR = re.compile(r"\d%[| ]")


def split_glued(line: Line) -> list[Line]:
    if not any(mark in line.text for mark in _MAY_HOLD_A_SEAM) or REQUEST_ORIGIN.search(line.origin):
        return [line]
    first, *rest = _SEAM.split(line.text)
    messages = [replace(line, text=first)]
    # Of a bar's many redraws only the last matters; what is glued to it has its own prefix, or none.
    parts = [part for part in rest if part.strip()]
    for part, following in zip_longest(parts, parts[1:], fillvalue=""):
        if _BAR.search(part) and part[:8] == following[:8]:
            continue
        glued = peel(line.number, part)
        glued.speaker = replace(glued.speaker, host=glued.speaker.host or line.speaker.host)
        messages.append(glued)
    return messages
