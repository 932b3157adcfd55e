"""One change of an incident, in the words that are sent."""

import hashlib
import re
from dataclasses import dataclass

from vllm_watchdog.diagnosis.outcome import Change, Event
from vllm_watchdog.reports import phrases
from vllm_watchdog.verdict import Ending, State

EVENTS = (Event.OPENED, Event.CHANGED, Event.RESOLVED, Event.RESTARTED)
_MAX_CHARACTERS = 1000  # PagerDuty refuses a summary of more than 1024
_MAX_SUMMARY = 450
# What begins a mention, a channel's name, a link or a code block in Slack, Discord, Mattermost and Teams.
_MARKUP = re.compile(r"@|<(?=\S)|\](?=\()|`(?=`)")
_BREAK = "\N{ZERO WIDTH SPACE}"


@dataclass(frozen=True, slots=True)
class Message:
    change: Change
    host: str
    server: str | None  # its id on a node
    is_over: bool  # also for a restart that is told after the end

    @property
    def key(self) -> str:
        """What joins the messages of one incident. It is equal for all of them, also from a new container."""
        incident = self.change.incident
        return hashlib.sha256(f"{self.server} {incident.id} {incident.opened_at}".encode()).hexdigest()[:32]

    @property
    def text(self) -> str:
        incident = self.change.incident
        routes = f"/servers/{self.server}" if self.server else ""
        lines = (
            f"vLLM on {self.server or self.host} {self._news()}",
            f"Bundle: {routes}/incidents/{incident.id}/dump",
            phrases.context_line(incident.circumstances),
            phrases.place_line(incident.circumstances),
        )
        text = "\n".join(phrases.one_line(line, _MAX_CHARACTERS) for line in lines if line)
        return _MARKUP.sub(rf"\g<0>{_BREAK}", text)[:_MAX_CHARACTERS]

    def _news(self) -> str:
        change, incident = self.change, self.change.incident
        if change.event is Event.RESTARTED:
            return f"is being restarted after {incident.kind}. {change.text}"
        if change.event is Event.RESOLVED:
            lasted = phrases.duration((incident.resolved_at or 0) - (incident.began_at or 0))
            was_seen = incident.began_at and False not in (incident.start_was_seen, incident.end_was_seen)
            after = f" after {lasted}" if was_seen else ""
            if incident.ending is Ending.GONE:
                return f"is gone, and did not come back from its {incident.kind}. That incident is closed{after}."
            how = "was started again" if incident.ending is Ending.REPLACED else "has recovered"
            return f"{how}, and is now {change.state}. Its {incident.kind} is over{after}."
        state = "has crashed" if change.state is State.CRASHED else f"is {change.state}"
        again = ", now" if change.event is Event.CHANGED else ""
        return f"{state}{again}: {incident.kind}. {phrases.one_line(incident.summary, _MAX_SUMMARY)}"


class NotDeliveredError(Exception):
    """A message did not arrive. The text gives the cause and the fix, and never the URL."""

    def __init__(self, text: str, *, is_final: bool = False) -> None:
        super().__init__(text)
        self.is_final = is_final  # trying again would not help
