"""Asks vLLM's port for /metrics and /health. Neither route goes to the engine."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import httpx

from vllm_collectors.intervals import PROBE_INTERVAL
from vllm_collectors.observations import Answer, Life, Probe, Problem, ProcessTable
from vllm_collectors.probes.endpoint import Endpoint, count_connections, endpoint_from_url, find_endpoint, is_listening
from vllm_collectors.system import clock
from vllm_collectors.system.http import bounded_get
from vllm_collectors.vllm.metrics import parse_metrics, parse_requests

_HEALTH_INTERVAL = 60.0
_HEALTH_INTERVAL_ALONE = 10.0  # with no process in sight, nothing else shows a dead engine
_MAX_BYTES = 16 << 20


class ProbeCollector:
    name = "metrics"

    def __init__(self, table: Callable[[], ProcessTable], url: str | None, timeout: float) -> None:
        self.interval = PROBE_INTERVAL
        self.counts_clients = False
        self.deadline = 4 * timeout + 5
        self._table = table
        self._given = endpoint_from_url(url) if url else None
        self._timeout = timeout
        self._connection: tuple[Life | None, Endpoint, httpx.Client] | None = None
        self._wrong_guess: tuple[Life | None, Endpoint] | None = None
        self._health_asked_at = 0.0
        self._was_unhealthy = False

    def collect(self) -> Iterator[Probe | Problem]:
        table, asked_at = self._table(), clock.now()
        if self._connection and self._connection[0] != table.life:
            self._disconnect()
        found = None if self._connection else self._given or find_endpoint(table)
        if found and (table.life, found) != self._wrong_guess:
            # Nothing secret is sent, and a server's certificate rarely names the loopback address.
            transport = httpx.HTTPTransport(uds=found.unix_socket, verify=False)
            self._connection = table.life, found, httpx.Client(transport=transport, trust_env=False)
        if self._connection is None:
            yield Probe(at=clock.now(), asked_at=asked_at, answer=_unreached(table))
            yield Problem(
                text="vLLM has no open port within reach. That is normal while it starts; otherwise give --url."
            )
            return
        _, endpoint, client = self._connection
        try:
            if endpoint.is_guess and not self._is_vllms(table.life, endpoint, client):
                return
            yield from self._ask(client, endpoint, table, asked_at)
        except httpx.HTTPError as error:
            answer = _unreached(table) if isinstance(error, httpx.ConnectError) else _answer(error)
            if answer is not Answer.TIMEOUT:
                self._disconnect()
            yield Probe(at=clock.now(), asked_at=asked_at, answer=answer)
            reason = "it timed out" if answer is Answer.TIMEOUT else "the connection failed or broke off"
            yield Problem(text=f"vLLM's /metrics gave no answer: {reason}. If the server is up, check --url.")

    def _ask(
        self, client: httpx.Client, endpoint: Endpoint, table: ProcessTable, asked_at: float
    ) -> Iterator[Probe | Problem]:
        status, page = bounded_get(client, f"{endpoint.url}/metrics", seconds=self._timeout, max_bytes=_MAX_BYTES)
        at, page, health = clock.now(), page if status == httpx.codes.OK else b"", None
        is_health_urgent = not table.processes or self._was_unhealthy
        if at - self._health_asked_at >= (_HEALTH_INTERVAL_ALONE if is_health_urgent else _HEALTH_INTERVAL):
            self._health_asked_at = at
            health, _ = bounded_get(client, f"{endpoint.url}/health", seconds=self._timeout, max_bytes=_MAX_BYTES)
            self._was_unhealthy = health != httpx.codes.OK
        connections = count_connections(table, endpoint) if self.counts_clients else None
        engines = parse_metrics(page)
        yield Probe(
            at=at,
            asked_at=asked_at,
            answer=Answer.OK,
            engines=engines,
            health_status=health,
            requests_ended=parse_requests(page),
            clients=connections and connections - 1,
        )
        if not engines:
            yield Problem(
                text=f"vLLM's /metrics (status {status}) has no engine series, so progress is read from process "
                "counters. To get them, start vLLM without --disable-log-stats."
            )

    def _is_vllms(self, life: Life | None, endpoint: Endpoint, client: httpx.Client) -> bool:
        """A guessed port is asked once, and then either trusted or left alone."""
        with contextlib.suppress(httpx.HTTPError):
            _, page = bounded_get(client, f"{endpoint.url}/metrics", seconds=self._timeout, max_bytes=_MAX_BYTES)
            if parse_metrics(page):
                self._connection = life, replace(endpoint, is_guess=False), client
                return True
        self._wrong_guess = life, endpoint
        self._disconnect()
        return False

    def _disconnect(self) -> None:
        if self._connection:
            self._connection[2].close()
        self._connection = None


def _answer(error: httpx.HTTPError) -> Answer:
    return Answer.TIMEOUT if isinstance(error, httpx.TimeoutException) else Answer.UNUSABLE


def _unreached(table: ProcessTable) -> Answer:
    """A closed port is evidence of start-up or shutdown. One that is open but out of reach is no evidence at all."""
    return Answer.UNUSABLE if is_listening(table) else Answer.CLOSED
