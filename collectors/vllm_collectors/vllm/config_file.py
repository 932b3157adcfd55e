"""Reads the YAML file that vLLM's --config names, as the options that it stands for."""

import json
import os
import stat
import threading

from vllm_collectors.system.server_files import ServerFiles

_MAX_BYTES = 1 << 20
_SECONDS = 2.0


def read_config(files: ServerFiles, path: str, read_by: float) -> tuple[str, ...] | None:
    """Its options. None if it cannot be read in time, or has changed since `read_by`, when the server had read it."""
    found: list[tuple[str, ...] | None] = []
    # A dead mount blocks for good, and must not take the process table along.
    reader = threading.Thread(target=lambda: found.append(_read(files, path, read_by)), name="config", daemon=True)
    reader.start()
    reader.join(_SECONDS)
    return found[0] if found else None


def _read(files: ServerFiles, path: str, read_by: float) -> tuple[str, ...] | None:
    import yaml  # few servers have such a file, and the rest need not pay for the import

    try:
        found = os.stat(path := files.path(path))
        if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_BYTES or found.st_mtime > read_by:
            return None
        with open(path, "rb") as file:
            settings = yaml.safe_load(file)
        return tuple(word for name, value in settings.items() for word in _as_option(name, value))
    except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError):
        return None


def _as_option(name: object, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
