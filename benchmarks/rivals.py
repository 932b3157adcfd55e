"""The usual ways to notice that vLLM is stuck, each reduced to when it first raised an alarm and whom it named."""

import contextlib
import functools
import re
import threading
import time
from dataclasses import dataclass

import httpx

VLLM_ITSELF = "vLLM itself"
NAMES = ("watchdog", "with auto and --canary", "/health probe", VLLM_ITSELF, "no-tokens rule", "canary only")
KEEN_OPTIONS = ("--stall-after", "auto", "--canary")
NOBODY = "nobody"
_GIVES_UP = re.compile(r"RPC call to \w+ timed out|Timed out waiting for engine|died unexpectedly|EngineDeadError")


@dataclass(frozen=True)
class Alarm:
    after_seconds: float
    named: str


class Rivals:
    """Each look returns whom it blames, or None while it sees nothing wrong."""

    def __init__(self, server, *watchdogs):
        self._server = server
        self._last_output = None, time.monotonic()
        self._client = httpx.Client(base_url=server.url, trust_env=False, timeout=1)
        self._is_over = threading.Event()
        self._failures, self._was_up = 0, False
        self._last_tokens = {}
        self.is_exit_expected = False
        self.reset()
        looks = [(functools.partial(self._verdict_of, each), 0.1) for each in watchdogs]
        looks += [(self._probe, 10), (self._own_checks, 0.25), (self._no_tokens, 1), (self._canary, 0.5)]
        for name, (look, interval) in zip(NAMES, looks, strict=True):
            threading.Thread(target=self._repeat, args=(name, look, interval), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._is_over.set()

    def reset(self):
        self.alarms, self._since = {}, time.monotonic()

    def elapsed(self):
        return time.monotonic() - self._since

    def _repeat(self, name, look, interval):
        began = time.monotonic()
        while not self._is_over.wait(interval - (time.monotonic() - began) % interval):  # a slow look delays no other
            try:
                if named := look():
                    self.alarms.setdefault(name, Alarm(self.elapsed(), named))
            except httpx.HTTPError:
                pass

    def _verdict_of(self, watchdog):
        if not (incident := watchdog.status()["incident"]):
            return None
        culprit = incident["culprit"] or {}
        if culprit.get("rank") is not None:
            return f"rank {culprit['rank']}"
        if incident["stage"] not in (None, "ranks"):
            return incident["stage"].replace("_", " ")
        return "the process" if culprit.get("pid") else NOBODY

    def _probe(self):
        """Kubernetes's defaults (every 10 s, 1 s to answer, three failures), behind a start-up probe."""
        try:
            is_up = self._client.get("/health").is_success
        except httpx.HTTPError:
            is_up = False
        self._was_up |= is_up
        self._failures = 0 if is_up else self._failures + self._was_up
        return NOBODY if self._failures >= 3 and not self.is_exit_expected else None

    def _own_checks(self):
        """Its timeouts, its watch on its workers, or its exit."""
        if self.is_exit_expected:
            return None
        output = self._server.output()
        if dead := re.search(r"VllmWorker-(\d+) died unexpectedly", output):
            return f"rank {dead[1]}"
        return NOBODY if self._server.process.poll() is not None or _GIVES_UP.search(output) else None

    def _no_tokens(self):
        """Requests running, and no token generated for 20 s, engine by engine."""
        engines = self._server.generation(timeout=5)
        for engine in engines:
            tokens, _ = self._last_tokens.get(engine.engine, (None, None))
            if not engine.running or engine.tokens != tokens:
                self._last_tokens[engine.engine] = engine.tokens, time.monotonic()
        silent = [index for index, (_, since) in self._last_tokens.items() if time.monotonic() - since >= 20]
        return (f"engine {silent[0]}" if len(engines) > 1 else NOBODY) if silent else None

    def _canary(self):
        """As Dynamo's: one token after 10 s without output, and 3 s to answer. Output is read from the metrics."""
        if not self._was_up or self.is_exit_expected:
            self._last_output = None, time.monotonic()
            return None
        with contextlib.suppress(httpx.HTTPError):
            tokens = [engine.tokens for engine in self._server.generation(timeout=1)]
            if tokens != self._last_output[0]:
                self._last_output = tokens, time.monotonic()
        if time.monotonic() - self._last_output[1] < 10:
            return None
        answer = self._server.attempt(tokens=1, timeout=3)
        self._last_output = self._last_output[0], time.monotonic()
        return None if answer and answer.is_success else NOBODY
