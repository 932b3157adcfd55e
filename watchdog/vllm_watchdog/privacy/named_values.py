"""Finds the values beside a secret's name, on its line or the next ones: in JSON, YAML, commands or prose."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vllm_watchdog.privacy.client_text import REMOVED
from vllm_watchdog.privacy.secret_names import SUSPECT, Secrecy, is_secret, may_name_a_secret, secrecy
from vllm_watchdog.privacy.secret_shapes import KEY_BEGINS

_MOST_PASSES = 8
_QUOTE = r"""(?:\\*+["']{1,2}|&quot;|%22)"""
_NAMED = re.compile(
    rf"(?:%[0-9A-F]{{2}}|-D|\\[nt]|(?<![\w.-]))(?=[\w.-]*?(?i:{SUSPECT}))(?P<name>[\w.-]++)(?P<quote>{_QUOTE}\]?)?(?:"
    rf"(?P<pair>,? *{_QUOTE}?\w{{0,9}}[Vv]alue{_QUOTE}? ?[:=] *)"  # {"name": NAME, "value": ...}
    r"|(?: (?:provided|is|used|given|value))?"
    r"(?P<sign>[ \t]*+(?:=>|:=|->|=(?!=)|:(?!:)|%3[AD]|(?<= )[|\u2502](?= ))[ \t]*+)"
    r"|(?P<comma>, *+)|(?P<tag>>)|(?P<space>[ \t]++(?:is |to )?|$))"
)
_WORD_BEFORE = re.compile(r"([A-Za-z]+) $")
_OPENS_A_TUPLE = re.compile(rf"[(\[]b?{_QUOTE}$")
_SETTER = re.compile(r"(?:\bset|setenv|ENV|\blogin \S+) +$")

_OPENING_QUOTE = re.compile(r"""[bur$]?(\\{0,15}+)("{3}|'{3}|""(?=\w)|["'])""")
_OPENING_BRACKET = re.compile(r"[\w.]{1,80}\(|[\[({]")
_STRING_OR_BRACKET = re.compile(r"""(?<!\\)(\\*+["'])(?:(?!\1)(?:\\.|.))*+\1|[\[\](){}]""")
_WORD = re.compile(r"""(?:(?i:Bearer|Basic|Token) +)?(?:\\ |(?!&[\w.-]{1,64}=|,\\*+["'])\S)++""")
# A plain value of YAML or of an INI file can hold spaces. It ends where another field begins.
_PHRASE = re.compile(r"""\S++(?: ++(?!["']?[\w.-]{1,64}["']?[=:]|--?[A-Za-z]|[|#(] ?)\S++)*+""")
_HEADER = re.compile(r"""(?:(?!["'](?:\s|$)).)++""")
_UNTIL_AN_OPTION = re.compile(r"""(?:(?! ["']?--?[a-z]{1,40}\b).)++""")
_ELEMENT = re.compile(r"[^<]++(?=</)")
_REMOVED = re.compile(r"\[removed\][\w-]*+")
_TAKES_MANY = re.compile(r"--api[-_]key")
_IS_HEADER = re.compile(r"(?i:authorization|cookie)$")
_NO_SECRET = re.compile(
    r"(?:None|null|[Tt]rue|[Ff]alse|''|\"\"|\[\]|\{\})(?![^\s,;)\]}\\])|(?:self|args|os|envs|config|kwargs)\.[a-z_]"
    r"|\d++:\d++ \[\d"  # NCCL's prefix, after a host's name
)
_OPAQUE = re.compile(r"""\W{0,4}(?=[^\s.(]*\d)(?=[^\s.(]*[A-Za-z])(?<!/)[^\s.(\[]{8,}+\.?$""")
_IDENTIFIER = re.compile(r"\W*+(?:\d{0,9}|(?:\w++(?:\.\w++)++[\s,'\"]*+)++)\W*+$")  # numbers, and weights' names

_LONGEST = 200  # lines
_BASE64 = re.compile(r"""[\s"']*+[A-Za-z0-9+/]++=*+(?:\\n)?[\s"',]*+$""")
# A full row of a key whose first line is gone.
_KEY_ROW = re.compile(r"\s*+(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?:[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]{70})$")
_BLOCK_MARK = re.compile(r"(?:[|>][-+\d]{0,2})?$")
_NAME_FIELD = re.compile(r"""\b(?i:name|key)["']?: ["']?([\w.-]{1,200})["']?,?$""")
_VALUE_FIELD = re.compile(r"""\s*+["']?[Vv]alue["']?: """)
_OPTION = re.compile(r"""\s*+(?:- )?["']?--?[a-z]""")
_LIST_ITEM = re.compile(r"""\s|- |["']""")


@dataclass(frozen=True, slots=True)
class NamedValue:
    """Where a secret stands in a line. `start` is the line's end where the value may follow on the next."""

    name: str
    name_start: int
    start: int
    end: int


def named_values(text: str) -> Iterator[NamedValue]:
    position = 0 if may_name_a_secret(text) else len(text)
    effort = 0
    while named := _NAMED.search(text, position):
        position = named.end("name")
        before = text[max(0, named.start("name") - 80) : named.start("name")]
        word = _WORD_BEFORE.search(before)
        kind = secrecy(named["name"], word[1] if word else "")
        if kind is Secrecy.NONE or (end := _end_of_value(named, kind)) is None:
            continue
        effort += end - named.end()
        if effort > _MOST_PASSES * len(text):
            end = len(text)  # a line made to be slow loses its rest
        elif not _is_credential(named, before, text[named.end() : end], kind):
            continue
        yield NamedValue(named["name"], named.start("name"), named.end(), end)
        position = end


def _open_brackets(text: str, start: int = 0, depth: int = 0) -> tuple[int, int]:
    """Where the brackets close, or else the text's end; and how many are open there."""
    for token in _STRING_OR_BRACKET.finditer(text, start):
        if not token[1]:
            depth += 1 if token[0] in "[({" else -1
            if depth <= 0:
                return token.end(), 0
    return len(text), depth


def _end_of_value(named: re.Match[str], kind: Secrecy) -> int | None:
    text, start, name = named.string, named.end(), named["name"]
    is_option = name.startswith("-")
    if _NO_SECRET.match(text, start) or (is_option and not named["sign"] and text.startswith("--", start)):
        return None
    if start == len(text):
        return start
    if removed := _REMOVED.match(text, start):
        return removed.end()
    if _TAKES_MANY.fullmatch(name) and not named["sign"]:
        return _end_of(_UNTIL_AN_OPTION, text, start)
    if named["tag"]:
        return _end_of(_ELEMENT, text, start)
    if quote := _OPENING_QUOTE.match(text, start):
        return _end_of_string(quote)
    if _OPENING_BRACKET.match(text, start) and (named["quote"] or not text[start].isalpha() or "=" in named[0]):
        end = _open_brackets(text, start)[0]
        return _end_of(_WORD, text, end) if text[end : end + 1].isalnum() else end
    sign = named["sign"] or ""
    if sign and _IS_HEADER.search(name) and not named["quote"]:
        return _end_of(_HEADER, text, start)
    has_spaces = kind is Secrecy.SURE and sign.endswith((" ", "\t")) and not named["quote"]
    return _end_of(_PHRASE if has_spaces else _WORD, text, start)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int | None:
    """Where a value ends, without the punctuation of what surrounds it."""
    value = pattern.match(text, start)
    if not value:
        return None
    length = len(value[0].rstrip(",)]}\"'")) or len(value[0])
    return start + length + value[0].endswith(REMOVED[:-1], 0, length)


def _end_of_string(opening: re.Match[str]) -> int:
    """Where a quoted value ends. Each level of nesting adds backslashes to a quote, and CSV and YAML double it."""
    closing = re.escape(opening[1] + opening[2])
    escape = r"\\++.?" if opening[1] else r"\\."
    rest = re.compile(rf"(?:(?:{closing}){{2}}(?=[\w ])|(?!{closing})(?:{escape}|.))*+(?:{closing})?")
    found = rest.match(opening.string, opening.end())
    return found.end() if found else len(opening.string)


def _is_credential(named: re.Match[str], before: str, value: str, kind: Secrecy) -> bool:
    name, sign = named["name"], named["sign"] or ""
    is_option, is_quoted = name.startswith("-"), bool(_OPENING_QUOTE.match(value))
    if value == name or (name.lower() in ("pwd", "oldpwd") and value.lstrip("'\"").startswith("/")):
        return False  # source code, and the working directory
    if before.endswith("/") and "=" not in sign:
        return False  # a path, or a URL's host
    if named["comma"] is not None and not (named["quote"] and (is_option or _OPENS_A_TUPLE.search(before))):
        return False
    if named["space"] is not None and not is_option:
        is_set = kind is Secrecy.SURE and (is_quoted or (_SETTER.search(before) and named.string.endswith(value)))
        return not named["quote"] and bool(value) and bool(is_set or _OPAQUE.match(value))
    if kind is Secrecy.SURE or before.endswith(("?", "&", "&amp;")):
        return True
    if is_option or name.isupper() or (name, sign) == ("pass", "="):
        return not _IDENTIFIER.match(value)
    if named["comma"] is None and (is_quoted or named["quote"] or (name == "auth" and "'" in value)):
        return not _IDENTIFIER.match(value)
    return bool(_OPAQUE.match(value))


class SecretBlocks:
    """Follows a secret that goes on past its line: a private key, a block of YAML, indented JSON, a wrapped command.

    Give it one writer's lines in order, without their prefixes.
    """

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
        elif depth := _open_brackets(value)[1]:
            self._continues, self._lines_left, self._depth = self._is_in_brackets, _LONGEST, depth

    def _follow_deeper_than(self, column: int) -> None:
        self._continues = lambda row: row.startswith((" " * (column + 1), " " * column + "- ", "\t"))
        self._lines_left = _LONGEST

    def _is_in_brackets(self, text: str) -> bool:
        if not self._depth or not _LIST_ITEM.match(text):
            return False
        self._depth = _open_brackets(text, depth=self._depth)[1]
        return True
