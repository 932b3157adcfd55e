"""The usual ways to notice that vLLM is stuck, each reduced to "when did it first raise an alarm?"."""

import re
import threading
import time

import httpx

from vllm_collectors.vllm_metrics import parse_metrics

NAMES = ("watchdog", "/health probe", "vLLM's timeout", "no-tokens rule")
_OWN_TIMEOUT = re.compile(r"RPC call to \w+ timed out|Timed out waiting for engine")


class Rivals:
    """The probe has Kubernetes's defaults (every 10 s, 1 s to answer, three failures) and starts once vLLM is up."""

    def __init__(self, server, watchdog):
        self._server, self._watchdog = server, watchdog
        self._client = httpx.Client(base_url=server.url, trust_env=False, timeout=1)
        self._is_over = threading.Event()
        self._failures, self._was_up = 0, False
        self._tokens = {}
        self.reset()
        looks = [(self._own, 0.1), (self._probe, 10), (self._timeout, 1), (self._rule, 1)]
        for name, (look, interval) in zip(NAMES, looks, strict=True):
            threading.Thread(target=self._repeat, args=(name, look, interval), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._is_over.set()

    def reset(self):
        self.alarms, self.culprit, self.since = {}, None, time.time()

    def _repeat(self, name, look, interval):
        while not self._is_over.wait(interval):
            try:
                if look():
                    self.alarms.setdefault(name, time.time())
            except httpx.HTTPError:
                continue

    def _own(self):
        incident = self._watchdog.status()["incident"]
        self.culprit = incident["culprit"] if incident else self.culprit
        return incident

    def _probe(self):
        try:
            is_up = self._client.get("/health").is_success
        except httpx.HTTPError:
            is_up = False
        self._was_up |= is_up
        self._failures = 0 if is_up else self._failures + self._was_up
        return self._failures >= 3

    def _timeout(self):
        """An exit counts too: then vLLM has noticed by itself."""
        return self._server.process.poll() is not None or _OWN_TIMEOUT.search(self._server.output())

    def _rule(self):
        """Requests running, and no token generated for 20 s."""
        lines = self._client.get("/metrics", timeout=5).content.splitlines()
        wanted = (b"vllm:generation_tokens_total", b"vllm:num_requests_running")
        for engine in parse_metrics(b"\n".join(line for line in lines if line.startswith(wanted))):
            if not engine.running or engine.tokens != self._tokens.get(engine.engine, (None,))[0]:
                self._tokens[engine.engine] = engine.tokens, time.monotonic()
        return any(time.monotonic() - since >= 20 for _, since in self._tokens.values())
