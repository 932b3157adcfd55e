"""The `diagnose` command: finds and opens logs, and prints the verdict on them."""

import gzip
import heapq
import io
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.verdict import Gap, State, Verdict

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

    from vllm_watchdog.logs.events import LogEvent
    from vllm_watchdog.logs.reader import LogReader

MAX_FILES = 200
_CHUNK = 256 * 1024
_SMALLEST_CHUNK = 16 * 1024
_SNIFF = 8192
_HOLE = bytes(4)
_PROGRESS_FROM = 32 * 1024 * 1024
_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ": "xz",
    b"BZh9": "bzip2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"LPKSHHRH": "journal",
}


def diagnose(
    paths: Annotated[list[Path], typer.Argument(help="Logs, folders of logs, .gz files, - for stdin, or one bundle.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    signatures: Annotated[
        list[Path] | None, typer.Option(envvar="VLLM_WATCHDOG_SIGNATURES", help="A TOML file of your own signatures.")
    ] = None,
    redact: Annotated[list[str] | None, typer.Option(help="Also remove what matches this regular expression.")] = None,
) -> None:
    """Name the root cause in logs or a bundle. Exits 0 for no fault, 1 for a fault, 2 when it cannot tell."""
    from vllm_watchdog.evidence.replay import is_bundle, replay_bundle

    if bundles := [path for path in paths if path.is_file() and is_bundle(path)]:
        if len(paths) > 1:
            raise WatchdogError(f"{bundles[0]} is a bundle, which is diagnosed alone. Pass it without other paths.")
        verdict = replay_bundle(bundles[0])
    else:
        verdict = diagnose_logs(paths, signatures or (), redact or ())
    if as_json:
        from vllm_watchdog.codec import to_json

        sys.stdout.buffer.write(to_json(verdict, indent=2) + b"\n")
    else:
        from vllm_watchdog.evidence.terminal import print_verdict

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        print_verdict(verdict)
    raise typer.Exit(1 if verdict.incident else 2 if verdict.state is State.UNKNOWN else 0)


def diagnose_logs(paths: Sequence[Path], signatures: Sequence[Path] = (), redact: Sequence[str] = ()) -> Verdict:
    from dataclasses import replace

    from vllm_watchdog.diagnosis.log_verdict import judge_log
    from vllm_watchdog.logs.catalogue import load_catalogue
    from vllm_watchdog.logs.reader import LogReader
    from vllm_watchdog.redaction import Redactor

    catalogue, redactor = load_catalogue(signatures), Redactor(redact)
    files = _expand(paths)
    gaps: list[Gap] = []
    with ExitStack() as stack:
        advance = stack.enter_context(_progress(files))
        size = max(_SMALLEST_CHUNK, _CHUNK // len(files))
        streams = []
        for path in files:
            name = "stdin" if str(path) == "-" else redactor.line(str(path).encode(errors="replace").decode())
            try:
                chunks = _open(path, name, stack, size, advance, gaps)
            except WatchdogError as error:
                # One unusable file among several must not cost the verdict on the others.
                if len(files) == 1:
                    raise
                gaps.append(Gap(name, str(error)))
            else:
                streams.append(_timed(LogReader(catalogue, name, redactor=redactor), chunks))
        if not streams:
            raise WatchdogError(f"None of the {len(files)} files is a usable log. {gaps[0].problem}")
        verdict = judge_log(event for _, event in heapq.merge(*streams, key=lambda pair: pair[0]))
    return replace(verdict, gaps=tuple(gaps))


def _expand(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if str(path) != "-" and not path.exists():
            raise WatchdogError(f"{path} does not exist. Check the path, or pass - to read standard input.")
        found = 0
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file == path or (file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)):
                files.setdefault(file.resolve(), file)
                found += 1
            if len(files) > MAX_FILES:
                raise WatchdogError(f"{path} brings the count past {MAX_FILES} files. Pass only one server's logs.")
        if not found:
            raise WatchdogError(f"The folder {path} holds no files. Pass the folder that has vLLM's logs.")
    return sorted(files.values())


def _open(
    path: Path, name: str, stack: ExitStack, size: int, advance: Callable[[int], None], gaps: list[Gap]
) -> Iterator[bytes]:
    try:
        raw: IO[bytes] = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        counted = io.BufferedReader(_Counted(raw, advance))
        stream = gzip.GzipFile(fileobj=counted) if counted.peek(2).startswith(b"\x1f\x8b") else counted
        head = b""
        while len(head) < _SNIFF and (more := _read_some(stream, _SNIFF, bool(head))):
            head += more
            if head.startswith(_HOLE):
                head = _HOLE + head.lstrip(b"\0")  # rotation by truncation leaves zeros before good text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise WatchdogError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise WatchdogError(f"Cannot read {name}: {error.strerror}. Check its permissions.") from None
    _refuse_unless_text(head, name)

    # Lines that end in CR alone, unless they are one progress bar's redraws.
    only_returns = b"\r" in head and not any(mark in head for mark in (b"\n", b"\0", b"%|"))

    def chunks() -> Iterator[bytes]:
        yield head
        try:
            while chunk := stream.read1(size):
                yield chunk
        except (EOFError, zlib.error, OSError) as error:
            gaps.append(Gap(name, f"Only its beginning could be read ({error}). Copy it again for the rest."))

    return (chunk.replace(b"\r", b"\n") for chunk in chunks()) if only_returns else chunks()


def _read_some(stream: io.BufferedIOBase, size: int, have_some: bool) -> bytes:
    try:
        return stream.read1(size)
    except EOFError:
        if have_some:
            return b""  # the next read meets the same error and reports it as a gap
        raise


class _Counted(io.RawIOBase):
    """Reports bytes as they leave the disk, so that the bar is right for compressed files too."""

    def __init__(self, raw: IO[bytes], advance: Callable[[int], None]) -> None:
        self._raw, self._advance = raw, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = self._raw.read(len(view))
        view[: len(data)] = data
        self._advance(len(data))
        return len(data)


def _refuse_unless_text(head: bytes, name: str) -> None:
    from vllm_watchdog.logs.decoding import encoding_of

    for magic, form in _ARCHIVES.items():
        if head.startswith(magic):
            raise WatchdogError(f"{name} is a binary {form} file. Unpack or export it, and pass the text.")
    text = head.decode(encoding_of(head), errors="replace")
    if len(head) < _SNIFF and not text.strip("\ufeff \t\r\n"):
        raise WatchdogError(f"{name} is empty. Capture both of vLLM's streams, as in: vllm serve ... > log 2>&1")
    rest = text.lstrip("\0")
    odd = sum(char < " " and char not in "\t\n\r\x1b\b" for char in rest)
    if odd * 20 > len(rest) or not rest:
        raise WatchdogError(f"{name} is a binary file, not a log. Pass vLLM's output as text or .gz.")


def _timed(reader: "LogReader", chunks: Iterator[bytes]) -> Iterator[tuple[float, "LogEvent"]]:
    """Each event with its place among other files' events. A failure with no time goes after them all."""

    def events() -> Iterator["LogEvent"]:
        for chunk in chunks:
            yield from reader.feed(chunk)
        yield from reader.finish()

    for event in events():
        yield (event.time if event.time is not None else math.inf if event.kind else 0), event


@contextmanager
def _progress(files: list[Path]) -> Iterator[Callable[[int], None]]:
    total = sum(path.stat().st_size for path in files if path.is_file())
    if total < _PROGRESS_FROM or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda count: bar.advance(task, count)
