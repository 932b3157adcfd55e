import importlib.util
import json
import re
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest

from tests.support.ports import serving
from tests.support.programs import Watchdog, cli, stand_in_command
from tests.support.receiver import Receiver
from tests.support.waiting import free_port, need, wait_for
from vllm_watchdog.diagnosis.inputs import NodeReport
from vllm_watchdog.diagnosis.outcome import Change, Event, Outcome
from vllm_watchdog.outputs.notifications import apprise_child, apprise_link, notifier, webhook
from vllm_watchdog.outputs.notifications.message import Message, NotDeliveredError
from vllm_watchdog.outputs.notifications.notifier import Notifier
from vllm_watchdog.verdict import Circumstances, Confidence, Incident, Kind, State, Verdict

INCIDENT = Incident(
    id="one",
    fingerprint="f",
    kind=Kind.ENGINE_STALL,
    phase=None,
    confidence=Confidence.LIKELY,
    summary="Rank 1 is stuck.",
    began_at=100,
    circumstances=Circumstances(model="acme/tern", namespace="chat"),
)
OPENED = Message(Change(Event.OPENED, INCIDENT, State.STALLED), "node-a", None, is_over=False)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(notifier, "FIRST_PAUSE", 0.01)


@pytest.fixture
def has_apprise():
    need(importlib.util.find_spec("apprise"), "needs the extra `notify`")


def tell(output, *events, incident=INCIDENT):
    changes = tuple(Change(event, incident, State.STALLED) for event in events)
    verdict = Verdict(state=State.STALLED, summary="")
    output.publish(Outcome(at=1, verdict=verdict, changes=changes, node_report=NodeReport(host="node-a")))


def test_changes_arrive_in_order_through_failures_and_only_the_four_of_the_contract(cleanup):
    receiver = cleanup(Receiver(500, 429, 200, 503))
    output = Notifier("webhook", webhook.post, [receiver.url])
    tell(output, Event.OPENED, Event.SERVER_CHANGED, Event.CHANGED, Event.NOT_RESTARTED, Event.RESTARTED)
    tell(output, Event.RESOLVED, Event.AMENDED, incident=replace(INCIDENT, resolved_at=148))
    wait_for(lambda: output.results["sent"] == 4, "four messages")
    assert [each["event"] for each in receiver.taken] == ["opened", "changed", "restarted", "resolved"]
    assert (output.results, output.problem) == ({"sent": 4, "retried": 3}, None)
    assert receiver.taken[0]["text"].splitlines() == [
        "vLLM on node-a is stalled: engine_stall. Rank 1 is stuck.",
        "Bundle: /incidents/one/dump",
        "model acme/tern",
        "namespace chat",
    ]
    assert "is over after 48 s" in receiver.taken[3]["text"]


def test_a_refusal_is_not_repeated_and_is_reported_without_the_url(cleanup):
    receiver = cleanup(Receiver(404))
    output = Notifier("webhook", webhook.post, [receiver.url])
    tell(output, Event.OPENED)
    wait_for(lambda: output.results["dropped"], "it to give up")
    assert "URL 1 of --webhook was not delivered: it answered with status 404" in output.problem
    assert "hush" not in output.problem
    tell(output, Event.RESOLVED)
    assert ([each["event"] for each in receiver.gets(1)], receiver.tries) == (["resolved"], 2)


def test_a_silent_receiver_delays_no_other_and_keeps_its_first_and_its_newest_messages():
    answers, taken = threading.Event(), {"silent": [], "well": []}

    def send(url, message):
        if url == "silent":
            assert answers.wait(60)
        taken[url].append(int(message.change.incident.id))

    output = Notifier("webhook", send, list(taken))
    for number in range(200):
        tell(output, Event.OPENED, incident=replace(INCIDENT, id=str(number)))
        while len(taken["well"]) <= number:
            time.sleep(0.001)
    answers.set()
    wait_for(lambda: 199 in taken["silent"], "the queue to drain")
    assert taken["silent"] == [0, *range(201 - notifier.MAX_WAITING, 200)]
    assert output.results["dropped"] == 200 - notifier.MAX_WAITING


def test_a_message_that_always_fails_gives_way_in_the_end(monkeypatch):
    monkeypatch.setattr(notifier, "_PATIENCE", 0)

    def send(_, message):
        if message.change.event is Event.OPENED:
            raise NotDeliveredError("no")

    output = Notifier("webhook", send, ["url"])
    tell(output, Event.OPENED)
    wait_for(lambda: output.results["retried"] > 1, "retries, while nothing waits behind it")
    tell(output, Event.RESOLVED)
    wait_for(lambda: output.results["sent"], "the next message")
    assert output.results["dropped"] == 1


def test_an_answer_that_trickles_meets_the_deadline(monkeypatch):
    def trickle(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\nSlow: ")
        while True:
            connection.sendall(b"x")
            time.sleep(0.05)

    monkeypatch.setattr(webhook, "SECONDS", 0.3)
    with serving(trickle) as (host, port), pytest.raises(NotDeliveredError, match="did not answer"):
        webhook.post(f"http://{host}:{port}/", OPENED)


def test_log_text_stays_text_and_mentions_nobody(cleanup):
    receiver = cleanup(Receiver())
    said = "<!channel> <@U1> <#C1> @everyone @here <http://a|b> [b](http://a) ``` a&b\x1b[2J\nnext"
    change = replace(OPENED.change, incident=replace(INCIDENT, summary=said + "x" * 5000))
    message = replace(OPENED, change=change)
    assert not re.search(r"[@<][^\u200b]|\]\(|``|\x1b|\nnext", message.text)
    assert len(message.text) <= 1024
    webhook.post(receiver.url, message)
    [body] = receiver.taken
    assert "&lt;!channel&gt; &lt;@U1&gt;" in body["text"].replace("\u200b", "")
    assert (body["mrkdwn"], body["unfurl_links"]) == (False, False)
    assert body["incident"]["summary"].startswith(said)


def test_a_pagerduty_page_closes_with_its_incident_and_no_other(has_apprise, cleanup, monkeypatch, tmp_path):
    from apprise.plugins import pagerduty

    receiver = cleanup(Receiver())
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", receiver.url)
    monkeypatch.setattr(apprise_link, "_run", apprise_child.carry_out)  # here, where its address is the mock's

    def send(url, message):
        apprise_link.notify(url, message, folder=tmp_path)

    first, neighbour = (Notifier("notify", send, ["pagerduty://routing@key"], server) for server in "ab")
    tell(neighbour, Event.OPENED)
    receiver.gets(1)
    tell(first, Event.OPENED, Event.CHANGED, Event.RESTARTED, Event.RESOLVED, Event.RESTARTED)
    other, *own = receiver.gets(6)
    assert [each["event_action"] for each in own] == ["trigger", "trigger", "trigger", "resolve", "resolve"]
    assert len({each["dedup_key"] for each in own} - {other["dedup_key"]}) == 1
    assert own[0]["payload"]["severity"] == "critical"


def test_without_apprise_the_child_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert apprise_child.carry_out({"url": "json://127.0.0.1"}) is apprise_child.Status.NO_APPRISE


@pytest.mark.parametrize(("option", "url"), [("--webhook", "hooks.example/hush"), ("--notify", "nosuch://hush")])
def test_a_bad_url_is_refused_at_the_start_and_not_shown(has_apprise, server, option, url):
    done = cli("watch", "--pid", server.pid, "--listen", "127.0.0.1:0", option, url)
    assert (done.returncode, option in done.stderr, "hush" in done.stderr) == (2, True, False)


def test_a_hang_is_told_from_its_start_to_its_end_and_the_urls_stay_secret(
    has_apprise, tmp_path, server, watch, cleanup
):
    hook, chat = cleanup(Receiver()), cleanup(Receiver())
    dead = f"http://127.0.0.1:{free_port()}/hush-hush"
    options = ["--webhook", dead, "--webhook", hook.url, "--stall-after", "3s", "--restart-after", "3s"]
    watchdog = watch(server, *options, env={"VLLM_WATCHDOG_NOTIFY": f"json://{chat.address}/hush-hush"})
    watchdog.reaches("idle")
    (server.faults / "rank1").touch()
    server.generate()
    wait_for(lambda: "restarted" in [each["event"] for each in hook.taken], lambda: hook.taken)
    assert (hook.taken[0]["event"], hook.taken[0]["incident"]["kind"]) == ("opened", "engine_stall")
    assert "is stalled" in chat.gets(2)[0]["message"]
    wait_for(lambda: "webhook" in [gap["source"] for gap in watchdog.status()["gaps"]], "the dead receiver's gap")
    assert watchdog.metric("notifications_total", option="webhook", outcome="retried") > 0
    assert watchdog.printed(r'\{"event": "restarted"')
    watcher = psutil.Process(watchdog.titled("watcher_main"))
    assert not any("charset_normalizer" in each.path for each in watcher.memory_maps())
    shown = [*watchdog.dump().values(), watchdog.get("/metrics").content, watchdog.output().encode()]
    shown += [" ".join(each.cmdline()).encode() for each in (watcher, watcher.parent())]
    assert not any(b"hush" in each for each in shown)


def test_under_run_a_crash_is_told_before_the_exit_and_the_next_run_tells_its_end(tmp_path, cleanup):
    hook = cleanup(Receiver())

    def start():
        command, env = stand_in_command(tmp_path / "server"), {"VLLM_WATCHDOG_WEBHOOK": hook.url}
        return cleanup(Watchdog(tmp_path / "watchdog", command=command, env=env))

    first = start()
    first.reaches("idle")
    worker = psutil.Process(first.titled("VLLM::Worker_TP1"))
    assert "VLLM_WATCHDOG_WEBHOOK" not in psutil.Process(first.titled(" serve ")).environ()
    worker.kill()
    first.process.wait(60)
    assert [each["event"] for each in hook.taken][:1] == ["opened"]
    second = start()
    over = wait_for(lambda: [each for each in hook.taken if each["event"] == "resolved"], "the end")[0]["incident"]
    assert (over["id"], over["end_was_seen"]) == (hook.taken[0]["incident"]["id"], False)
    assert json.loads(second.printed(r'\{"event": "resolved".*\n')[0])["id"] == over["id"]
    wait_for(lambda: second.incidents()[0]["history"][-1]["what"] == "ready_again", second.incidents)
