"""The application over a watcher and a node agent whose loops never run."""

import asyncio
import io
from dataclasses import replace
from unittest import mock

import httpx
import pytest

from tests.support.ports import HEAD, serving
from vllm_collectors.system import clock
from vllm_watchdog.commands.status import show_status
from vllm_watchdog.config.settings import NodeSettings, Settings
from vllm_watchdog.http.app import build_app
from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.node.every_server import NodeAgent
from vllm_watchdog.node.one_server import OneServerAgent
from vllm_watchdog.verdict import Circumstances

BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
TOKEN = {"Authorization": "Bearer sesame"}


@pytest.fixture
def options(tmp_path):
    (tmp_path / "token").write_text("sesame")
    return {"state_dir": tmp_path, "token_file": tmp_path / "token"}


def watcher_with(**options):
    agent = OneServerAgent(Settings(**options), io.StringIO())
    with mock.patch.object(Watcher, "start"):
        agent.turn(clock.now())
    return agent


def agent_with(**options):
    return NodeAgent(NodeSettings(**options), io.StringIO())


class Client:
    def __init__(self, watched):
        self._transport = httpx.ASGITransport(build_app(watched), raise_app_exceptions=False)

    def get(self, path, headers=None, method="GET"):
        client = httpx.AsyncClient(transport=self._transport, base_url="http://localhost")
        return asyncio.run(client.request(method, path, headers=headers))


each_mode = pytest.mark.parametrize("make", [watcher_with, agent_with], ids=["watch", "node"])


@each_mode
def test_healthz_fails_when_the_loop_never_completes_a_turn(make, options, monkeypatch):
    now = clock.now()
    monkeypatch.setattr(clock, "now", lambda: now)
    client = Client(make(**options))
    assert (client.get("/healthz").status_code, client.get("/healthz", method="HEAD").status_code) == (200, 200)
    now += 11
    answer = client.get("/healthz")
    assert (answer.status_code, "has not turned for 11 s" in answer.text) == (503, True)


@each_mode
def test_only_metrics_and_healthz_are_open_and_there_are_no_docs(make, options):
    client = Client(make(**options))
    routes = ("", "status", "report", "dump", "incidents", "incidents/a", "incidents/a/", "incidents/a/dump")
    paths = [f"/{route}" for route in (*routes, "observations")]
    if make is agent_with:
        below = (*paths, "", "/metrics", "/healthz")
        paths = ["/", "/status", "/servers", *(place + path for place in ("/servers/a", "/pods/a/b") for path in below)]
    assert {client.get(path).status_code for path in paths} == {401}
    assert {client.get(path).status_code for path in ("/metrics", "/healthz")} == {200}
    assert {client.get(path, headers=TOKEN).status_code for path in ("/docs", "/redoc", "/openapi.json")} == {404}


@pytest.mark.parametrize(
    ("path", "headers", "code", "words", "home"),
    [
        ("/dump", {}, 401, "the token as the password", "./"),
        ("/incidents/none/", TOKEN, 404, "no such incident", "../../"),
        ("/none", TOKEN, 404, "Not Found", "./"),
        ("/dump?anonymize=ture", TOKEN, 422, "anonymize", "./"),
        ("/status", TOKEN, 500, "Its log says why", "./"),
    ],
)
def test_an_error_is_a_page_for_a_browser_and_json_for_a_program(options, path, headers, code, words, home):
    watcher = watcher_with(**options)
    loop = watcher.shown.watcher.loop
    outcome = replace(loop.snapshot.outcome, verdict=replace(loop.snapshot.verdict, summary=object()))
    loop.snapshot = replace(loop.snapshot, outcome=outcome)  # a bug, for /status to run into
    client = Client(watcher)
    page, data = client.get(path, headers=headers | BROWSER), client.get(path, headers=headers)
    assert (page.status_code, data.status_code) == (code, code)
    assert (page.headers["content-type"], data.headers["content-type"]) == (
        "text/html; charset=utf-8",
        "application/json",
    )
    assert words in page.text
    assert words in str(data.json()["detail"])
    assert f'href="{home}"' in page.text
    assert page.headers.get("www-authenticate", "").startswith("Basic") == (code == 401)


@pytest.mark.parametrize(
    ("has_token", "headers", "is_shown"),
    [(False, {}, True), (True, TOKEN, True), (True, {}, False), (True, {"Authorization": "Bearer wrong"}, False)],
)
def test_where_there_is_a_token_only_a_scrape_that_has_it_sees_the_model(options, has_token, headers, is_shown):
    watcher = watcher_with(**options if has_token else options | {"token_file": None})
    loop = watcher.shown.watcher.loop
    snapshot = loop.snapshot
    verdict = replace(snapshot.verdict, circumstances=Circumstances(model="/models/acme-tern"))
    loop.snapshot = replace(snapshot, outcome=replace(snapshot.outcome, verdict=verdict))
    answer = Client(watcher).get("/metrics", headers=headers)
    assert (answer.status_code, "vllm_watchdog_state" in answer.text) == (200, True)
    assert ("acme-tern" in answer.text) == is_shown


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({}, "Waiting for a vLLM server to start on node-0. If"),
        (
            {"namespace": ("a", "b"), "selector": "app=llm"},
            "in a pod in the namespace a or b and with the labels app=llm.",
        ),
    ],
)
def test_a_node_with_no_server_says_what_it_is_waiting_for(options, limits, words, capsys):
    client = Client(agent_with(**options, **limits, node_name="node-0"))
    assert words in client.get("/", TOKEN).text
    body = client.get("/status", TOKEN).content
    with serving(lambda connection: connection.sendall(HEAD + body)) as (host, port):
        show_status(Settings(listen=f"{host}:{port}"), None, as_json=False, anonymize=False)
    assert words in capsys.readouterr().out
