"""Tells a bundle from a log. It is apart from the bundle's reader, which takes long to import."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

_GZIP_MAGIC = b"\x1f\x8b"


def is_bundle(path: Path) -> bool:
    """A tar, gzipped or not, whatever it was named on the way here."""
    if path.name.endswith((".tar.gz", ".tgz")):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    try:
        with unzipped(path) as file:
            return file.read(512)[257:262] == b"ustar"
    except (OSError, EOFError, zlib.error):
        return False


@contextlib.contextmanager
def unzipped(path: Path) -> Iterator[io.BufferedIOBase]:
    """Some browsers and mail gateways take the gzip layer off."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
