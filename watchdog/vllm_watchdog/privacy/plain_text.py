"""Makes plain text of outside bytes: it names their encoding, and removes terminal control sequences."""

import re

from vllm_collectors.text import valid_text

# Also in the spellings that editors and syslog give them.
_ESCAPES = re.compile(
    r"\x1b[\]PX^_][^\x07\x1b]{0,2048}(?:\x07|\x1b\\)"
    r"|(?:\x1b\[|\x9b)[0-?]{0,32}[ -/]{0,4}[@-~]"
    r"|(?:\^\[|#033|\\033|\\x1[bB]|\\u001[bB]|\\e|ESC|[\ufffd\u241b])\[[\d;]{0,32}[mKAJ]"
    r"|\[\d{1,2}(?:;\d{1,3}){0,4}m(?![a-z\]])|\[[01];\d{1,2}m"
    r"|\x1b[ -/]{0,4}[0-~]"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufeff]"
)
_MAY_HOLD_ONE = re.compile(r"\[[\d;]{0,32}[mKAJ]")

LINE_LIMIT = 64 * 1024
BYTES_TO_TELL = 4
# A byte-order mark, or else the zeros of a first character in ASCII. The first that fits counts.
_BEGINNINGS = {
    "utf-8-sig": rb"\xef\xbb\xbf",
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-32-le": rb"[^\0]\0\0\0",
    "utf-32-be": rb"\0\0\0[^\0]",
    "utf-16-le": rb"[^\0]\0",
    "utf-16-be": rb"\0[^\0]",
}


def strip_escapes(text: str) -> str:
    """The text, safe to print and to store. Tabs, carriage returns and newlines stay."""
    if text.isprintable() and not _MAY_HOLD_ONE.search(text):
        return text
    return valid_text(_ESCAPES.sub("", text)).replace("\xa0", " ")


def encoding_of(head: bytes) -> str:
    """The codec for a text that begins with `head`: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return next((codec for codec, beginning in _BEGINNINGS.items() if re.match(beginning, head)), "utf-8")
