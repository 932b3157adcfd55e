"""A real mount that a test can slow down or kill."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.programs import Program
from tests.support.waiting import need, wait_for


@contextlib.contextmanager
def throttled_mount(source, folder, megabytes_per_second, *, free_bytes=0, suffix=""):
    """Gives the mount and the file that holds its pace. At 0, one read blocks and everything queues behind it."""
    need(shutil.which("fusermount") and os.path.exists("/dev/fuse"), "needs FUSE 2: Debian's fuse and libfuse2")
    mount, pace = folder / "mount", folder / "pace"
    mount.mkdir()
    pace.write_text(str(megabytes_per_second))
    script = Path(__file__).with_name("throttled_folder.py")
    with Program([sys.executable, script, source, mount, pace, free_bytes, suffix], folder / "fuse.log"):
        wait_for(mount.is_mount, "the mount")
        try:
            yield mount, pace
        finally:
            pace.write_text("1000")
            subprocess.run(["fusermount", "-uz", mount], check=True)
