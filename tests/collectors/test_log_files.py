import errno
import os
import random

import pytest

from vllm_collectors.logs import files, follower
from vllm_collectors.logs.files import LogFileCollector
from vllm_collectors.observations import LogChunk, Problem, ProcessTable


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SEARCH_INTERVAL", 0)
    return tmp_path / "vllm.log"


def follow(pattern):
    collector = LogFileCollector([str(pattern)], lambda: ProcessTable(at=0))
    return lambda: list(collector.collect())


def live(items):
    return b"".join(item.data for item in items if isinstance(item, LogChunk) and not item.is_backlog)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def test_what_was_there_before_is_backlog_and_the_rest_is_live(log):
    log.write_bytes(b"old\n")
    read = follow(log)
    assert [(chunk.data, chunk.is_backlog) for chunk in read()] == [(b"old\n", True)]
    append(log, b"new\n")
    assert live(read()) == b"new\n"
    assert [chunk.data for chunk in read()] == [b""]


def test_a_file_that_appears_later_is_live_from_its_start(log):
    read = follow(log.parent / "*.log")
    assert "No file matches" in read()[0].text
    log.write_bytes(b"first\n")
    assert live(read()) == b"first\n"


@pytest.mark.parametrize("seed", range(10))
def test_rotation_truncation_and_deletion_lose_and_repeat_nothing(log, seed):
    chance, read, seen, written = random.Random(seed), follow(f"{log}*"), b"", b""
    log.touch()
    read()
    for number in range(40):
        action = chance.choice(["rename", "copy and truncate", "delete", "none"])
        if action == "rename":
            log.rename(f"{log}.{number}")
        elif action == "copy and truncate":
            (log.parent / f"{log.name}.{number}").write_bytes(log.read_bytes())
            log.write_bytes(b"")
        elif action == "delete":
            log.unlink()
        written += (line := b"line %d %s\n" % (number, b"x" * chance.randrange(200)))
        append(log, line)
        seen += live(read())
    assert seen == written


def test_a_flood_is_skipped_with_its_size_and_line_numbers_stay_true(log, monkeypatch):
    monkeypatch.setattr(follower, "MAX_LAG_BYTES", 10_000)
    monkeypatch.setattr(follower, "BACKLOG_BYTES", 1000)
    log.touch()
    read = follow(log)
    read()
    append(log, b"".join(b"%d\n" % number for number in range(1, 20_000)))
    [chunk] = read()
    assert int(chunk.data.split()[0]) == chunk.restart_at_line
    assert chunk.skipped_bytes + len(chunk.data) == log.stat().st_size


def test_a_pipe_is_never_read(log):
    os.mkfifo(log)
    [problem] = follow(log)()
    assert isinstance(problem, Problem)
    assert "not a regular file" in problem.text


def test_a_read_error_is_a_problem_and_once_it_has_passed_a_rotation_is_live_again(log, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    log.touch()
    read = follow(log)
    read()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", fail)
        assert "Input/output error" in read()[0].text
    append(log, b"back\n")
    assert live(read()) == b"back\n"
    log.rename(f"{log}.1")
    log.write_bytes(b"fresh\n")
    assert live(read()) == b"fresh\n"


@pytest.mark.parametrize("zeros", [5000, follower.CHUNK_BYTES + 1, 2 * follower.CHUNK_BYTES + 3])
def test_a_log_truncated_under_its_writer_is_read_past_the_zeros(log, zeros):
    log.write_bytes(b"old\n")
    read = follow(log)
    read()
    log.write_bytes(bytes(zeros) + b"new\n")
    assert live(read()) == b"new\n"
