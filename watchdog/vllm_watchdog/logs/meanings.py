"""What a line or a traceback was found to mean, and the bounded, redacted event that is made of it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm_collectors.topology import SETTING_NAMES
from vllm_watchdog.knowledge.names import Group, LineRole, Note, SignatureId, Stage
from vllm_watchdog.logs.catalogue import Match
from vllm_watchdog.logs.clock import LineTime
from vllm_watchdog.logs.events import LogEvent, Speaker
from vllm_watchdog.logs.layers import Line
from vllm_watchdog.logs.places import Place
from vllm_watchdog.logs.requests import request_fields
from vllm_watchdog.logs.server_facts import facts_in
from vllm_watchdog.logs.tracebacks import Found
from vllm_watchdog.privacy.redaction import Redactor
from vllm_watchdog.verdict import Kind

_TEXT_LIMIT = 600
_FIELD_LIMIT = 200
_NOWHERE = Place()
# vLLM logs these and tries something else; they are fatal when they are raised.
_RECOVERABLE = (Kind.CONFIG_ERROR, Kind.WEIGHT_LOAD_ERROR, Kind.NETWORK_CONFIG, Kind.DEVICE_ERROR)
_PARALLEL_SIZE = re.compile(rf"\b({'|'.join(SETTING_NAMES.values())})'?[=:] ?(\d{{1,5}})\b")


@dataclass(frozen=True, slots=True, kw_only=True)
class LineMeaning:
    role: LineRole
    line: Line
    text: str
    match: Match | None = None
    kind: Kind | None = None
    exception: str = ""
    place: Place = _NOWHERE
    in_worker: bool = False
    relayed: bool = False
    fields: dict[str, str] = field(default_factory=dict)

    def event(self, source: str, redactor: Redactor, when: LineTime, repeated: bool) -> LogEvent:
        line, speaker = self.line, self.line.speaker
        signature = self.match.signature if self.match else None
        # Cut after redaction, or half of a secret could stay.
        text = redactor.line(self.text.strip()[: 4 * _TEXT_LIMIT])
        host = speaker.host and redactor.line(speaker.host)
        return LogEvent(
            role=self.role,
            source=source,
            line=line.number,
            text=text if len(text) <= _TEXT_LIMIT else text[: _TEXT_LIMIT - 3] + "...",
            time=when.time,
            is_stamped=when.is_stamped,
            speaker=Speaker(speaker.name, speaker.pid or line.native_pid, host, speaker.rank),
            signature=signature.id if signature else "",
            kind=self.kind,
            stage=signature.stage if signature else None,
            title=signature.title if signature else self.exception,
            advice=signature.advice if signature else (),
            fields=_redacted(self.fields | self.match.fields, redactor) if self.match else self.fields,
            frame=self.place.frame and redactor.line(self.place.frame),
            vllm_frame=self.place.vllm_frame and redactor.line(self.place.vllm_frame),
            vague=signature.vague if signature else Note.CUT in self.fields,
            death=bool(signature and signature.death),
            in_worker=self.in_worker,
            relayed=self.relayed,
            repeated=repeated,
        )


def _redacted(fields: dict[str, str], redactor: Redactor) -> dict[str, str]:
    """Redacts each field but short numbers: the rules need ranks and pids, whatever --redact matches."""
    return {
        name: value if value[-1].isdigit() and len(value) < 8 else redactor.line(value[:_FIELD_LIMIT])
        for name, value in fields.items()
    }


def read_line(line: Line, match: Match) -> LineMeaning:
    """The meaning of a line that is no part of a traceback."""
    signature = match.signature
    if signature.stage is Stage.ARGUMENTS or Group.VERSION in match.fields:
        match.fields.update(_PARALLEL_SIZE.findall(line.text))
    match.fields.update(facts_in(line, signature.role))
    if signature.id in (SignatureId.REQUEST_STEP, SignatureId.SCHEDULER_DUMP):
        match.fields.update(request_fields(line.text))
    recoverable = signature.role is LineRole.CAUSE and line.origin and signature.kind in _RECOVERABLE
    role = LineRole.CLUE if recoverable and not signature.any_level else signature.role
    return LineMeaning(role=role, line=line, text=line.text, match=match, kind=signature.kind)


def strongest(matches: Iterable[Found]) -> Found | None:
    """The match that explains most: a named cause, else a named consequence, else a vague one such as a wrapper."""
    order = {LineRole.CAUSE: 0, LineRole.CLUE: 0, LineRole.CONSEQUENCE: 1, LineRole.WARNING: 4}

    def weakness(found: Found) -> int:
        signature = found.match.signature
        return order[signature.role] + 2 * signature.vague

    return min((found for found in matches if found.match.signature.role in order), key=weakness, default=None)
