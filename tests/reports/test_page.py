"""What the pages show, in a real browser."""

import re
from dataclasses import replace

import pytest

from tests.evidence.captures import NOW, environment, everywhere, hang
from tests.reports.pages import at_work, eventful, probed
from tests.support.programs import bundle_files
from vllm_watchdog.evidence.capture import Capture, LogExcerpt
from vllm_watchdog.reports import page_parts
from vllm_watchdog.reports.page import (
    ServerName,
    render_gone_page,
    render_node_page,
    render_page,
    render_past_page,
    server_name,
)
from vllm_watchdog.reports.page_parts import log_context
from vllm_watchdog.storage.bundle import build_bundle
from vllm_watchdog.verdict import Kind, NodeStatus, ServerSummary, State, Verdict

# The lowest contrast between any text and what is behind it, as WCAG defines it.
WORST_CONTRAST = """(() => {
  const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
  const light = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const linear = (v) => (v <= 10 ? v / 3294 : (v / 269 + 0.0521) ** 2.4);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) => {
    const colour = getComputedStyle(each).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(each.parentElement) : colour;
  };
  const ratios = [...document.querySelectorAll("main *")]
    .filter((each) => each.textContent)
    .map((each) => light(getComputedStyle(each).color) / light(behind(each)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
})()"""


@pytest.fixture
def show(browser, tmp_path):
    """Opens a bundle's report.html, as someone who was sent the bundle would."""

    def open_report(capture, **options):
        path = tmp_path / "report.html"
        path.write_bytes(bundle_files(build_bundle(capture).data)["report.html"])
        browser.open(path.as_uri(), **options)
        assert browser.requests() == [path.as_uri()]
        assert browser.complaints() == []

    return open_report


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize(("ranks", "width"), [(2, 1200), (64, 1200), (64, 400)])
def test_the_culprit_stands_out_and_everything_is_legible(browser, show, ranks, width, scheme):
    show(hang(ranks, ranks - 1), scheme=scheme, width=width)
    assert browser.texts("h1") == ["vLLM is stalled"]
    assert len(browser.texts(".tile")) == ranks + 2
    assert browser.texts(".tile.culprit") == [f"rank {ranks - 1} culprit, stuck"]
    assert browser.texts(".branch.culprit .here") == ["MLP.forward llama.py:143"]
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate("document.getElementById('culprit').getBoundingClientRect().bottom") < 400
    assert browser.evaluate(WORST_CONTRAST) >= 4.5
    red = int(re.search(r"\d+", browser.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")


def test_eight_ranks_of_a_host_share_a_row(browser, show):
    show(hang(64, 37))
    tops = browser.evaluate("[...document.querySelectorAll('.tile:not(.unranked)')].map(each => each.offsetTop)")
    assert [tops.count(top) for top in sorted(set(tops))] == [8] * 8


def test_among_many_hosts_the_culprits_comes_first(browser, show):
    show(hang(320, 300))
    assert browser.texts(".host > b")[0] == "node-37"


def test_framework_frames_are_folded_until_asked_for(browser, show):
    show(hang())
    assert not any("_call_impl" in frame for frame in browser.texts(".frames div"))
    browser.evaluate("document.querySelector('.frames summary').click()")
    assert any("_call_impl" in frame for frame in browser.texts(".frames div"))


def test_outside_text_stays_text(browser, show):
    text = '"\'></title></pre><img src=x onerror="document.title=1"><script>document.title=1</script>{{ 7 * 7 }}'
    show(everywhere(f"\x1b[31m{text}"))
    assert browser.evaluate("document.querySelectorAll('img, script, [onerror]').length") == 0
    assert browser.texts(".summary") == browser.texts("#log mark") == [text]
    assert "\x1b" not in browser.evaluate("document.documentElement.outerHTML")


@pytest.mark.parametrize("state", State)
def test_a_capture_with_nothing_but_a_state_has_a_page(state):
    assert "Some words." in render_page(Capture(at=NOW, verdict=Verdict(state=state, summary="Some words.")), [])


def test_a_healthy_page_raises_no_alarm(browser, show):
    show(at_work())
    assert browser.texts("h1") == ["vLLM is serving"]
    assert browser.texts(".culprit, #culprit, .notice, .branch, .summary") == []


def every_page():
    capture = eventful()
    fault = capture.verdict.incident
    incidents = [fault, replace(fault, id="two", kind=Kind.ILLEGAL_MEMORY_ACCESS, resolved_at=NOW + 50)]
    hardware = replace(capture, verdict=replace(capture.verdict, incident=replace(fault, kind=Kind.HARDWARE_FAULT)))
    server = ServerSummary(id="host_8001", pid=7, state=State.STALLED, summary=fault.summary, incident=fault)
    names, departed = {server.id: ServerName("some/model", "port 8001")}, [("team_llama-0_vllm_8000", NOW, 2)]
    return {
        "live": render_page(capture, incidents, "../../"),
        "past": render_past_page(hardware),
        "node": render_node_page(NodeStatus(host="node-0", servers=(server,)), names, departed, NOW),
        "gone": render_gone_page(server.id, incidents, "../../"),
    }


@pytest.mark.parametrize("name", ["live", "past", "node", "gone"])
def test_no_width_cuts_a_word_or_needs_scrolling_sideways(browser, tmp_path, name):
    (tmp_path / "page.html").write_text(every_page()[name])
    browser.open((tmp_path / "page.html").as_uri())
    for width in (320, 390, 768, 901, 1200):
        browser.resize(width)
        assert (width, browser.broken_words()) == (width, [])
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        sentences = "[...document.querySelectorAll('td.wide')].map(each => each.offsetWidth)"
        assert min(browser.evaluate(sentences)) >= 250
    assert browser.evaluate(WORST_CONTRAST) >= 4.5
    ids = browser.evaluate("[...document.querySelectorAll('[id]')].map(each => each.id)")
    assert len(ids) == len(set(ids))


def test_the_top_says_which_server_it_is_and_what_it_runs(browser, show):
    show(eventful())
    assert browser.evaluate("document.title") == "vLLM is stalled · served/name · port 8001 · node-0"
    assert browser.texts("#server") == ["served/name port 8001 on node-0"]
    assert browser.texts("#context") == ["vLLM 0.11.0, platform CUDA, TP 2, attention FLASH_ATTN; namespace team"]


@pytest.mark.parametrize(
    ("options", "port", "address"),
    [
        ((), None, ""),
        ((), 8000, "port 8000"),
        (("--port=8002",), None, "port 8002"),
        (("--uds", "/s"), None, "socket /s"),
    ],
)
def test_an_address_is_shown_only_where_it_was_seen(options, port, address):
    node = environment("node-0", argv=("vllm", "serve", "some/model", *options))
    assert server_name(hang().verdict, node, port) == ServerName("some/model", address, "node-0")


def test_the_record_shows_the_start_the_history_and_every_request_in_flight(browser, show):
    show(eventful())
    assert browser.texts("#began dd") == ["2027-01-15 07:59:39 UTC or earlier (the start was not seen)"]
    assert browser.texts("#history li") == ["07:59:39 Output stopped.", "08:00:00 The incident opened."]
    assert browser.texts("#in-flight li")[:2] == ["Open connections: 12.", "cmpl-0, 30 s old, 512 prompt tokens"]
    browser.evaluate("document.querySelector('#in-flight summary').click()")
    assert len(browser.texts("#in-flight li")) == 1 + 12


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"resolved_at": None}, "no end recorded"),
        ({}, "ended after 48 s"),
        ({"start_was_seen": False}, "ended after 48 s or more"),
        ({"end_was_seen": False}, "ended, after an unknown time"),
    ],
)
def test_the_list_of_incidents_claims_no_length_that_was_not_seen(fields, words):
    past = replace(hang().verdict.incident, **{"began_at": NOW - 48, "resolved_at": NOW, **fields})
    assert f">{words}<" in render_page(at_work(), [past])


def test_the_runbooks_link_works_in_a_bundle(browser, show):
    show(hang())
    browser.evaluate("document.querySelector('#advice a').click()")
    assert "engine_stall" in browser.texts(":target h3")
    assert "--enforce-eager" in browser.texts(":target code")
    assert browser.evaluate("scrollY") > 0


def test_a_tile_gives_the_age_of_an_old_sample(browser, show):
    capture = at_work(16)
    stacks = [each for each in capture.stacks if each.host == "node-0"]
    stacks[3] = replace(stacks[3], stack=replace(stacks[3].stack, at=NOW - 90))
    show(replace(capture, stacks=tuple(stacks)))
    tiles = browser.texts(".tile:not(.unranked)")
    assert tiles[:2] == ["rank 0 idle", "rank 1 idle 90 s earlier"]
    assert tiles[8] == "rank 8 idle age unknown"


def test_the_token_chart_reaches_the_present_and_shows_where_nothing_was_read(browser, show):
    capture = replace(hang(), recording=probed({-60: 0, -58: 100, -56: None, -54: 200, -52: 250, -50: 250, -2: None}))
    assert [each.share for each in page_parts.paces(capture)] == [1, None, None, 0.5, 0, None, None]
    show(capture)
    assert "last read at 07:59:10, 50 s earlier" in browser.texts("#progress")[0]
    assert browser.texts(".paces + .axis span") == ["07:59:00", "08:00:00"]
    assert page_parts.paces(replace(capture, recording=probed({-4: None, -2: None}))) == []


def test_the_logs_end_is_the_latest_that_was_read_and_gives_its_age(browser, show):
    then, now = LogExcerpt("a.log", "older\n", read_at=NOW - 600), LogExcerpt("a.log", "newer\n", read_at=NOW - 8)
    capture = replace(hang(), logs=(now,), logs_at_incident=(then,))
    assert log_context(capture).lines == ["newer"]
    show(capture)
    assert browser.texts("#log-section small") == ["a.log, read at 07:59:52 UTC, 8 s earlier"]
