import io
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from tests.evidence.captures import MODEL, NOW, STUCK, WAITING, environment, everywhere, hang, idle, incident, stack
from vllm_collectors.observations import Frame, Thread
from vllm_watchdog.evidence.capture import Capture, HostStack, LogExcerpt
from vllm_watchdog.reports.merged_stacks import merge_stacks
from vllm_watchdog.reports.page_parts import log_context
from vllm_watchdog.reports.report import prose, render_report
from vllm_watchdog.reports.terminal import print_verdict
from vllm_watchdog.verdict import (
    Circumstances,
    Evidence,
    Happening,
    InFlight,
    Occurrence,
    RequestInFlight,
    State,
    Verdict,
)

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = (
    "<img src=x onerror=alert(1)>",
    "``` \n# heading\n[link](http://127.0.0.1) ![picture](x) **bold** __init__ ~~gone~~",
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202e\r````",
    "- `half <b>a span",
    "1. item &lt; \\",
)


def leaves(branches):
    return [leaf for branch in branches for leaf in (leaves(branch.children) if branch.children else [branch])]


def ranks_of(branch):
    return [process.rank for process in branch.processes]


@pytest.mark.parametrize("ranks", [2, 8, 64, 320])
def test_a_hang_takes_under_sixty_lines_at_any_size(ranks):
    report = render_report(hang(ranks))
    assert len(report.splitlines()) < 60
    in_order = ["is stalled", "Culprit: rank 1, pid 103 on node-0", "## Evidence", "## What to try", "## Stacks"]
    assert [report.index(words) for words in in_order] == sorted(report.index(words) for words in in_order)
    assert "vllm 0.11.0, torch 2.8.0" in report
    assert "8 x NVIDIA H100" in report
    assert "vllm serve some/model --api-key [removed]\n" in report


def test_ranks_with_equal_stacks_appear_once_and_the_culprit_first():
    stacks = render_report(hang(64, 37)).partition("## Stacks")[2]
    assert stacks.count("GroupCoordinator.all_reduce") == stacks.count("Block.forward") == 1
    assert stacks.index("rank 37: stuck  <== CULPRIT") < stacks.index("ranks 0-36, 38-63: waiting for peers")
    assert "_call_impl" not in stacks


def test_when_all_ranks_wait_alike_none_is_marked():
    report = render_report(hang(8, stuck=None))
    assert "Culprit: not proven" in report
    assert "ranks 0-7: waiting for peers" in report
    assert "CULPRIT" not in report


def test_idle_ranks_are_one_group_wherever_their_wait_spins():
    [ranks, *_] = leaves(merge_stacks(hang(4, frames_of=lambda rank: idle(860 + rank))))
    assert (ranks_of(ranks), ranks.frames[-1].name) == ([0, 1, 2, 3], "MessageQueue.dequeue")


def test_a_rank_that_reached_the_same_collective_from_another_line_stands_apart():
    elsewhere = (*MODEL, Frame("MLP.forward", "llama.py", 99), *WAITING[-2:])
    found = leaves(merge_stacks(hang(4, frames_of=lambda rank: elsewhere if rank == 2 else WAITING)))
    assert [ranks_of(leaf) for leaf in found[:2]] == [[2], [0, 1, 3]]


def test_a_rank_keeps_its_innermost_frame_when_the_others_pass_through_it():
    [culprit, *_] = leaves(merge_stacks(hang(2, frames_of=lambda rank: WAITING[:-3] if rank else WAITING)))
    assert (ranks_of(culprit), culprit.frames[-1].name) == ([1], "MLP.forward")


def test_the_thread_that_holds_the_work_is_shown_rather_than_the_main_one():
    capture = hang()
    threads = (Thread(name="MainThread", frames=idle(864)[::-1]), Thread(name="runner", frames=STUCK[::-1]))
    moved = HostStack("node-0", replace(stack(103, STUCK), threads=threads))
    assert "| MLP.forward (llama.py:143)" in render_report(replace(capture, stacks=(*capture.stacks, moved)))


def test_ranks_that_all_differ_are_summed_up():
    report = render_report(hang(64, frames_of=lambda rank: (*MODEL, Frame("step", "ops.py", rank))))
    assert "ranks 4-63: in 60 other places" in report
    assert len(report.splitlines()) < 60


def test_after_a_crash_the_stacks_are_those_from_before_the_shutdown():
    capture = hang()
    processes = tuple(replace(each, activity="dead") for each in capture.verdict.processes)
    crashed = replace(
        capture,
        at=NOW + 30,
        verdict=replace(capture.verdict, state=State.CRASHED, processes=processes),
        stacks=(HostStack("node-0", stack(102, (Frame("shutdown", "worker.py", 1),))),),
        stacks_at_incident=capture.stacks,
    )
    report = render_report(crashed)
    assert "rank 0: dead, last seen waiting for peers (stack read 30 s earlier)" in report
    assert "shutdown" not in report


def test_a_rank_with_no_stack_is_still_listed():
    capture = hang()
    report = render_report(replace(capture, stacks=capture.stacks[:-1]))
    assert "rank 1: working in MLP.forward (llama.py:143), no stack" in report


@pytest.mark.parametrize("state", State)
def test_a_capture_with_nothing_but_a_state_has_a_report(state):
    report = render_report(Capture(at=NOW, verdict=Verdict(state=state, summary="Some words.")))
    assert report.startswith("# vLLM")
    assert "Some words." in report


def test_a_mismatch_between_nodes_comes_before_the_advice():
    nodes = environment("node-0"), environment("node-1", versions={"torch": "2.7.1"})
    report = render_report(replace(hang(16), environments=nodes))
    assert report.index("Nodes differ in torch: 2.8.0 on node-0; 2.7.1 on node-1.") < report.index("## What to try")


@pytest.mark.parametrize("text", MARKUP)
def test_outside_text_changes_no_structure_and_holds_no_control_character(text):
    report = render_report(everywhere(text))
    tokens, harmless = MARKDOWN.parse(report), MARKDOWN.parse(render_report(everywhere("harmless")))
    assert [token.type for token in tokens] == [token.type for token in harmless]
    assert {child.type for token in tokens for child in token.children or ()} <= {"text", "code_inline"}
    assert report.replace("\n", "").isprintable()


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(st.text("`*_[]()<>!#&\\~-+=|:.1a \t\n", max_size=30))
def test_any_sentence_stays_one_paragraph_of_text_and_code(text):
    tokens = MARKDOWN.parse(prose(text))
    assert [token.type for token in tokens] in ([], ["paragraph_open", "inline", "paragraph_close"])
    assert {child.type for token in tokens for child in token.children or ()} <= {"text", "code_inline"}


def test_plain_sentences_are_left_alone_and_mentions_are_not():
    sentence = "Rank 1 waits in all_reduce (x.py:3) since 05:42:44; run `vllm-watchdog doctor`."
    assert prose(sentence) == sentence
    assert prose("Ask @someone about #12.") == "Ask `@someone` about `#12`."


def test_the_log_shows_the_first_report_of_the_latest_failure():
    lines = ["earlier life: Error: boom", *["quiet"] * 300, "rank 1: Error: boom", "engine: Error: boom"]
    fault = incident(summary="", evidence=(Evidence("log", "Error: boom [2 times]", 302, "a.log"),))
    verdict = Verdict(state=State.CRASHED, summary="", incident=fault)
    logs = LogExcerpt("b.log", "other: Error: boom"), LogExcerpt("a.log", "\n".join(lines))
    found = log_context(Capture(at=NOW, verdict=verdict, logs=logs))
    assert found.lines[found.cause - 1 :] == ["quiet", "rank 1: Error: boom", "engine: Error: boom"]


def test_a_hang_shows_the_end_of_the_log_without_health_checks():
    text = "last words\n" + 'INFO: 127.0.0.1:1 - "GET /metrics HTTP/1.1" 200 OK\n' * 50
    found = log_context(replace(hang(), logs=(LogExcerpt("a.log", text),)))
    assert (found.lines, found.cause) == (["last words"], None)


def eventful(capture):
    known = Circumstances(model="acme/tern", versions={"vllm": "0.32.0"}, namespace="team", image="vllm:x")
    steps = [Occurrence.BEGAN, Occurrence.OPENED, *[Occurrence.CHANGED] * 30, Occurrence.SERVED_AGAIN]
    found = replace(
        capture.verdict.incident,
        start_was_seen=False,
        resolved_at=NOW + 60,
        history=tuple(Happening(NOW + index, what, f"It {what}.") for index, what in enumerate(steps)),
        in_flight=InFlight(connections=64, requests=tuple(RequestInFlight(id=f"r{n}", age=30) for n in range(64))),
        circumstances=known,
    )
    return replace(capture, verdict=replace(capture.verdict, incident=found, circumstances=known))


def in_a_terminal(capture):
    console = Console(file=io.StringIO(), width=200)
    print_verdict(capture.verdict, console)
    return console.file.getvalue()


@pytest.mark.parametrize("render", [render_report, in_a_terminal])
def test_the_context_comes_first_and_a_long_record_is_cut_to_its_ends(render):
    text = render(eventful(hang()))
    assert next(filter(None, text.splitlines()[1:])) == "vLLM 0.32.0, model acme/tern"
    said = [
        "07:59:39 UTC or earlier (the start was not seen)",
        "2027-01-15 08:01:00 UTC",
        "08:00:00 It began.",
        "08:00:32 It served_again.",
        "Open connections: 64",
        "r0, 30 s old",
        "and 61 more",
        "namespace team, image vllm:x",
        "vllm-watchdog runbook engine_stall",
    ]
    assert [words for words in said if words not in text] == []
    assert len(text.splitlines()) - len(render(hang()).splitlines()) < 20


def test_a_history_that_only_repeats_the_start_is_left_out():
    capture = eventful(hang(320))
    fresh = replace(capture.verdict.incident, history=capture.verdict.incident.history[:2])
    report = render_report(replace(capture, verdict=replace(capture.verdict, incident=fresh)))
    assert "History" not in report
    assert len(report.splitlines()) < 60


@pytest.mark.parametrize("text", MARKUP)
def test_outside_text_in_the_context_and_the_record_stays_text(text):
    def kinds_of_token(text):
        known = Circumstances(model=text, namespace=text)
        record = {"history": (Happening(NOW, Occurrence.EXITED, text),), "circumstances": known}
        found = incident(summary="", in_flight=InFlight(requests=(RequestInFlight(id=text),)), **record)
        capture = replace(hang(), verdict=Verdict(state=State.CRASHED, summary="", incident=found, circumstances=known))
        assert "\x1b" not in in_a_terminal(capture)
        tokens = MARKDOWN.parse(render_report(capture))
        assert {child.type for token in tokens for child in token.children or ()} <= {"text", "code_inline"}
        return [token.type for token in tokens]

    assert kinds_of_token(text) == kinds_of_token("harmless")
