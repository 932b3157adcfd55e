"""The page, in a real browser."""

import re
from dataclasses import replace

import pytest

from tests.evidence.captures import NOW, everywhere, hang
from tests.reports.browser import Browser
from tests.support.programs import bundle_files
from tests.support.waiting import wait_for
from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.reports.page import render_page
from vllm_watchdog.storage.bundle import build_bundle
from vllm_watchdog.verdict import State, Verdict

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
    .map((each) => light(getComputedStyle(each).color) / light(behind(each)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as started:
        yield started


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
    capture = hang(stuck=None)
    verdict = replace(capture.verdict, state=State.SERVING, summary="vLLM is serving.", incident=None)
    show(replace(capture, verdict=verdict, timeline=capture.timeline[:2]))
    assert browser.texts("h1") == ["vLLM is serving"]
    assert browser.texts(".culprit, #culprit, .notice, .branch, .summary") == []


def test_with_a_token_the_page_follows_a_hang_and_says_when_it_is_cut_off(browser, server, watch, tmp_path):
    (tmp_path / "token").write_text("open-sesame")
    watchdog = watch(server, "--url", server.url, "--token-file", tmp_path / "token", "--stall-after", "3s")
    assert watchdog.get("/").status_code == 401
    watchdog.headers = {"Authorization": "Bearer open-sesame"}
    watchdog.reaches("idle")
    browser.open(watchdog.url.replace("//", "//anyone:open-sesame@"))
    assert browser.texts("h1") == ["vLLM is idle"]
    browser.evaluate("document.getElementById('stacks').open = true; document.querySelector('main').isOld = true")
    wait_for(lambda: not browser.evaluate("document.querySelector('main').isOld"), "a refresh")
    assert browser.texts(".branch")

    (server.faults / "rank1").touch()
    server.generate()
    wait_for(lambda: browser.texts(".tile.culprit") == ["rank 1 culprit, stuck"], "the page to name rank 1")
    assert browser.evaluate("document.title") == "vLLM is stalled"
    links = browser.evaluate("[...document.querySelectorAll('nav a, td a')].map(each => each.pathname + each.search)")
    assert len(links) == 5
    for link in links:
        assert browser.evaluate(f"fetch(location.origin + {link!r}).then(answer => answer.status)") == 200
    assert {url.split("/")[2].rpartition("@")[2] for url in browser.requests()} == {watchdog.url.split("/")[2]}

    assert browser.texts("mark, #stale") == []
    (server.faults / "rank1").write_text("raise")  # a cause that is logged after the hang began
    wait_for(lambda: re.search("<mark>.*told to fail</mark>", watchdog.get("/").text), "the line to be marked")

    watchdog.kill()
    wait_for(lambda: browser.texts("#stale"), "the warning")
