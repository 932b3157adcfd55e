"""The node agent's routes: the list of servers, and below each of them its own."""

import asyncio
from dataclasses import replace

from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_collectors.system import clock
from vllm_watchdog.http.access import check_access
from vllm_watchdog.http.answers import METRICS_TYPE, Answer, application, as_json, check_turning, guarded, health
from vllm_watchdog.http.metrics import build_registry
from vllm_watchdog.http.node_metrics import NodeMetrics
from vllm_watchdog.http.refreshing import PRIVATE, add_slash, title_alone, wants_only_title, way_up
from vllm_watchdog.http.routes import build_app
from vllm_watchdog.http.saved import SavedRoutes
from vllm_watchdog.node.agent import Agent
from vllm_watchdog.node.listing import summaries
from vllm_watchdog.node.server import WatchedServer
from vllm_watchdog.reports.names import ServerName, gone_title, node_title, server_name
from vllm_watchdog.reports.page import render_gone_page, render_node_page
from vllm_watchdog.storage.archive import Archive
from vllm_watchdog.storage.state_folder import StateFolder
from vllm_watchdog.verdict import NodeStatus


def build_node_app(agent: Agent) -> Starlette:
    routes = _NodeRoutes(agent)
    private: dict[str, Answer] = {"/": routes.page, "/status": routes.status, "/servers": routes.servers}
    private |= dict.fromkeys(("/servers/{server}", "/pods/{namespace}/{pod}"), add_slash)
    return application(
        [
            Route("/metrics", routes.metrics),
            Route("/healthz", routes.healthz),
            *guarded(agent.settings.token_file, private),
            Mount("/servers/{server}", routes.of_server),
            Mount("/pods/{namespace}/{pod}", routes.of_pod),
        ]
    )


class _NodeRoutes:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._registry = build_registry(NodeMetrics(agent))
        self._apps: dict[WatchedServer, Starlette] = {}

    async def metrics(self, _: Request) -> Response:
        self._forget_retired()
        return Response(generate_latest(self._registry), media_type=METRICS_TYPE)

    async def healthz(self, _: Request) -> Response:
        return health(self._agent.turned_at)

    async def servers(self, _: Request) -> Response:
        return as_json(summaries(self._agent.servers.values()))

    async def status(self, _: Request) -> Response:
        return as_json(self._status())

    async def page(self, request: Request) -> Response:
        agent, status = self._agent, self._status()
        check_turning(agent.turned_at)
        if wants_only_title(request):
            return title_alone(node_title(status))
        names = {identity: _name_of(server) for identity, server in agent.servers.items()}
        departed = await asyncio.to_thread(agent.folder.departed, agent.servers)
        listed = [(each.id, each.last_incident_at, each.incidents) for each in departed]
        page = await asyncio.to_thread(render_node_page, status, names, listed, clock.now())
        return HTMLResponse(page, headers=PRIVATE)

    async def of_server(self, scope: Scope, receive: Receive, send: Send) -> None:
        check_access(Request(scope), self._agent.settings.token_file)
        identity = scope["path_params"]["server"]
        server = self._agent.servers.get(identity)
        app = self._app_of(server) if server else await asyncio.to_thread(self._app_of_departed, identity)
        await app(scope, receive, send)

    async def of_pod(self, scope: Scope, receive: Receive, send: Send) -> None:
        """For those who know the pod and not the id, such as the agent of its group's leader."""
        check_access(Request(scope), self._agent.settings.token_file)
        wanted = scope["path_params"].items()
        found = [each for each in self._agent.servers.values() if wanted <= each.labels.items()]
        if not found:
            raise HTTPException(404, "No server of that pod is watched here. /servers lists those that are.")
        if len(found := [each for each in found if each.gone_at is None] or found) > 1:
            raise HTTPException(409, "That pod has several servers. Take one from /servers, and use /servers/ID/.")
        await self._app_of(found[0])(scope, receive, send)

    def _status(self) -> NodeStatus:
        agent = self._agent
        return NodeStatus(host=agent.host, servers=tuple(summaries(agent.servers.values())), gaps=agent.gaps())

    def _app_of(self, server: WatchedServer) -> ASGIApp:
        self._forget_retired()
        if server not in self._apps:
            self._apps[server] = build_app(server.watcher)
        return self._apps[server]

    def _forget_retired(self) -> None:
        self._apps = {server: app for server, app in self._apps.items() if not server.is_retired}

    def _app_of_departed(self, identity: str) -> ASGIApp:
        if not self._agent.folder.has_evidence(identity):
            raise HTTPException(404, "There is no such server. /servers lists those that are watched.")
        saved = SavedRoutes(Archive(StateFolder(self._agent.folder.of(identity))))

        async def page(request: Request) -> Response:
            if wants_only_title(request):
                return title_alone(gone_title(identity))
            text = await asyncio.to_thread(render_gone_page, identity, saved.incidents(), way_up(request))
            return HTMLResponse(text, 410, PRIVATE)

        answers = {"/": page, **saved.table(), "/dump": saved.latest_dump, "/{other:path}": _has_gone}
        return application([Route(path, answer) for path, answer in answers.items()])


def _name_of(server: WatchedServer) -> ServerName:
    snapshot = server.watcher.loop.snapshot
    name = server_name(snapshot.verdict, snapshot.environment, snapshot.port)
    return replace(name, host="")  # the page is of one host


async def _has_gone(_: Request) -> Response:
    raise HTTPException(410, "This server has gone. Its page, /incidents and /dump remain.")
