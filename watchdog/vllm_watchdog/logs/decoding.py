"""Turns bytes in any chunking and encoding into UTF-8 blocks of whole lines of bounded length."""

import codecs

from vllm_watchdog.privacy.plain_text import BYTES_TO_TELL, LINE_LIMIT, encoding_of

# The end of an overlong line is kept too: a crash often prints at the end of a long progress bar.
_LINE_END = 8 * 1024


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
