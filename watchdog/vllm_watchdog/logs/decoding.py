"""Bytes in any chunking and encoding become UTF-8 blocks of whole lines of bounded length."""

import codecs

LINE_LIMIT = 64 * 1024
# The end of an overlong line is kept too: a crash often prints at the end of a long progress bar.
_LINE_END = 8 * 1024
_SNIFF = 4


def encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in head[:_SNIFF]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    if zeros == [True, False, True, False]:
        return "utf-16-be"
    return "utf-8"


def shorten(line: bytes) -> bytes:
    return line if len(line) <= LINE_LIMIT else line[: LINE_LIMIT - _LINE_END] + line[-_LINE_END:]


class Decoder:
    def __init__(self) -> None:
        self._head: bytes | None = b""
        self._wide: codecs.IncrementalDecoder | None = None
        self.unfinished = b""

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that `data` completes, each with its newline."""
        if self._head is not None:
            data = self._head + data
            if len(data) < _SNIFF:
                self._head = data
                return b""
            self._head = None
            if (encoding := encoding_of(data)) != "utf-8":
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
