"""An open page follows the captures that it is given, and keeps the reader's place."""

import json
import random
from dataclasses import replace

import pytest

from tests.evidence.captures import NOW, STUCK, WAITING, everywhere, hang, idle
from tests.reports.pages import at_work, eventful, logged, serving
from tests.support.waiting import wait_for
from vllm_watchdog.reports.page import render_gone_page, render_node_page, render_page
from vllm_watchdog.verdict import NodeStatus, ServerSummary, State

HTML = {"Content-Type": "text/html; charset=utf-8"}
# Whether the page holds just what a new load would, apart from what the reader has opened.
IS_AS_IF_LOADED = """fetch(location.pathname).then(answer => answer.text()).then(text => {
  const pages = [document, new DOMParser().parseFromString(text, "text/html")];
  const [shown, fresh] = pages.map(page => page.querySelector("main").cloneNode(true));
  for (const main of [shown, fresh]) main.querySelectorAll("details").forEach(each => { each.open = false; });
  return shown.isEqualNode(fresh);
})"""


class Tab:
    def __init__(self, browser, cleanup):
        self._browser, self.answer, self._is_open = browser, None, False
        self._url = cleanup(serving(lambda *_: self.answer))

    def show(self, page, incidents=()):
        """The first call opens the page, and each later one refreshes it."""
        self.answer = 200, HTML, (page if isinstance(page, str) else render_page(page, incidents)).encode()
        if self._is_open:
            self._browser.refresh()
        else:
            self._browser.open(self._url)
        self._is_open = True
        assert self._browser.complaints() == []


@pytest.fixture
def tab(browser, cleanup):
    return Tab(browser, cleanup)


def saying(summary):
    return replace(hang(), verdict=replace(hang().verdict, summary=summary))


def node(*order):
    servers = tuple(ServerSummary(id=name, pid=1, state=State.IDLE, summary=f"{name} is well.") for name in order)
    return render_node_page(NodeStatus(host="node-0", servers=servers), {}, [], NOW)


def top_of(browser, selector):
    return browser.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect().top")


def expand(browser, who):
    named = f"[...document.querySelectorAll('.name b')].find(each => each.innerText === {who!r})"
    browser.evaluate(f"{named}.closest('.branch').querySelector('summary').click()")


def expanded(browser):
    return browser.texts(".branch:has(> .frames > details[open]) > .name b")


def test_it_refreshes_by_itself(browser, tab):
    tab.show(at_work())
    tab.answer = 200, HTML, render_page(hang(), []).encode()
    wait_for(lambda: browser.texts("h1") == ["vLLM is stalled"], "the timer")


@pytest.mark.parametrize(
    ("where", "text", "kept"),
    [
        ("#summary", "waits for it", "waits for it"),
        ("#environment", "vllm serve some/model", "vllm serve some/model"),
        ("#culprit", "rank 1", "rank 0"),
        (".branch.culprit .here", "MLP.forward", None),
    ],
)
def test_a_selection_never_keeps_an_old_culprit_on_the_page(browser, tab, where, text, kept):
    tab.show(hang(stuck=1))
    browser.select(where, text)
    tab.show(hang(stuck=0))
    assert browser.texts("#culprit")[0].startswith("rank 0")
    assert browser.texts(".tile.culprit b") == browser.texts(".branch.culprit .name b") == ["rank 0"]
    assert kept is None or browser.selection() == kept


def test_a_selection_outlasts_the_numbers_on_both_sides_of_it(browser, tab):
    tab.show(saying("For 9 s it has been in forward, and 9 requests wait."))
    browser.select("#summary", "in forward")
    tab.show(saying("For 14 s it has been in forward, and 120 requests wait."))
    assert (browser.selection(), browser.texts("#summary")[0][:8]) == ("in forward", "For 14 s")


def test_a_hang_leaves_the_scroll_the_selection_and_the_focus_where_they_were(browser, tab):
    old = [replace(hang().verdict.incident, id=f"old-{number}") for number in range(20)]
    tab.show(at_work(), old)
    link = "a[href='incidents/old-9/dump']"
    browser.evaluate("document.documentElement.style.overflowAnchor = 'none'")  # as in a browser that has none
    browser.evaluate(f"document.querySelector({link!r}).focus()")
    browser.select("#environment", "vllm serve")
    before = top_of(browser, link)
    assert browser.evaluate("scrollY") > 0
    tab.show(eventful(), [eventful().verdict.incident, *old])
    assert browser.texts("h1") == ["vLLM is stalled"]
    assert top_of(browser, link) == pytest.approx(before, abs=1)
    assert browser.evaluate(f"document.activeElement.matches({link!r})")
    assert browser.selection() == "vllm serve"


def test_a_reader_at_the_top_stays_there(browser, tab):
    tab.show(at_work())
    tab.show(eventful())
    assert browser.evaluate("scrollY") == 0
    assert browser.texts(".branch.culprit")


def test_an_expanded_stack_stays_with_its_process_when_the_branches_change_places(browser, tab):
    tab.show(at_work())
    browser.evaluate("document.querySelector('#stacks summary').click()")
    expand(browser, "API server")
    tab.show(at_work())
    assert expanded(browser) == ["API server"]
    tab.show(hang(4, 1))
    assert expanded(browser) == ["API server"]
    expand(browser, "API server")
    expand(browser, "ranks 0, 2, 3")
    tab.show(hang(4, 2))
    assert expanded(browser) == ["ranks 0, 1, 3"]


def test_stacks_that_the_reader_has_closed_stay_closed_during_a_hang(browser, tab):
    tab.show(hang())
    browser.evaluate("document.querySelector('#stacks summary').click()")
    tab.show(hang())
    assert browser.texts(".branch") == []


def test_the_log_moves_on_until_a_selected_line_would_go_and_then_says_that_it_waits(browser, tab):
    tab.show(logged(hang(), 20))
    browser.select("#log", "line 18.")
    tab.show(logged(hang(), 23))
    assert (browser.selection(), browser.texts(".held-note")) == ("line 18.", [])
    assert browser.texts("#log .line")[-1].endswith("line 22.")
    tab.show(logged(replace(hang(stuck=0), at=NOW + 60), 99))
    assert (browser.selection(), browser.texts(".tile.culprit b")) == ("line 18.", ["rank 0"])
    assert browser.texts(".held-note") == ["This is from 08:00:00 UTC. It stays while text in it is selected."]
    browser.evaluate("getSelection().removeAllRanges()")
    wait_for(lambda: browser.texts("#log .line")[-1].endswith("line 98."), "the log's end")
    assert browser.texts(".held-note") == []


def test_a_selected_frame_that_a_hang_takes_away_is_kept_and_marked(browser, tab):
    tab.show(at_work())
    browser.evaluate("document.querySelector('#stacks summary').click()")
    browser.select("#stacks", "MessageQueue.dequeue")
    tab.show(hang())
    assert (browser.selection(), browser.texts(".tile.culprit b")) == ("MessageQueue.dequeue", ["rank 1"])
    assert browser.texts("#stacks-section .held-note")


def test_the_page_of_an_upgraded_watchdog_is_loaded_afresh(browser, tab):
    tab.show(at_work())
    tab.answer = 200, HTML, b'<title>Newer</title><main data-edition="newer"></main>'
    browser.evaluate("void refresh()")
    wait_for(browser.has_reloaded, "a new load")


def test_the_focus_and_the_selection_follow_a_server_up_the_nodes_list(browser, tab):
    tab.show(node("a", "b", "c"))
    browser.evaluate("document.querySelectorAll('.server a')[2].focus()")
    browser.select("main", "c is well")
    tab.show(node("c", "a"))
    assert browser.texts(".server a") == ["c", "a"]
    assert (browser.texts(":focus"), browser.selection()) == (["c"], "c is well")


def test_after_any_run_of_pages_it_shows_what_a_new_load_would(browser, tab):
    chance = random.Random(15)
    markup = "</pre><img src=x onerror=alert(1)> a  b"
    pages = [at_work(), eventful(), everywhere(markup), render_gone_page("a", [hang().verdict.incident], "")]
    for _ in range(12):
        frames = chance.choices([STUCK, WAITING, WAITING[:-2], idle(864)], k=chance.choice([2, 4, 12]))
        pages.append(logged(hang(len(frames), frames_of=frames.__getitem__), chance.randrange(15)))
    for page in chance.sample(pages * 2, 2 * len(pages)):
        tab.show(page)
        assert browser.evaluate(IS_AS_IF_LOADED)
        assert browser.evaluate("document.querySelectorAll('img').length") == 0


@pytest.mark.parametrize(
    ("answer", "warning"),
    [
        ((302, {"Location": "/login"}, b""), "Sign in again."),
        ((502, HTML, b"<main>Bad gateway</main>"), "The watchdog does not answer"),
        ((503, {"Content-Type": "application/json"}, json.dumps({"detail": "<b>Why."}).encode()), "<b>Why. What"),
    ],
)
def test_a_refresh_that_fails_says_why_until_one_succeeds(browser, tab, answer, warning):
    tab.show(at_work())
    good, tab.answer = tab.answer, answer
    assert "serving" not in browser.refresh()
    assert browser.texts("#stale")[0].startswith(warning)
    assert browser.texts("#as-of") == ["as of 2027-01-15 08:00:00 UTC"]
    tab.answer = good
    assert browser.refresh().startswith("vLLM is serving")
    assert (browser.texts("#stale"), browser.texts("#as-of")) == ([], ["Live, as of 2027-01-15 08:00:00 UTC"])
