"""Sums up PyTorch Flight Recorder dumps. A program of its own, since a pickle can ask for any amount of memory."""

import io
import json
import pickle
import resource
import sys
from typing import Any, NoReturn

MAX_BYTES = 32 << 20
_MAX_MEMORY = 1 << 30
_MAX_GROUPS = 256


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it refers to a class, and a dump holds plain data only")


def last_collectives(data: bytes) -> dict[str, tuple[int, str]]:
    """For each process group, the number and the name of the last collective that this rank entered."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    dump: Any = _PlainData(io.BytesIO(data)).load()
    last: dict[str, tuple[int, str]] = {}
    for entry in dump.get("entries", ()):
        if not entry.get("is_p2p") and len(last) < _MAX_GROUPS:
            group = str(entry["process_group"][0])[:80]
            last[group] = max(
                last.get(group, (0, "")), (int(entry["collective_seq_id"]), str(entry["profiling_name"])[:80])
            )
    return last


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    try:
        with open(sys.argv[1], "rb") as file:
            print(json.dumps(last_collectives(file.read(MAX_BYTES + 1))))
    except Exception as error:  # unpickling can raise anything
        sys.exit(f"{type(error).__name__}: {error}"[:200])


if __name__ == "__main__":
    main()
