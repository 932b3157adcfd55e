"""Asks each rank for a PyTorch Flight Recorder dump, where the server was set up for that, and reads them."""

import contextlib
import json
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from vllm_collectors.devices import flight_dump
from vllm_collectors.observations import Attachment, FlightRecord
from vllm_collectors.system.commands import CommandError, Commands
from vllm_collectors.system.server_files import ServerFiles

_WRITTEN_WITHIN = 3.0  # PyTorch looks at its pipe once a second
_READ_SECONDS = 5.0
# vLLM's own timeout is 300 s, and an older dump belongs to another fault.
_MAX_AGE_SECONDS = 300.0


def flight_records(
    files: ServerFiles, environ: Mapping[str, str], ranks: Sequence[int], commands: Commands
) -> Iterator[FlightRecord | Attachment]:
    asked_at = time.time()
    pipe = environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
    asked = {rank for rank in ranks if pipe and _ask(files.path(f"{pipe}{rank}.pipe"))}
    if asked:
        time.sleep(_WRITTEN_WITHIN)
    for rank in ranks:
        since = asked_at - 1 if rank in asked else max(files.started_at, asked_at - _MAX_AGE_SECONDS)
        paths = (files.path(f"{prefix}{rank}") for prefix in _prefixes(environ))
        if path := next((path for path in paths if files.is_newer(path, since)), None):
            yield _read(path, rank, commands)


def _prefixes(environ: Mapping[str, str]) -> list[str]:
    if chosen := environ.get("TORCH_FR_DUMP_TEMP_FILE") or environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        return [chosen]
    # The default names are shared by every job on the host, so they are read only after asking.
    cache = environ.get("XDG_CACHE_HOME") or f"{environ.get('HOME', '/root')}/.cache"
    defaults = [f"{cache}/torch/comm_lib_trace_rank_", "/tmp/nccl_trace_rank_"]
    return defaults if "TORCH_NCCL_DEBUG_INFO_PIPE_FILE" in environ else []


def _ask(pipe: str) -> bool:
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.lstat(pipe).st_mode):
            with open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as writer:
                return bool(writer.write(b"1"))
    return False


def _read(path: str, rank: int, commands: Commands) -> FlightRecord | Attachment:
    try:
        output = commands.run(path, [sys.executable, "-I", "-S", flight_dump.__file__, path], _READ_SECONDS)
        if output.status == 0:
            groups = {name: (number, operation) for name, (number, operation) in json.loads(output.stdout).items()}
            return FlightRecord(rank=rank, last_collectives=groups)
        reason = output.stderr.decode(errors="replace")
    except CommandError as error:
        reason = str(error)
    text = f"The dump could not be read: {reason.strip()}\nTry PyTorch's torchfrtrace on it."
    return Attachment(name=f"flight-recorder-rank{rank}.txt", text=text)
