"""Finds and opens the saved logs that `diagnose` is given, and refuses what cannot be read as one."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.logs.envelopes import JSON_MESSAGE
from vllm_watchdog.privacy.encoding import encoding_of
from vllm_watchdog.verdict import Gap

STDIN = Path("-")
_MAX_FILES = 200
_SNIFF = 8192
_HOLE = bytes(4)
# An array of objects, or an object that is spread over lines.
_JSON_DOCUMENT = re.compile(r'[\ufeff\s]*(?:\[\s*\{\s*|\{[ \t]*[\r\n]\s*)"')
_ONE_LINE_RECORD = re.compile(r'^\{ ?".*\}\r?$', re.MULTILINE)
_RECORDS_TO_TELL = 3
_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ": "xz",
    b"BZh9": "bzip2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"LPKSHHRH": "journal",
}


def find_logs(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if path != STDIN and not path.exists():
            raise WatchdogError(f"{path} does not exist. Check the path, or pass - to read standard input.")
        found = 0
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file == path or (file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)):
                files.setdefault(file.resolve(), file)
                found += 1
            if len(files) > _MAX_FILES:
                raise WatchdogError(f"{path} brings the count past {_MAX_FILES} files. Pass only one server's logs.")
        if not found:
            raise WatchdogError(f"The folder {path} holds no files. Pass the folder that has vLLM's logs.")
    return sorted(files.values())


def open_log(
    path: Path, name: str, stack: ExitStack, chunk_size: int, track: Callable[[BinaryIO], BinaryIO], gaps: list[Gap]
) -> Iterator[bytes]:
    """Raises at once for a file that is unusable from its start. Damage further on is added to `gaps`.

    `track` wraps the file as it is on disk, so that a progress bar is right for compressed files too.
    """
    try:
        raw = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
        counted = io.BufferedReader(cast(io.RawIOBase, track(raw)))
        stream = gzip.GzipFile(fileobj=counted) if counted.peek(2).startswith(b"\x1f\x8b") else counted
        head = _read_head(stream)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise WatchdogError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise WatchdogError(f"Cannot read {name}: {error.strerror}. Check its permissions.") from None
    _refuse_unless_log(head, name)

    def chunks() -> Iterator[bytes]:
        yield head
        try:
            while chunk := stream.read1(chunk_size):
                yield chunk
        except (EOFError, zlib.error, OSError) as error:
            gaps.append(Gap(name, f"Only its beginning could be read ({error}). Copy it again for the rest."))

    # Lines that end in CR alone, unless they are one progress bar's redraws.
    only_returns = b"\r" in head and not any(mark in head for mark in (b"\n", b"\0", b"%|"))
    return (chunk.replace(b"\r", b"\n") for chunk in chunks()) if only_returns else chunks()


def _read_head(stream: io.BufferedIOBase) -> bytes:
    """Drops the zeros that rotation by truncation leaves before good text, which would pass for UTF-32."""
    head, has_hole = b"", False
    try:
        while len(head) < _SNIFF and (more := stream.read1(_SNIFF)):
            head += more
            if has_hole := has_hole or head.startswith(_HOLE):
                head = head.lstrip(b"\0")
    except EOFError:
        if not head:  # otherwise the next read meets the same error, and reports it as a gap
            raise
    return _HOLE if has_hole and not head else head  # nothing but zeros is binary, not empty


def _refuse_unless_log(head: bytes, name: str) -> None:
    for magic, form in _ARCHIVES.items():
        if head.startswith(magic):
            raise WatchdogError(f"{name} is a binary {form} file. Unpack or export it, and pass the text.")
    text = head.decode(encoding_of(head), errors="replace")
    if len(head) < _SNIFF and not text.strip("\ufeff \t\r\n"):
        raise WatchdogError(f"{name} is empty. Capture both of vLLM's streams, as in: vllm serve ... > log 2>&1")
    controls = sum(char < " " and char not in "\t\n\r\x1b\b" for char in text)
    if controls * 20 > len(text) or text.count("\ufffd") * 2 > len(text):
        raise WatchdogError(f"{name} is a binary file, not a log. Pass vLLM's output as text or .gz.")
    # Read by lines, such an export gives wrong verdicts. A pod's description has messages too, and does read well.
    if (
        _JSON_DOCUMENT.match(text)
        and len(JSON_MESSAGE.findall(text)) >= _RECORDS_TO_TELL
        and '"apiVersion"' not in text
        and len(_ONE_LINE_RECORD.findall(text)) <= 1  # more are a log after a printed config; one may end an array
    ):
        raise WatchdogError(
            f"{name} holds log records as a JSON array or as indented JSON. Pass one record a line, oldest first: "
            "jq -c '.[]' unpacks an array, and jq -c . joins indented records."
        )
