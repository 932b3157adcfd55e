"""Finds the server that a request is about. Routes get it by naming one of the dependencies at the end."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from vllm_watchdog.live.watcher import Watcher
from vllm_watchdog.node.agent import Agent
from vllm_watchdog.storage.archive import Archive
from vllm_watchdog.storage.state_folder import StateFolder


@dataclass(frozen=True, slots=True)
class Server:
    archive: Archive
    watcher: Watcher | None  # None once the server has gone
    id: str = ""
    up: str = ""  # the relative link from its page to its node's


async def _find(request: Request) -> Server:
    watched, names = request.app.state.watched, request.path_params
    if "server_id" in names:
        return await _with_id(watched, names["server_id"])
    if "pod" in names:
        return _in_pod(watched, names["namespace"], names["pod"])
    return Server(watched.archive, watched)


async def _with_id(agent: Agent, server_id: str) -> Server:
    if server := agent.servers.get(server_id):
        return Server(server.watcher.archive, server.watcher, server_id, "../../")
    if not await asyncio.to_thread(agent.folder.has_evidence, server_id):
        raise HTTPException(404, "There is no such server. /servers lists those that are watched.")
    archive = await asyncio.to_thread(Archive, StateFolder(agent.folder.of(server_id)))
    return Server(archive, None, server_id, "../../")


def _in_pod(agent: Agent, namespace: str, pod: str) -> Server:
    """For those who know the pod and not the id, such as the agent of its group's leader."""
    wanted = {"namespace": namespace, "pod": pod}.items()
    found = [each for each in agent.servers.values() if wanted <= each.labels.items()]
    if not found:
        raise HTTPException(404, "No server of that pod is watched here. /servers lists those that are.")
    server, *others = [each for each in found if each.gone_at is None] or found
    if others:
        raise HTTPException(409, "That pod has several servers. Take one from /servers, and use /servers/ID/.")
    return Server(server.watcher.archive, server.watcher, server.id, "../../../")


AnyServer = Annotated[Server, Depends(_find)]


async def _watcher(server: AnyServer) -> Watcher:
    if server.watcher is None:
        raise HTTPException(410, "This server has gone. Its page, /incidents and /dump remain.")
    return server.watcher


async def _agent(request: Request) -> Agent:
    agent: Agent = request.app.state.watched
    return agent


ItsWatcher = Annotated[Watcher, Depends(_watcher)]
TheAgent = Annotated[Agent, Depends(_agent)]
