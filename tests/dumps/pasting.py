"""Writes dumps as py-spy prints them, and reads them as `diagnose` does."""

import json
from pathlib import Path

from tests.logs.reading import diagnose_logs
from vllm_watchdog.dumps.reader import DumpReader
from vllm_watchdog.dumps.samples import SampleStore
from vllm_watchdog.privacy.redaction import Redactor

WRITTEN = Path(__file__).parent / "written"
MODULE = ("<module>", "<string>", 1)
IN_WORKER = (("worker_busy_loop", "vllm/v1/executor/multiproc_executor.py", 9), MODULE)
COMPILING = (("compile", "triton/compiler/compiler.py", 3), *IN_WORKER)
WAITING = (("all_reduce", "torch/distributed/distributed_c10d.py", 5), *IN_WORKER)
IDLE = (("dequeue", "vllm/distributed/device_communicators/shm_broadcast.py", 7), *IN_WORKER)
SERVING = (("run", "asyncio/runners.py", 118), MODULE)


def as_text(pid, command, frames, parent=None):
    header = f"Process {pid}: {command}\nPython v3.12.3 (/usr/bin/python3.12)\n"
    header += f"Parent Process {parent[0]}: {parent[1]}\n" if parent else ""
    rows = "".join(f"    {name} ({file}{f':{line}' if line else ''})\n" for name, file, line in frames)
    return f'{header}\nThread {pid} (active): "MainThread"\n{rows}\n'


def as_json(pid, frames, address=1, **options):
    secret = [{"name": "prompt", "addr": 1, "arg": True, "repr": '"} CUDA error: an illegal memory access {"'}]
    rows = [
        {"name": name, "filename": file, "short_filename": None, "line": line, "locals": secret}
        for name, file, line in frames
    ]
    thread = {"pid": pid, "thread_id": address, "thread_name": "MainThread", "os_thread_id": pid, "active": True}
    return json.dumps([thread | {"owns_gil": False, "frames": rows}], **{"indent": 2} | options) + "\n"


def launcher(options):
    return as_text(1, f"/usr/bin/python3 /usr/bin/vllm serve some/model {options}", SERVING)


def read(text, chunk_size=1 << 20):
    """The processes, and what is left for the log reader."""
    store, data = SampleStore(Redactor()), text.encode()
    chunks = (data[start : start + chunk_size] for start in range(0, len(data), chunk_size))
    rest = b"".join(DumpReader("paste", store).without_dumps(chunks))
    return store.processes(), rest.decode()


def verdict_on(folder, *texts, **options):
    paths = [folder / f"paste-{index}" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return diagnose_logs(paths, **options)


def blamed(verdict):
    culprit = verdict.incident.culprit
    return culprit and (culprit.rank, culprit.pid)
