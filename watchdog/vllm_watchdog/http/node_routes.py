"""The routes of a whole node, which list its servers."""

import asyncio
from dataclasses import replace

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from vllm_collectors.system import clock
from vllm_watchdog.http.answers import PRIVATE, READ, Refresh, as_json, check_turning, title_alone
from vllm_watchdog.http.dependencies import TheAgent
from vllm_watchdog.live.loop import Snapshot
from vllm_watchdog.node.every_server import NodeAgent
from vllm_watchdog.reports.page import ServerName, node_title, render_node_page, server_name
from vllm_watchdog.verdict import NodeStatus

router = APIRouter()


@router.api_route("/servers", methods=READ)
async def servers(agent: TheAgent) -> Response:
    return as_json(agent.summaries())


@router.api_route("/status", methods=READ)
async def status(agent: TheAgent) -> Response:
    return as_json(_status(agent))


@router.api_route("/", methods=READ)
async def page(agent: TheAgent, refresh: Refresh = "") -> Response:
    check_turning(agent.turned_at)
    node = _status(agent)
    if refresh == "title":
        return title_alone(node_title(node))
    id_of = agent.store.id_of
    names = {id_of(each.server): _name_of(each.watcher.loop.snapshot) for each in agent.servers}
    listed = [(id_of(each.server), each.latest.opened_at(), len(each.incident_ids)) for each in agent.store.departed]
    return HTMLResponse(await asyncio.to_thread(render_node_page, node, names, listed, clock.now()), headers=PRIVATE)


def _status(agent: NodeAgent) -> NodeStatus:
    listed = tuple(agent.summaries())
    awaited = None if listed else _awaited(agent)
    return NodeStatus(host=agent.host, servers=listed, gaps=agent.gaps(), waiting_for=awaited)


def _awaited(agent: NodeAgent) -> str:
    """Says which server would be watched if it started, and why one that runs may be missing."""
    namespaces, selector = " or ".join(agent.settings.namespace), agent.settings.selector
    limits = (namespaces and f"in the namespace {namespaces}", selector and f"with the labels {selector}")
    pods = " and ".join(filter(None, limits))
    return (
        f"Waiting for a vLLM server to start on {agent.host}{f', in a pod {pods}' if pods else ''}. "
        "If one is running, check that this agent sees the host's processes (hostPID, or Docker's --pid=host). "
        "A pod that has opted out, or has the sidecar, is left alone."
    )


def _name_of(snapshot: Snapshot) -> ServerName:
    name = server_name(snapshot.verdict, snapshot.environment, snapshot.port)
    return replace(name, host="")  # the page is of one host
