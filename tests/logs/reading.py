"""Short ways to write a log and to read it."""

import io
import sys
from dataclasses import replace
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from vllm_watchdog.cli import main
from vllm_watchdog.commands.diagnose import diagnose_files
from vllm_watchdog.diagnosis.from_log.story import LogStory, absorb
from vllm_watchdog.diagnosis.from_log.verdict import judge_lives, read_lives
from vllm_watchdog.evidence.setup import Setup
from vllm_watchdog.logs.catalogue import load_catalogue
from vllm_watchdog.logs.reader import LogReader

RECORDED = Path(__file__).parent / "recorded"
# Real vLLM on CPU, broken on purpose: the state, kind, rank and line that each log must give.
EXPECTED = {
    "stopped": ("stopped", None, None, None),
    "worker-killed": ("crashed", "worker_died", 1, 68),
    "rank-raises": ("crashed", "engine_exception", 1, 92),
    "bad-interface": ("crashed", "network_config", None, 47),
    "weights-never-open": ("stalled", "weight_load_hang", None, 33),
    "stall-0.11": ("stalled", "engine_stall", None, 126),
}
ILLEGAL = "CUDA error: an illegal memory access was encountered"
PEER_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [192.0.2.7]:2163"


def recorded(name):
    return (RECORDED / f"{name}.log").read_bytes()


def lines_of(name):
    return recorded(name).decode().removesuffix("\n").split("\n")


def events_of(log):
    reader = LogReader(load_catalogue(), "test.log")
    data = log if isinstance(log, bytes) else "".join(f"{line}\n" for line in log).encode()
    return reader.feed(data) + reader.finish()


def run(*arguments, stdin=b""):
    """Runs `vllm-watchdog diagnose` in this process, which saves half a second of imports."""
    streams = [io.TextIOWrapper(io.BytesIO(data), "utf-8", write_through=True) for data in (stdin, b"", b"")]
    with pytest.MonkeyPatch.context() as patch:
        for name, stream in zip(("stdin", "stdout", "stderr"), streams, strict=True):
            patch.setattr(sys, name, stream)
        patch.setattr(sys, "argv", ["vllm-watchdog", "diagnose", *map(str, arguments)])
        patch.setattr("gc.freeze", lambda: None)
        with pytest.raises(SystemExit) as ended:
            main()
    return CompletedProcess(arguments, ended.value.code, *(stream.buffer.getvalue() for stream in streams[1:]))


def story_of(log):
    return absorb(LogStory(), events_of(log))


def judge_log(events):
    return judge_lives(read_lives(events))


def verdict_of(log):
    verdict = judge_log(events_of(log))
    return replace(verdict, incident=verdict.incident and Setup().added_to(verdict.incident, frozenset()))


def answer(log):
    verdict = verdict_of(log)
    if not (incident := verdict.incident):
        return verdict.state, None, None, None
    return verdict.state, incident.kind, incident.culprit and incident.culprit.rank, incident.evidence[0].line


def fault(log):
    return answer(log)[1:3]


def record(message, who="", level="INFO", origin="core.py:1", at="03:00:00"):
    return f"{f'({who}) ' if who else ''}{level} 01-02 {at} [{origin}] {message}"


def engine_start(tp=2, pp=1, dp=1, engine="a V1"):
    sizes = f"tensor_parallel_size={tp}, pipeline_parallel_size={pp}, data_parallel_size={dp}"
    return [record(f"Initializing {engine} LLM engine (v0.11.2) with config: model='m', {sizes}")]


def started(**sizes):
    return [*engine_start(**sizes), "INFO:     Application startup complete."]


def stats(tokens, running, cache=1.0, at="03:00:00", waiting="0 reqs"):
    return record(
        f"Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tokens:.1f} tokens/s, "
        f"Running: {running} reqs, Waiting: {waiting}, GPU KV cache usage: {cache}%",
        origin="loggers.py:2",
        at=at,
    )


def traceback(exception, *frames):
    rows = ["Traceback (most recent call last):"]
    for frame in frames:
        file, function = frame.split(":")
        rows += [f'  File "/lib/{file}", line 7, in {function}', "    call()"]
    return rows + exception.split("\n")


def error(rows, who="", origin="multiproc_executor.py:8", at="03:00:00"):
    return [record(row, who, "ERROR", origin, at) for row in rows]


def worker_raises(who, exception, frame="vllm/v1/worker/gpu_model_runner.py:execute_model", at="03:00:00"):
    rows = traceback(exception, "vllm/v1/executor/multiproc_executor.py:worker_busy_loop", frame)
    return error(["WorkerProc hit an exception.", *rows], who, at=at)


def worker_dies(index, code=-9, who="EngineCore pid=5"):
    message = f"Worker proc VllmWorker-{index} died unexpectedly (exit code: {code}), shutting down executor."
    return error([message], who, "multiproc_executor.py:3")


def times_out(rank, completed, group=3):
    header = f"[rank{rank}]:[E102 03:10:00.1 ProcessGroupNCCL.cpp:6]"
    return [
        f"{header} [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={completed + 1}, OpType=X)",
        f"{header} [PG ID 2 PG GUID {group} Rank 0]  failure detected by watchdog at work sequence id: {completed + 1} "
        f"PG status: last enqueued work: 99, last completed work: {completed}",
    ]


def diagnose_logs(paths, signatures=(), redact=()):
    return diagnose_files(paths, signatures, redact)[0]
