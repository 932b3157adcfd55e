"""Users' regular expressions, which run under a time limit because any of them may backtrack without end."""

import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import regex

_LONGEST_SECONDS = 0.1
# Slow matches spend that allowance, and it grows back at this share of the time that passes.
_REFILL = 0.02
# What is left for a text when it is spent: ample for a pattern that does not backtrack.
_SECONDS_PER_TEXT = 2e-4
_SECONDS_PER_CHARACTER = 2e-7
# An escape, a comment, a set of characters, or a brace that begins no repeat.
_TOKEN = re.compile(r"\\N\{[^}]*\}|\\.|\(\?#[^)]*\)|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(?![\d,]*\})", re.DOTALL)

HOW_TO_SPEED_UP = r"Remove repeats that nest or overlap, or bound them, as in \d{1,9}."

T = TypeVar("T")


class UserPattern:
    """A user's pattern, in the syntax of `re`. Its methods raise TimeoutError."""

    def __init__(self, pattern: str) -> None:
        """Raises ValueError with the reason."""
        import regex  # only here, so that a watchdog with no such pattern does not pay for it

        try:
            self._compiled = regex.compile(_TOKEN.sub(_as_re_reads_it, pattern), regex.VERSION0)
        except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        self.pattern = pattern
        self.timeouts = 0
        self._allowance = _LONGEST_SECONDS
        self._spent_at = time.monotonic()

    # The limit counts the whole process's CPU time, so other threads must not run meanwhile: hence concurrent=False.
    def search(self, text: str, start: int, end: int) -> "regex.Match[str] | None":
        size = min(end, len(text)) - start
        return self._timed(size, lambda limit: self._compiled.search(text, start, end, concurrent=False, timeout=limit))

    def sub(self, replacement: str, text: str) -> str:
        return self._timed(
            len(text), lambda limit: self._compiled.sub(replacement, text, concurrent=False, timeout=limit)
        )

    def _timed(self, size: int, run: Callable[[float], T]) -> T:
        began = time.monotonic()
        allowance = min(_LONGEST_SECONDS, self._allowance + (began - self._spent_at) * _REFILL)
        least = _SECONDS_PER_TEXT + size * _SECONDS_PER_CHARACTER
        try:
            return run(max(allowance, least))
        except TimeoutError:
            self.timeouts += 1
            raise
        finally:
            ended = time.monotonic()
            if ended - began > least:
                self._allowance, self._spent_at = max(0.0, allowance - (ended - began)), ended


def _as_re_reads_it(token: re.Match[str]) -> str:
    """Escapes what `regex` would read differently from `re`: {e} as fuzzy matching, [[:name:]] as a POSIX class."""
    text = token[0]
    if text.startswith("["):
        return "[" + re.sub(r"(\\.)|\[", lambda inner: inner[1] or r"\[", text[1:])
    return r"\{" if text == "{" else text
