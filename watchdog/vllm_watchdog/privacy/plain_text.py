"""Makes plain text of outside bytes: UTF-8, in lines of bounded length, and without terminal control sequences."""

import codecs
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

# The end of an overlong line is kept too: a crash often prints at the end of a long progress bar.
_LINE_END = 8 * 1024


def strip_escapes(text: str) -> str:
    """The text, safe to print and to store. Tabs, carriage returns and newlines stay."""
    if text.isprintable() and not _MAY_HOLD_ONE.search(text):
        return text
    return valid_text(_ESCAPES.sub("", text)).replace("\xa0", " ")


def encoding_of(head: bytes) -> str:
    """The codec for a text that begins with `head`: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return next((codec for codec, beginning in _BEGINNINGS.items() if re.match(beginning, head)), "utf-8")


def shorten(line: bytes) -> bytes:
    return line if len(line) <= LINE_LIMIT else line[: LINE_LIMIT - _LINE_END] + line[-_LINE_END:]


class Decoder:
    """Turns bytes in any chunking and encoding into UTF-8 blocks of whole lines."""

    def __init__(self) -> None:
        self._head: bytes | None = b""
        self._wide: codecs.IncrementalDecoder | None = None
        self.unfinished = b""

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that `data` completes, each with its newline."""
        if self._head is not None:
            data = self._head + data
            if len(data) < BYTES_TO_TELL:
                self._head = data
                return b""
            self._head = None
            # UTF-8 stays as bytes, so that most lines are never decoded.
            if not (encoding := encoding_of(data)).startswith("utf-8"):
                self._wide = codecs.getincrementaldecoder(encoding)(errors="replace")
        if self._wide:
            data = self._wide.decode(data).encode()
        end = data.rfind(b"\n") + 1
        if not end:
            self.unfinished = shorten(self.unfinished + data)
            return b""
        block = self.unfinished + data[:end]
        self.unfinished = shorten(data[end:])
        return block

    def finish(self) -> bytes:
        rest = (self._head or b"") + self.unfinished
        self._head, self.unfinished = None, b""
        return rest + b"\n" if rest and not rest.endswith(b"\n") else rest
