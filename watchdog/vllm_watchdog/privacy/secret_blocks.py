"""Follows a secret that goes on past its line: a private key, a block of YAML, indented JSON, a wrapped command."""

import re
from collections.abc import Callable

from vllm_watchdog.privacy.named_values import NamedValue, named_values, open_brackets
from vllm_watchdog.privacy.secret_names import is_secret
from vllm_watchdog.privacy.secret_shapes import KEY_BEGINS

_LONGEST = 200  # lines
_BASE64 = re.compile(r"""[\s"']*+[A-Za-z0-9+/]++=*+(?:\\n)?[\s"',]*+$""")
# A full row of a key whose first line is gone.
_KEY_ROW = re.compile(r"\s*+(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?:[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]{70})$")
_BLOCK_MARK = re.compile(r"(?:[|>][-+\d]{0,2})?$")
_NAME_FIELD = re.compile(r"""\b(?i:name|key)["']?: ["']?([\w.-]{1,200})["']?,?$""")
_VALUE_FIELD = re.compile(r"""\s*+["']?[Vv]alue["']?: """)
_OPTION = re.compile(r"""\s*+(?:- )?["']?--?[a-z]""")
_LIST_ITEM = re.compile(r"""\s|- |["']""")


class SecretBlocks:
    """Finds the lines of a secret that spans several. Give it one writer's lines in order, without their prefixes."""

    def __init__(self) -> None:
        self._continues: Callable[[str], object] | None = None
        self._lines_left = 0
        self._key_lines_left = 0
        self._depth = 0

    def hides(self, text: str) -> bool:
        """Whether the whole line belongs to a secret."""
        if self._is_key_row(text):
            return True
        if self._continues and not text.strip():
            return False
        self._lines_left -= 1
        if self._continues and self._lines_left >= 0 and self._continues(text):
            if (field := _VALUE_FIELD.match(text)) and _BLOCK_MARK.match(text, field.end()):
                self._follow_deeper_than(len(text) - len(text.lstrip()))
            return True
        self._continues = None
        self._open(text.rstrip())
        return False

    def _is_key_row(self, text: str) -> bool:
        self._key_lines_left -= 1
        if "-END " in text:
            self._key_lines_left = 0
        elif ("PRIVATE KEY" in text and KEY_BEGINS.search(text)) or _KEY_ROW.match(text):
            self._key_lines_left = _LONGEST
        return self._key_lines_left > 0 and bool(_BASE64.match(text))

    def _open(self, text: str) -> None:
        values = list(named_values(text))
        if values and values[-1].end == len(text):
            self._follow(text, values[-1])
        elif (field := _NAME_FIELD.search(text)) and is_secret(field[1]):
            self._continues, self._lines_left = _VALUE_FIELD.match, 1

    def _follow(self, text: str, named: NamedValue) -> None:
        value = text[named.start :]
        if value.endswith("\\") or (not value and named.name.startswith("-")):
            is_wrapped = value.endswith("\\")
            self._continues = lambda row: (is_wrapped or _LIST_ITEM.match(row)) and not _OPTION.match(row)
            self._lines_left = 16 if named.name.startswith("--api") else 1
        elif _BLOCK_MARK.match(value) or (value[0] in "\"'" and value.count(value[0]) == 1):
            self._follow_deeper_than(min(named.name_start, len(text) - len(text.lstrip(" -"))))
        elif depth := open_brackets(value)[1]:
            self._continues, self._lines_left, self._depth = self._is_in_brackets, _LONGEST, depth

    def _follow_deeper_than(self, column: int) -> None:
        self._continues = lambda row: row.startswith((" " * (column + 1), " " * column + "- ", "\t"))
        self._lines_left = _LONGEST

    def _is_in_brackets(self, text: str) -> bool:
        if not self._depth or not _LIST_ITEM.match(text):
            return False
        self._depth = open_brackets(text, depth=self._depth)[1]
        return True
