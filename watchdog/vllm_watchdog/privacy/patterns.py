"""Compiles regular expressions that come from data, refusing those that can backtrack without bound."""

import importlib
import re
from collections.abc import Iterator
from typing import Any

_parser: Any = importlib.import_module("re._parser")
_WIDE = 256
_MAX_WIDE_REPEATS = 2


def compile_bounded(pattern: str) -> re.Pattern[str]:
    """Raises ValueError with the reason."""
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    wide = 0
    for name, value in _walk(_parser.parse(pattern)):
        if name.startswith("GROUPREF"):
            raise ValueError("back-references can take unbounded time; remove them")
        if name in ("MAX_REPEAT", "MIN_REPEAT") and value[1] > 1:
            if any(inner == "BRANCH" or (inner.endswith("_REPEAT") and v[0] != v[1]) for inner, v in _walk(value[2])):
                raise ValueError("a repeat around a repeat or an alternative can take unbounded time; flatten it")
            wide += value[1] > _WIDE
    if wide > _MAX_WIDE_REPEATS:
        raise ValueError(f"it has over {_MAX_WIDE_REPEATS} open-ended repeats; bound them, as in \\d{{1,9}}")
    return compiled


def _walk(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, _parser.SubPattern):
        for operation, value in node:
            yield str(operation), value
            yield from _walk(value)
    elif isinstance(node, tuple | list):
        for child in node:
            yield from _walk(child)
