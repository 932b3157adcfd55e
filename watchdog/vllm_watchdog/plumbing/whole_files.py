"""Writes a file whole or not at all, so that neither a reader nor a crash ever meets half of one."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

_PARTIAL = ".partial"
_ABANDONED_AFTER = 600.0  # a younger one may be another watchdog's, still being written


def write_whole(path: Path, data: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(_PARTIAL, ".", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    except OSError:
        Path(partial).unlink(missing_ok=True)
        raise


def remove_abandoned_writes(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for partial in folder.glob(f".*{_PARTIAL}"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
