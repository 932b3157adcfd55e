"""Reads VLLM_WATCHDOG_* variables, and removes the quotes and spaces that env files and ConfigMaps leave in."""

import json
import re
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_settings import EnvSettingsSource

# Quotes are part of a pattern or a command.
_KEEP_THEIR_QUOTES = ("redact", "on_incident")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


class Variables(EnvSettingsSource):
    """Drops the spaces, line ends and quotes around a value. A variable with nothing else is unset."""

    def prepare_field_value(self, field_name: str, field: FieldInfo, value: Any, value_is_complex: bool) -> Any:
        text = (value or "").strip()
        if field_name not in _KEEP_THEIR_QUOTES and _QUOTED.fullmatch(text):
            text = text[1:-1]
        return text or None


def split_values(text: str, separators: str) -> list[str]:
    """The values of a repeatable option, from a JSON list or from between any of the separators."""
    try:
        values = json.loads(text)
    except ValueError:
        if text.startswith('["'):  # as a glob or a pattern it would silently match something else
            raise ValueError('give a whole JSON list of strings, such as ["a", "b"]') from None
    else:
        if isinstance(values, list) and all(isinstance(each, str) for each in values):
            return values
    return [part.strip() for part in re.split(f"[{separators}]", text) if part.strip()]
