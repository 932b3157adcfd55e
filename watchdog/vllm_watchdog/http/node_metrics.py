"""The Prometheus view of a node."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from vllm_watchdog.http.metrics import Samples, WatcherMetrics, gauge, timestamp
from vllm_watchdog.node.agent import Agent
from vllm_watchdog.node.listing import judged


class NodeMetrics(Collector):
    """Each server's series, with labels that say whose they are, and the agent's own."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def collect(self) -> Iterator[Metric]:
        agent, families = self._agent, dict[str, Metric]()
        servers = judged(agent.servers.values())
        for server in servers:
            for family in WatcherMetrics(server.watcher).collect():
                own = [sample._replace(labels=server.labels | sample.labels) for sample in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += own
        yield from families.values()
        down = {gap.source for gap in agent.gaps()}
        up: Samples = {(each.collector,): each.collector not in down for each in agent.shared.health()}
        yield gauge("node_servers", "Servers that the node agent lists.", [], {(): len(servers)})
        yield gauge("node_collector_up", "1 when a source of the whole node can be read.", ["collector"], up)
        yield timestamp("node_loop", "When the node agent last looked for servers.", [], {(): agent.turned_at})
