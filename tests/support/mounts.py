"""A real mount that a test can slow down or kill."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

from tests.support.programs import Program
from tests.support.waiting import need, wait_for


@dataclass(frozen=True)
class Mount:
    path: Path
    pace: Path  # holds MB/s
    daemon: int  # stop it, and the mount is dead


@contextlib.contextmanager
def throttled_mount(source, folder, megabytes_per_second, *, free_bytes=0, suffix=""):
    """At a pace of 0, one read blocks and everything queues behind it."""
    has_fuse = shutil.which("fusermount") and find_library("fuse") and os.access("/dev/fuse", os.W_OK)
    need(has_fuse, "needs FUSE: run .ci/install-packages as root")
    mount, pace = folder / "mount", folder / "pace"
    mount.mkdir(exist_ok=True)
    pace.write_text(str(megabytes_per_second))
    script = Path(__file__).with_name("throttled_folder.py")
    with Program([sys.executable, script, source, mount, pace, free_bytes, suffix], folder / "fuse.log") as daemon:
        wait_for(mount.is_mount, "the mount")
        try:
            yield Mount(mount, pace, daemon.pid)
        finally:
            pace.write_text("1000")
            os.kill(daemon.pid, signal.SIGCONT)
            subprocess.run(["fusermount", "-uz", mount], check=True)
