import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.logs import savings
from tests.logs.reading import (
    EXPECTED,
    ILLEGAL,
    PEER_LOST,
    answer,
    engine_start,
    error,
    events_of,
    fault,
    lines_of,
    record,
    recorded,
    started,
    story_of,
    traceback,
    verdict_of,
    worker_dies,
    worker_raises,
)
from vllm_watchdog.diagnosis.from_log.story import LogStory, absorb
from vllm_watchdog.knowledge.names import LineRole
from vllm_watchdog.logs.catalogue import load_catalogue
from vllm_watchdog.logs.events import LogEvent
from vllm_watchdog.logs.reader import LogReader
from vllm_watchdog.logs.tracebacks import FRAME_LIMIT
from vllm_watchdog.plumbing.codec import from_json, to_json
from vllm_watchdog.privacy.plain_text import LINE_LIMIT, Decoder

CHATTER = [f"node-a:9:9 [0] NCCL INFO Channel {n % 24:02}/0 : 0[0] -> 1[1] via P2P/IPC" for n in range(2500)]
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_recorded_log_gives_its_fault(name):
    assert answer(recorded(name)) == EXPECTED[name]


@pytest.mark.parametrize("way", savings.KEEPING_LINE_NUMBERS)
def test_a_log_saved_another_way_gives_the_same_fault_and_line(way):
    save = savings.KEEPING_LINE_NUMBERS[way]
    assert {name: answer(save(lines_of(name))) for name in EXPECTED} == EXPECTED


@pytest.mark.parametrize("way", savings.MOVING_LINES)
def test_a_log_whose_lines_were_rearranged_gives_the_same_fault(way):
    save = savings.MOVING_LINES[way]
    for name, expected in EXPECTED.items():
        assert answer(save(lines_of(name)))[:3] == expected[:3], name


@pytest.mark.parametrize("seed", range(12))
def test_chunks_of_any_size_give_the_same_events(seed):
    rng = random.Random(seed)
    save = rng.choice([savings.plain, savings.encoded("utf-16"), savings.wrapped(80), savings.cri_in_parts])
    lines = lines_of(rng.choice(list(EXPECTED)))
    cut = rng.randrange(len(lines))
    data = save([*lines[:cut], *CHATTER[: 2500 * (seed % 2)], *lines[cut:]])
    reader, events, position = LogReader(load_catalogue(), "test.log"), [], 0
    while position < len(data):
        size = rng.choice([1, 2, 3, 50, 700, 9000])
        events += reader.feed(data[position : position + size])
        position += size
    assert events + reader.finish() == events_of(data)


@quick
@given(st.lists(st.sampled_from(lines_of("worker-killed")).map(str.encode) | st.binary(max_size=60), max_size=30))
def test_any_bytes_give_events_and_a_story_that_survive_json(rows):
    events = events_of(b"\n".join(rows))
    story = absorb(LogStory(), events)
    assert [from_json(LogEvent, to_json(event)) for event in events] == events
    assert from_json(LogStory, to_json(story)) == story


def test_a_fault_among_skipped_chatter_has_the_line_that_grep_gives():
    log = [*started(), *CHATTER, *worker_raises("Worker_TP1 pid=9", "KeyError: 3"), *CHATTER]
    assert answer(log) == ("crashed", "engine_exception", 1, log.index(log[-2501]) + 1)


def test_interleaved_tracebacks_stay_with_their_own_rank():
    rows = zip(
        worker_raises("Worker_TP0 pid=8", PEER_LOST),
        worker_raises("Worker_TP1 pid=9", "Odd: one out", "vllm/model_executor/layers/mlp.py:forward"),
        strict=True,
    )
    incident = verdict_of([*started(), *itertools.chain(*rows)]).incident
    assert incident.summary.startswith("In forward (vllm/model_executor/layers/mlp.py:7), rank 1 raised Odd: one out.")
    assert incident.culprit.pid == 9


def test_a_pause_gives_up_a_finished_traceback_but_not_half_of_one():
    *first, last = worker_raises("Worker_TP1 pid=9", "KeyError: 3")
    reader = LogReader(load_catalogue(), "live", first_line=101)
    assert [event.role for event in reader.feed(savings.plain(first)) + reader.pause()] == [LineRole.FACT]
    (event,) = reader.feed(savings.plain([last])) + reader.pause()
    assert (event.role, event.line, event.text) == (LineRole.CAUSE, 107, "KeyError: 3")


def test_a_phrase_broken_by_a_terminal_keeps_its_rank():
    line = f"[rank1]:[E102 03:00:00.1 ProcessGroupNCCL.cpp:1] watchdog thread terminated with exception: {ILLEGAL}"
    assert answer([line[:-46], line[-46:]]) == ("crashed", "illegal_memory_access", 1, 1)


def test_a_message_glued_to_a_progress_bar_does_not_take_its_rank():
    bar = "(Worker_TP0 pid=8) " + "\rCapturing CUDA graphs:  64%|##  | 3/5 [00:04<00:02,  7.82it/s]" * 5000
    log = [*engine_start(), bar + "Memory access fault by GPU node-2 on address 0x1."]
    assert fault(log) == ("illegal_memory_access", None)
    assert fault([*log, *worker_dies(1, -6)]) == ("illegal_memory_access", 1)


def test_an_endless_line_is_cut_at_the_limit():
    decoder = Decoder()
    for _ in range(50):
        assert decoder.feed(b"x" * 100_000) == b""
    assert len(decoder.finish()) == LINE_LIMIT + 1


def test_a_very_deep_traceback_keeps_its_innermost_frame():
    frames = ["vllm/v1/engine/core.py:run_engine_core", *["a.py:again"] * 5 * FRAME_LIMIT, "b.py:last"]
    summary = verdict_of(error(traceback("RecursionError: too deep", *frames))).summary
    assert summary.startswith("In last (b.py:7) under run_engine_core (vllm/v1/engine/core.py:7), vLLM raised Recurs")


def test_a_storm_of_consequences_neither_grows_the_story_nor_hides_a_late_cause():
    dead = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
    storm = [row for pid in range(300) for row in error([dead], f"APIServer pid={pid}")]
    log = [*started(), *storm, *worker_raises("Worker_TP1 pid=999", f"RuntimeError: {ILLEGAL}")]
    assert len(story_of(log).fatal) == 97
    assert fault(log) == ("illegal_memory_access", 1)


def test_copies_of_a_record_deep_in_a_log_are_read_once_and_keep_the_count_of_lines():
    log = [*started(), *CHATTER, *[record("vLLM is using nccl==2.27.5")] * 50, *worker_dies(1)]
    assert [event.signature for event in events_of(log)].count("nccl-version") == 1
    assert answer(log) == ("crashed", "worker_died", 1, len(log))
