"""Removes terminal control sequences, also in the spellings that editors and syslog give them."""

import re

from vllm_collectors.text import valid_text

_ESCAPES = re.compile(
    r"\x1b[\]PX^_][^\x07\x1b]{0,2048}(?:\x07|\x1b\\)"
    r"|(?:\x1b\[|\x9b)[0-?]{0,32}[ -/]{0,4}[@-~]"
    r"|(?:\^\[|#033|\\033|\\x1[bB]|\\u001[bB]|\\e|ESC|[\ufffd\u241b])\[[\d;]{0,32}[mKAJ]"
    r"|\[\d{1,2}(?:;\d{1,3}){0,4}m(?![a-z\]])|\[[01];\d{1,2}m"
    r"|\x1b[ -/]{0,4}[0-~]"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufeff]"
)
_MAY_HOLD_ONE = re.compile(r"\[[\d;]{0,32}[mKAJ]")


def strip_escapes(text: str) -> str:
    """The text, safe to print and to store. Tabs, carriage returns and newlines stay."""
    if text.isprintable() and not _MAY_HOLD_ONE.search(text):
        return text
    return valid_text(_ESCAPES.sub("", text)).replace("\xa0", " ")
