"""An incident's record in words: when it began and ended, what happened, and what was in flight."""

from vllm_watchdog.reports import phrases
from vllm_watchdog.verdict import Incident, RequestInFlight


def start(incident: Incident) -> str:
    if incident.began_at is None:
        return ""
    unseen = " or earlier (the start was not seen)" if incident.start_was_seen is False else ""
    return phrases.date(incident.began_at) + unseen


def end(incident: Incident) -> str:
    if incident.resolved_at is None:
        return ""
    unseen = " or earlier (the end was not seen)" if incident.end_was_seen is False else ""
    return phrases.date(incident.resolved_at) + unseen


def history_lines(incident: Incident) -> list[str]:
    return [f"{phrases.time_of_day(each.at)} {each.text}" for each in incident.history]


def in_flight_lines(incident: Incident) -> list[str]:
    """The counts, then one line for each request."""
    work = incident.in_flight
    if work is None:
        return []
    counts = {"Open connections": work.connections, "Running": work.running, "Waiting": work.waiting}
    known = " ".join(f"{name}: {count}." for name, count in counts.items() if count is not None)
    return [*filter(None, [known]), *map(_request, work.requests)]


def _request(request: RequestInFlight) -> str:
    facts = (
        request.age is not None and f"{phrases.duration(request.age)} old",
        request.prompt_tokens is not None and f"{request.prompt_tokens} prompt tokens",
        request.output_tokens is not None and f"{request.output_tokens} generated",
    )
    return ", ".join([request.id, *(fact for fact in facts if fact)])
