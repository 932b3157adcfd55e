"""throttled_folder.py FOLDER MOUNT PACE: mounts a model whose weights arrive at the MB/s in the file PACE."""

import os
import sys
import time
from pathlib import Path

import fuse

HEADER_BYTES = 1 << 20


class Throttled(fuse.Operations):
    def __init__(self, folder, pace):
        self.folder, self.pace = folder, Path(pace)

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
        while path.endswith(".safetensors") and offset >= HEADER_BYTES:
            speed = float(self.pace.read_text() or 0) * 1e6
            time.sleep(size / speed if speed else 0.2)
            if speed:
                break
        return os.pread(handle, size, offset)


if __name__ == "__main__":
    folder, mount, pace = sys.argv[1:]
    fuse.FUSE(Throttled(folder, pace), mount, foreground=True, ro=True, nothreads=True, kernel_cache=True)
