"""`status`, and the ways to share what a running watchdog has."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.programs import StandIn, Watchdog, bundle_files, cli
from tests.support.waiting import wait_for
from vllm_watchdog.diagnosis.replay import agree, replay
from vllm_watchdog.storage.saved_bundle import SavedBundle

HOST = "tell-tale-host"
TELLING = (HOST.encode(), b"some/model")


def status(watchdog, *options, **arguments):
    return cli("status", "--listen", watchdog.url.removeprefix("http://"), *options, **arguments)


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stalled")
    with StandIn(folder / "server") as server:
        options = "--pid", server.pid, "--url", server.url, "--stall-after", "3s", "--node-name", HOST
        with Watchdog(folder / "watchdog", *options) as watchdog:
            watchdog.reaches("idle")
            (server.faults / "rank1").touch()
            server.generate()
            wait_for(lambda: (watchdog.status()["incident"] or {}).get("culprit"), "a culprit")
            watchdog.saved_bundle()
            yield server, watchdog


@pytest.fixture
def answering(cleanup):
    """Starts a server that gives every request the same answer, and returns its address."""

    def start(code, body):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(code)
                self.end_headers()
                self.wfile.write(body)

        server = cleanup(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.handle_request, daemon=True).start()
        return f"127.0.0.1:{server.server_port}"

    return start


def test_a_fault_prints_the_report_and_exits_1(stalled):
    shown = status(stalled[1])
    assert (shown.returncode, shown.stderr) == (1, "")
    assert shown.stdout.startswith("# vLLM is stalled")
    assert "rank 1: stuck  <== CULPRIT" in shown.stdout
    assert len(shown.stdout.splitlines()) < 60


def test_it_finds_the_watchdog_by_the_variable_that_the_watchdog_was_given(stalled):
    shown = cli("status", "--json", env={"VLLM_WATCHDOG_LISTEN": f"0.0.0.0:{stalled[1].url.rpartition(':')[2]}"})
    assert (shown.returncode, json.loads(shown.stdout)["incident"]["culprit"]["rank"]) == (1, 1)


def test_a_healthy_server_exits_0_but_only_with_the_token(server, watch, tmp_path):
    (tmp_path / "token").write_text("open-sesame")
    watchdog = watch(server, "--url", server.url, "--token-file", tmp_path / "token")
    watchdog.headers = {"Authorization": "Bearer open-sesame"}
    watchdog.reaches("idle")
    assert status(watchdog, "--token-file", tmp_path / "token").returncode == 0
    refused = status(watchdog)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "--token-file" in refused.stderr
    watchdog.kill()
    gone = status(watchdog)
    assert gone.returncode == 2
    assert "No watchdog answers" in gone.stderr


@pytest.mark.parametrize(
    ("code", "body", "words"),
    [
        (404, b"", "not vLLM"),
        (200, b"<html>", "sent no verdict"),
        (200, b'{"state": "unknown", "summary": "\xc2\x9b2J"}', '"unknown"'),
    ],
)
def test_no_usable_verdict_exits_2(answering, code, body, words):
    shown = cli("status", "--json", "--listen", answering(code, body))
    assert shown.returncode == 2
    assert words in shown.stdout + shown.stderr
    assert "\x9b" not in shown.stdout


@pytest.mark.parametrize(("accept", "kind"), [("*/*", "text/markdown"), ("text/html,*/*", "text/plain")])
def test_a_browser_gets_the_report_as_text_that_it_will_show(stalled, accept, kind):
    assert stalled[1].get("/report", headers={"Accept": accept}).headers["content-type"].startswith(kind)


def test_an_anonymized_report_names_no_host_or_model(stalled):
    assert all(name.decode() in status(stalled[1]).stdout for name in TELLING)
    shown = status(stalled[1], "--anonymize").stdout
    assert " on host-1" in shown
    assert not any(name.decode() in shown for name in TELLING)


@pytest.mark.parametrize("way", ["/dump", "/incidents/{id}/dump", "anonymize", "dump"])
def test_an_anonymized_bundle_names_no_host_or_model_and_still_replays(stalled, tmp_path, way):
    server, watchdog = stalled
    path = tmp_path / "bundle.tar.gz"
    if way == "anonymize":
        cli(way, watchdog.saved_bundle(), "--output", path).check_returncode()
    elif way == "dump":
        options = "--pid", server.pid, "--url", server.url, "--node-name", HOST, "--stall-after", "3s", "--wait"
        cli(way, *options, "--anonymize", "--output", path).check_returncode()
    else:
        path.write_bytes(watchdog.get(way.format(**watchdog.incidents()[0]), params={"anonymize": True}).content)
    files = bundle_files(path.read_bytes())
    assert [name for name in files if any(each in name.encode() + files[name] for each in TELLING)] == []
    assert "replay.json" in files
    bundle = SavedBundle(path)
    saved, replayed = bundle.verdict(), replay(bundle.recording(), bundle.verdict())
    assert (replayed.state, agree(replayed, saved)) == (saved.state, True)
    assert {process.host for process in replayed.processes} == {"host-1"}
