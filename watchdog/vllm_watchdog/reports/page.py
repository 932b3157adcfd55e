"""The pages: HTML documents that need nothing else. A server's is live at /, and is report.html in a bundle."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from posixpath import basename
from typing import TYPE_CHECKING

from vllm_watchdog import __version__
from vllm_watchdog.evidence.capture import Capture
from vllm_watchdog.knowledge.advice import runbook_for
from vllm_watchdog.reports import phrases, timeline
from vllm_watchdog.reports.differences import find_differences
from vllm_watchdog.reports.log_context import log_context
from vllm_watchdog.reports.merged_stacks import Branch, is_framework, merge_stacks
from vllm_watchdog.verdict import Incident, NodeStatus, ProcessVerdict

if TYPE_CHECKING:
    from jinja2 import Environment

_TEMPLATES = Path(__file__).parent / "templates"
_HOSTS_AT_A_GLANCE = 8
_LEAF_FRAMES = 6
_SHARED_FRAMES = 3


def render_page(capture: Capture, incidents: Sequence[Incident] | None = None) -> str:
    """With a list of incidents, even an empty one, it is the live page: it has downloads and refreshes itself."""
    return (
        _templates()
        .get_template("page.html")
        .render(
            capture=capture,
            verdict=capture.verdict,
            incident=capture.verdict.incident,
            is_live=incidents is not None,
            incidents=incidents,
            hosts=_hosts(capture),
            differences=find_differences(capture.environments),
            log=log_context(capture),
            branches=merge_stacks(capture),
            spans=timeline.spans(capture),
            paces=timeline.paces(capture),
        )
    )


def render_node_page(status: NodeStatus, departed: Sequence[tuple[str, float, int]]) -> str:
    """Each server that has gone comes with the time of its last incident, and their number."""
    return _templates().get_template("node.html").render(node=status, departed=departed, is_live=True)


@cache
def _templates() -> "Environment":
    # Imported here, so that a watchdog that never shows a page never pays for it.
    from jinja2 import Environment, FileSystemLoader, StrictUndefined
    from markupsafe import Markup

    def inert(value: object) -> object:
        return phrases.one_line(value, 4000) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=inert,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    script = (_TEMPLATES / "refresh.js").read_text(encoding="utf-8")
    environment.globals.update(
        say=phrases,
        basename=basename,
        unfolded=_unfolded,
        runbook_for=runbook_for,
        version=__version__,
        style=Markup((_TEMPLATES / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return environment


def _hosts(capture: Capture) -> list[tuple[str, list[ProcessVerdict]]]:
    hosts: dict[str, list[ProcessVerdict]] = {}
    for process in capture.verdict.processes:
        hosts.setdefault(process.host or "", []).append(process)
    incident = capture.verdict.incident
    first = incident.culprit.host if incident and incident.culprit and len(hosts) > _HOSTS_AT_A_GLANCE else None
    return sorted(hosts.items(), key=lambda pair: pair[0] != first)


def _unfolded(branch: Branch) -> list[int]:
    """Which frames to show: the innermost, and for a leaf also the one where it parts from the others."""
    everything = list(range(len(branch.frames)))
    telling = [index for index in everything if not is_framework(branch.frames[index])] or everything
    return telling[-_SHARED_FRAMES:] if branch.children else sorted({*telling[:1], *telling[1 - _LEAF_FRAMES :]})
