"""throttled_folder.py FOLDER MOUNT PACE FREE SUFFIX: mounts FOLDER.

Past their first FREE bytes, files that end in SUFFIX arrive at the MB/s in the file PACE.
"""

import os
import sys
import time
from pathlib import Path

import fuse


class Throttled(fuse.Operations):
    def __init__(self, folder, pace, free_bytes, suffix):
        self.folder, self.pace, self.free_bytes, self.suffix = folder, Path(pace), int(free_bytes), suffix

    def readdir(self, path, handle):
        return os.listdir(self.folder + path)

    def getattr(self, path, handle=None):
        found = os.stat(self.folder + path)
        return {"st_mode": found.st_mode, "st_size": found.st_size, "st_nlink": 1}

    def open(self, path, flags):
        return os.open(self.folder + path, os.O_RDONLY)

    def release(self, path, handle):
        os.close(handle)

    def read(self, path, size, offset, handle):
        while path.endswith(self.suffix) and offset >= self.free_bytes:
            speed = float(self.pace.read_text() or 0) * 1e6
            time.sleep(size / speed if speed else 0.2)
            if speed:
                break
        return os.pread(handle, size, offset)


if __name__ == "__main__":
    folder, mount, *throttle = sys.argv[1:]
    fuse.FUSE(Throttled(folder, *throttle), mount, foreground=True, ro=True, nothreads=True, kernel_cache=True)
