"""Models whose weights do not arrive, or arrive slowly."""

import contextlib
import fcntl
import hashlib
import os
import shutil

from tests.real.vllm import MODEL
from tests.support.mounts import throttled_mount


def never_opening(folder):
    model = shutil.copytree(MODEL, folder / "model", ignore=shutil.ignore_patterns("*.safetensors", ".cache"))
    os.mkfifo(model / "model.safetensors")
    return model


def throttled(folder, megabytes_per_second=0):
    """The weights' header always arrives."""
    return throttled_mount(MODEL, folder, megabytes_per_second, free_bytes=1 << 20, suffix=".safetensors")


@contextlib.contextmanager
def download_lock_held(folder):
    """Gives the lock, and the options of a server that wants it. It needs the hub: vLLM locks only a download."""
    name = "distilbert-distilgpt2"
    lock = folder / f"{hashlib.sha256(name.encode()).hexdigest()}{name}.lock"
    online = {"model": "distilbert/distilgpt2", "env": {"HF_HUB_OFFLINE": "0", "HF_HOME": str(folder / "hub")}}
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        yield lock, online
