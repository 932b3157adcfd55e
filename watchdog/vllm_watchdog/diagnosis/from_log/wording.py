"""Puts a log's root cause into words: the summary, the evidence and the advice."""

import re
from collections.abc import Iterable
from dataclasses import replace

from vllm_watchdog.diagnosis.from_log.story import LogStory
from vllm_watchdog.knowledge.names import Dumped, Group, LineRole, Note
from vllm_watchdog.knowledge.signature_files import shipped_advice
from vllm_watchdog.logs.events import LogEvent, with_label
from vllm_watchdog.logs.times import as_stamp
from vllm_watchdog.plumbing.wording import capitalised
from vllm_watchdog.verdict import Culprit, Evidence, Hint, Kind

_EVIDENCE_LIMIT = 8
_SUMMARY_QUOTE = 200
_DUMPED: dict[str, str] = {Dumped.WORKER: "a worker", Dumped.ENGINE: "the engine", Dumped.FRONT_END: "the front end"}
_PLACEHOLDER = re.compile(r"\{(\w{1,32})\}")
_COMPILED_MODULE = re.compile(r"\b\w*_C\b")
_NAME = re.compile(r"(?:from|import|load|named) '?(?:\w+\.)*(\w*[_\d]\w*)")


def summary_of(root: LogEvent, culprit: Culprit | None) -> str:
    who = ""
    if culprit and culprit.rank is not None:
        who = f"rank {culprit.rank}"
    elif culprit and culprit.pid is not None:
        who = f"process {culprit.pid}"
    if not root.signature:
        sentence = _unknown_exception(root, who or ("a program" if Note.FOREIGN in root.fields else "vLLM"))
        return capitalised(sentence)
    title = root.title or f"The log matches the signature {root.signature}"
    if root.kind is Kind.COLLECTIVE_TIMEOUT:
        return (
            f"{title}; the others waited for {who}." if who else f"{title}; the log does not show which rank was late."
        )
    is_unseen = root.role is LineRole.CONSEQUENCE and Note.DUMP not in root.fields
    # The frames of a consequence, or of an error that was passed on, are only the messenger's.
    is_telling = root.frame and not root.relayed and not (is_unseen and root.kind is Kind.WORKER_DIED)
    where = f", in {_place(root)}" if is_telling else ""
    who = who or _DUMPED.get(root.fields.get(Note.DUMP, ""), "")
    lead = f"{who.capitalize()}: " if who else ""
    return f"{lead}{title}{where}.{' The cause is not in this log.' if is_unseen else ''}"


def _unknown_exception(root: LogEvent, who: str) -> str:
    where = f"In {_place(root)}, " if root.frame else ""
    if Note.CUT in root.fields:
        return f"{where}{who} failed. The traceback is cut off before its exception."
    quote = root.text if len(root.text) <= _SUMMARY_QUOTE else root.text[:_SUMMARY_QUOTE] + "..."
    return f"{where}{who} raised {quote}"


def _place(event: LogEvent) -> str:
    return f"{event.frame}" if event.vllm_frame in (None, event.frame) else f"{event.frame} under {event.vllm_frame}"


def dated(summary: str, event: LogEvent, sequel: Iterable[LogEvent] = ()) -> str:
    """Adds when a saved log's event happened. What followed a line with no stamp bounds its time."""
    later = (one.time for one in sequel if one.is_stamped and one.source == event.source and one.line > event.line)
    latest = event.time if event.is_stamped else next(later, None)
    if event.time is None:
        if latest is None:
            return summary
        when = f"Logged at or before {as_stamp(latest)}."
    elif latest is None:
        when = f"Logged at or after {as_stamp(event.time)}."
    elif latest == event.time:
        when = f"Logged at {as_stamp(latest)}."
    else:
        when = f"Logged between {as_stamp(event.time)} and {as_stamp(latest)}."
    return f"{summary}{'' if summary.endswith(('.', '!', '?')) else '.'} {when}"


def evidence_for(story: LogStory, root: LogEvent) -> tuple[Evidence, ...]:
    """The root, then one line for each other thing that went wrong."""
    rest: dict[tuple[str | None, ...], LogEvent] = {}
    for event in (*filter(None, [_warned_of(story, root)]), *story.fatal):
        if (event.source, event.line) != (root.source, root.line):
            key = event.signature or event.title, event.fields.get(Group.COMPLETED), event.fields.get(Group.XID)
            seen = rest.get(key)
            rest[key] = replace(seen, count=seen.count + event.count) if seen else event
    evidence = [root.evidence()]
    for event in list(rest.values())[: _EVIDENCE_LIMIT - 1]:
        is_consequence, rank = event.role is LineRole.CONSEQUENCE, story.rank_map.of_speaker(event)
        evidence.append(
            replace(event, text=with_label(event.text, is_consequence=is_consequence, rank=rank)).evidence()
        )
    return tuple(evidence)


def hints_in(story: LogStory, event: LogEvent) -> tuple[Hint, ...]:
    """What the event's signature advises. A sentence that needs a value which the log lacks is left out."""
    others = [name for name in story.interfaces if name != event.fields.get(Group.MISSING)]
    values = event.fields | ({"interfaces": ", ".join(others)} if others else {})
    shipped = shipped_advice(event.signature)
    hints = [
        Hint(_PLACEHOLDER.sub(lambda name: values[name[1]], form), followed_by=1, is_verbatim=form not in shipped)
        for form in event.advice
        if all(name in values for name in _PLACEHOLDER.findall(form))
    ]
    if warning := _warned_of(story, event):
        absent = warning.fields[Group.ABSENT]
        hints.insert(0, Hint(f"Start with the earlier warning: {absent} did not load.", followed_by=1))
    return tuple(hints)


def _warned_of(story: LogStory, root: LogEvent) -> LogEvent | None:
    """The earlier warning about what the error misses. Healthy starts warn of missing modules too."""
    for warning in story.absent:
        names = {warning.fields[Group.ABSENT], *_NAME.findall(warning.text)}
        if any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", root.text) for name in names):
            return warning
    if Group.NEEDS_A_LIBRARY not in root.fields:
        return None
    return next((one for one in story.absent if _COMPILED_MODULE.search(one.text) or ".so" in one.text), None)
