"""Reads the peers' pages: their reports go to the diagnosis, the rest to the bundle."""

import re
import uuid
from dataclasses import dataclass, replace

from vllm_collectors.observations import PeerPage, Stack
from vllm_collectors.system.environment import Environment
from vllm_watchdog import __version__
from vllm_watchdog.diagnosis.inputs import PeerAnswer
from vllm_watchdog.evidence.capture import LogExcerpt, NodePage
from vllm_watchdog.plumbing.codec import from_json

_FORGET_SECONDS = 600.0


@dataclass(frozen=True, slots=True)
class _Sender:
    """The part of a page that every version can read."""

    instance: str
    version: str = "0.1.0"  # whose pages name none


class PeerIntake:
    def __init__(self) -> None:
        self.instance = uuid.uuid4().hex  # of this watcher
        self._pages: dict[str, tuple[float, NodePage]] = {}
        self._stacks: list[tuple[str, Stack]] = []

    def read(self, fetched: PeerPage) -> PeerAnswer | None:
        """What a peer's page tells the diagnosis, or None if the page is this watchdog's own."""
        unread = PeerAnswer(at=fetched.at, peer=fetched.peer, report=None)
        if fetched.body is None:
            return unread
        try:
            if (version := from_json(_Sender, fetched.body).version) != __version__:
                shown = f"version {version}" if re.fullmatch(r"[\w.+-]{1,40}", version) else "another version"
                fix = f"This node runs {__version__}. Run the same version on both."
                return replace(unread, problem=f"runs {shown} of the watchdog, so its ranks are not judged. {fix}")
            page = from_json(NodePage, fetched.body)
        except ValueError:
            return replace(unread, problem="sent a page that cannot be read. Check that it is a watchdog's address.")
        if page.instance == self.instance:
            return None
        recent = {peer: kept for peer, kept in self._pages.items() if fetched.at - kept[0] < _FORGET_SECONDS}
        own = [peer for peer, (_, each) in recent.items() if peer == fetched.peer or each.instance == page.instance]
        # Logs come only on request, and a peer that has crashed may not answer again.
        logs = next(filter(None, [page.logs, *(recent.pop(peer)[1].logs for peer in own)]), ())
        self._pages = {**recent, fetched.peer: (fetched.at, replace(page, stacks=(), logs=logs))}
        offset = fetched.at - page.at
        self._stacks += [(page.report.host, replace(stack, at=stack.at + offset)) for stack in page.stacks]
        return PeerAnswer(at=fetched.at, peer=fetched.peer, report=page.report, instance=page.instance)

    def take_stacks(self) -> list[tuple[str, Stack]]:
        stacks, self._stacks = self._stacks, []
        return stacks

    def environments(self) -> list[Environment]:
        return sorted((page.environment for _, page in self._pages.values()), key=lambda each: each.host)

    def logs(self) -> list[LogExcerpt]:
        return [
            replace(log, source=f"{page.report.host}-{log.source.rpartition('/')[2]}")
            for _, page in self._pages.values()
            for log in page.logs
        ]
