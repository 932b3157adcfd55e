"""The Prometheus view of the latest snapshot."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vllm_collectors.system import clock
from vllm_watchdog import __version__
from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.outputs.notifications import notifier
from vllm_watchdog.outputs.recovery import RESULTS
from vllm_watchdog.verdict import Circumstances, Incident, Kind, State

_PREFIX = "vllm_watchdog_"
_INCIDENT_LABELS = ["kind", "phase", "rank", "culprit_host", "fingerprint"]

Samples = Mapping[tuple[str, ...], float]


def build_registry(metrics: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(metrics)
    registry.register(_BuildInfo())
    ProcessCollector(registry=registry)
    return registry


class _BuildInfo(Collector):
    def collect(self) -> Iterator[Metric]:
        yield gauge("build_info", "The watchdog's version.", ["version"], {(__version__,): 1})


class WatcherMetrics(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        yield from self._server()
        yield from self._incidents()
        yield self._models()
        yield from self._itself()

    def _server(self) -> Iterator[Metric]:
        snapshot = self._watcher.loop.snapshot
        verdict = snapshot.verdict
        yield gauge("state", "1 for the server's state.", ["state"], {(each,): each is verdict.state for each in State})
        progress = snapshot.outcome.last_progress_at
        yield timestamp("last_progress", "When the server last advanced, or 0.", [], {(): progress})
        allowance: Samples = {(): verdict.stall_after} if verdict.stall_after else {}
        yield gauge("stall_after_seconds", "The allowance in force for a stall.", [], allowance)
        doing = Counter((process.role, process.activity) for process in verdict.processes)
        yield gauge(
            "processes", "Processes by role and activity.", ["role", "activity"], {(*k,): v for k, v in doing.items()}
        )
        yield _counter("server_starts", "Lives of the server seen.", [], {(): snapshot.server_starts})

    def _incidents(self) -> Iterator[Metric]:
        watcher = self._watcher
        incident = watcher.loop.snapshot.verdict.incident
        yield _counter(
            "incidents",
            "Incidents opened.",
            ["kind"],
            {(each,): watcher.archive.opened[each] for each in (*Kind, *watcher.archive.opened)},
        )
        yield gauge(
            "incident_info", "1 for the open incident.", _INCIDENT_LABELS, {_labels(incident): 1} if incident else {}
        )
        yield timestamp(
            "last_incident",
            "When the latest incident opened, and the last state while it was open. It survives restarts.",
            [*_INCIDENT_LABELS, "state"],
            {
                (*_labels(each.incident), each.state): each.incident.opened_at or 0
                for each in watcher.archive.records[:1]
            },
        )
        outcomes: Samples = {(each,): watcher.recovery.results[each] if watcher.recovery else 0 for each in RESULTS}
        yield _counter("restarts", "Restarts that were due, by outcome.", ["outcome"], outcomes)
        yield _counter(
            "on_incident_failures",
            "Failed runs of --on-incident.",
            [],
            {(): watcher.hook.failures if watcher.hook else 0},
        )
        sent: Samples = {
            (each.name or "", result): each.results[result] for each in watcher.notifiers for result in notifier.RESULTS
        }
        yield _counter("notifications", "Tries to deliver a message, by outcome.", ["option", "outcome"], sent)

    def _models(self) -> Metric:
        """A metric of its own, since one more label on the others would break rules that match on theirs."""
        outcome = self._watcher.loop.snapshot.outcome
        times = {("", _model(outcome.verdict.circumstances)): outcome.at}
        for incident in filter(
            None, (*(each.incident for each in self._watcher.archive.records[:1]), outcome.verdict.incident)
        ):
            times[incident.fingerprint, _model(incident.circumstances)] = incident.opened_at or 0
        meaning = "When the server was last seen with this model. With a fingerprint: when its latest incident opened."
        return timestamp("model", meaning, ["fingerprint", "model"], {key: at for key, at in times.items() if key[1]})

    def _itself(self) -> Iterator[Metric]:
        snapshot = self._watcher.loop.snapshot
        up: Samples = {(each.collector,): each.problem is None for each in snapshot.health}
        yield gauge("collector_up", "1 when a source can be read.", ["collector"], up)
        yield timestamp("loop", "When the watchdog last judged.", [], {(): snapshot.outcome.at})
        yield _counter("log_skipped_bytes", "Log bytes left unread in a flood.", [], {(): snapshot.skipped_log_bytes})


def _model(circumstances: Circumstances | None) -> str:
    return (circumstances.model if circumstances else None) or ""


def _labels(incident: Incident) -> tuple[str, ...]:
    culprit = incident.culprit
    rank = "unknown" if culprit is None or culprit.rank is None else str(culprit.rank)
    return incident.kind, incident.phase or "", rank, (culprit.host if culprit else None) or "", incident.fingerprint


def gauge(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(_PREFIX + name, meaning, labels=labels), samples)


def timestamp(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    """Alert rules compare these with Prometheus's time, so they follow the system's clock when it is set."""
    times = {values: clock.on_system_clock(at) for values, at in samples.items()}
    return gauge(f"{name}_timestamp_seconds", meaning, labels, times)


def _counter(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(_PREFIX + name, meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples.items():
        family.add_metric([str(label) for label in labels], float(value))
    return family
