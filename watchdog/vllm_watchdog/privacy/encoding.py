"""Names the encoding of a log or a data file."""

import re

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


def encoding_of(head: bytes) -> str:
    """The codec for a text that begins with `head`: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return next((codec for codec, beginning in _BEGINNINGS.items() if re.match(beginning, head)), "utf-8")
