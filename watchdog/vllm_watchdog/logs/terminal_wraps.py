"""Rejoins lines that a terminal wrapped. The width is inferred: many different lines that end at one column."""

import re
from collections import defaultdict

from vllm_watchdog.logs.layers import outermost_layer
from vllm_watchdog.privacy.plain_text import LINE_LIMIT, strip_escapes

Numbered = tuple[int, str]

_WINDOW = 64
_WIDTHS = range(40, 401)
_PROOFS = 3
_DIGITS = re.compile(r"0x[0-9a-f]{1,16}|\d")
_FRESH_START = re.compile(r' {0,8}File "|Traceback \(|frame #\d|\{"\w{1,32}":|```|[\w.]{1,80}(?:Error|Exception): ')


def _layer(text: str) -> str | None:
    return outermost_layer(strip_escapes(text[:300]))


class Unwrapper:
    def __init__(self) -> None:
        self.width: int | None = None
        self._held: list[tuple[int, str, bool]] = []  # number, text, and whether it may continue the line before
        self._proofs: dict[int, set[str]] = {}  # by width: the distinct line ends that a shorter remainder followed
        self._lengths: defaultdict[int, int] = defaultdict(int)
        self._doubtful = False  # the held lines may be wrapped, so they wait for more to show the width
        self._record = ""  # the first line of the latest record

    def feed(self, number: int, text: str) -> list[Numbered]:
        done: list[Numbered] = []
        if continues := self._continues(number, text):
            self._observe(self._held[-1][1], text)
        else:
            self._record = text
            if not self._doubtful and len(self._held) == 1:
                done = [self._held.pop()[:2]]  # nearly every line, so it is spared the work of a flush
            elif not self._doubtful or len(self._held) >= _WINDOW:
                done = self.flush()
        if len(self._held) >= 4 * _WINDOW:
            done = self.flush()
        self._lengths[min(len(text), _WIDTHS.stop)] += 1
        self._held.append((number, text, continues))
        return done

    def flush(self) -> list[Numbered]:
        if self._doubtful and self._proofs:
            self.width = self._infer_width()
        joined: list[Numbered] = []
        previous = ""
        for number, text, continues in self._held:
            if continues and joined and (glue := self._glue(previous)) is not None:
                joined[-1] = joined[-1][0], (joined[-1][1] + glue + text)[:LINE_LIMIT]
            else:
                joined.append((number, text))
            previous = text
        self._held, self._doubtful = [], False
        return joined

    def _continues(self, number: int, text: str) -> bool:
        if not text or not self._held or self._held[-1][0] != number - 1:
            return False
        before = self._held[-1][1]
        if len(before) < _WIDTHS.start - 1 or before[:20] == text[:20]:
            return False
        layer = _layer(text)
        if layer:
            return layer == "service" and _layer(self._record) not in (layer, None)  # "ted | 0/7" is half a bar
        # Where records have headers, a traceback's lines have them too.
        return not _FRESH_START.match(text) or (len(before) == self.width and _layer(self._record) is not None)

    def _glue(self, previous: str) -> str | None:
        if self.width is None:
            return None
        if self.width in (len(previous), len(previous.encode())):
            return ""
        return " " if len(previous) == self.width - 1 and previous[-1].isalpha() else None  # a trimmed space

    def _observe(self, before: str, after: str) -> None:
        if len(before) not in _WIDTHS or len(after) > len(before):
            return
        self._doubtful = True
        # Tables and repeated messages also end at one column, but are not followed by a shorter remainder.
        if len(after) == len(before) or after[0] == " " or before[:10] == after[:10]:
            return
        proofs = self._proofs.setdefault(len(before), set())
        if len(proofs) < _WINDOW:
            proofs.add(_DIGITS.sub("", before[-20:]))

    def _infer_width(self) -> int | None:
        width = max(self._proofs, key=lambda length: len(self._proofs[length]))
        longer = sum(count for length, count in self._lengths.items() if length > width)
        proofs = len(self._proofs[width])
        # A few longer lines may be prose around the paste; many, another paste that was not wrapped.
        widest = proofs >= _PROOFS and longer * 4 <= self._lengths[width]
        dominant = proofs >= 2 * _PROOFS and 2 * proofs > sum(map(len, self._proofs.values()))
        return width if widest or dominant else None
