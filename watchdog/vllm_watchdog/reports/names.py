"""Names a server or a node, for the top of its page and for its tab."""

from dataclasses import dataclass

from vllm_collectors.system.environment import Environment
from vllm_collectors.vllm.arguments import ServerArguments
from vllm_watchdog.reports import phrases
from vllm_watchdog.verdict import NodeStatus, State, Verdict


@dataclass(frozen=True, slots=True)
class ServerName:
    """What tells one server from another. A part that was not seen is empty."""

    model: str = ""
    address: str = ""
    host: str = ""


def server_name(verdict: Verdict, environment: Environment | None, port: int | None) -> ServerName:
    """Names a server from its verdict or, where that lacks a part, from its command line."""
    node = environment or Environment()
    launch = ServerArguments(node.argv).launch()
    port = port or launch.port
    return ServerName(
        model=(verdict.circumstances and verdict.circumstances.model) or launch.model or "",
        address=f"socket {launch.unix_socket}" if launch.unix_socket else f"port {port}" if port else "",
        host=node.host,
    )


def past_headline(state: State) -> str:
    return {State.CRASHED: "vLLM crashed", State.STOPPED: "vLLM hung, and was stopped"}.get(state, f"vLLM was {state}")


def server_title(headline: str, name: ServerName) -> str:
    """The title of a server's page. The state comes first, since a tab shows little."""
    return phrases.one_line(" · ".join(filter(None, (headline, name.model, name.address, name.host))), 300)


def gone_title(server: str) -> str:
    return f"This server has gone · {server}"


def node_title(node: NodeStatus) -> str:
    count, failed = len(node.servers), sum(each.incident is not None for each in node.servers)
    servers = f"{count or 'No'} vLLM server{'s' * (count != 1)} on {node.host}"
    return phrases.one_line(f"{failed} of {servers} failed" if failed else servers, 300)
