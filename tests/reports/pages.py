"""Captures that fill the page, and a web server on loopback to show them from."""

import contextlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.evidence.captures import NOW, hang, idle
from vllm_collectors.observations import Answer, EngineMetrics, Probe
from vllm_watchdog.diagnosis.inputs import Observations, Recording, Tick
from vllm_watchdog.evidence.capture import LogExcerpt
from vllm_watchdog.verdict import Circumstances, Happening, InFlight, Occurrence, RequestInFlight, State


def at_work(ranks=2):
    capture = hang(ranks, frames_of=lambda _: idle(864))
    verdict = replace(capture.verdict, state=State.SERVING, summary="vLLM is serving.", incident=None)
    return replace(capture, verdict=verdict, timeline=capture.timeline[:2])


def probed(tokens_at):
    """By the seconds from NOW. None is a probe that timed out."""

    def probe(at, tokens):
        engines = () if tokens is None else (EngineMetrics(tokens=tokens),)
        return Probe(at=at, asked_at=at, answer=Answer.OK if engines else Answer.TIMEOUT, engines=engines)

    probes = (probe(NOW + offset, tokens) for offset, tokens in tokens_at.items())
    return Recording(ticks=tuple(Tick(each.at, Observations(probes=(each,))) for each in probes))


def logged(capture, count):
    text = "".join(f"INFO 01-15 08:00:00 [loggers.py:127] This is line {number}.\n" for number in range(count))
    return replace(capture, logs=(LogExcerpt("vllm.log", text, read_at=capture.at),))


def eventful():
    """A hang with something for every section."""
    capture = logged(hang(), 20)
    circumstances = Circumstances(
        model="served/name",
        versions={"vllm": "0.11.0"},
        platform="CUDA",
        parallelism="TP 2",
        attention_backend="FLASH_ATTN",
        node="node-0",
        namespace="team",
    )
    requests = tuple(RequestInFlight(id=f"cmpl-{number}", age=30, prompt_tokens=512) for number in range(12))
    incident = replace(
        capture.verdict.incident,
        start_was_seen=False,
        history=(
            Happening(NOW - 21, Occurrence.BEGAN, "Output stopped."),
            Happening(NOW, Occurrence.OPENED, "The incident opened."),
        ),
        in_flight=InFlight(connections=12, requests=requests),
        circumstances=circumstances,
    )
    verdict = replace(capture.verdict, incident=incident, circumstances=circumstances)
    return replace(capture, verdict=verdict, port=8001, recording=probed({-40: 0, -30: 90, -21: 150, -10: 150}))


@contextlib.contextmanager
def serving(answer):
    """`answer` takes a path and the headers, and gives a status, headers and a body. This yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path, self.headers)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
