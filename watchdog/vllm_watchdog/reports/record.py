"""Puts an incident's record into plain text: what ran and where, when it began and ended, and what was in flight."""

from vllm_watchdog.reports import phrases
from vllm_watchdog.verdict import Circumstances, Incident, Occurrence, RequestInFlight

_MAX_CHARACTERS = 120  # of one fact
# What a report has room for. The page and the bundle have everything.
_FIRST_HAPPENINGS, _LAST_HAPPENINGS = 2, 4
_MAX_IN_FLIGHT = 4


def context_line(circumstances: Circumstances | None) -> str:
    """Says what was running. A fact that was not seen is left out, so the line may be empty."""
    known = circumstances or Circumstances()
    facts = {
        "vLLM {}": known.versions.get("vllm"),
        "model {}": known.model,
        "platform {}": known.platform,
        "{}": known.parallelism,
        "attention {}": known.attention_backend,
        "speculative decoding {}": known.speculative_decoding,
    }
    return _joined(facts)


def place_line(circumstances: Circumstances | None) -> str:
    """Says where it ran. This line may be empty too."""
    known = circumstances or Circumstances()
    return _joined({f"{name} {{}}": getattr(known, name) for name in ("node", "namespace", "workload", "image")})


def _joined(facts: dict[str, str | None]) -> str:
    return ", ".join(form.format(phrases.one_line(fact, _MAX_CHARACTERS)) for form, fact in facts.items() if fact)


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


def short_history(incident: Incident) -> list[str]:
    """The first and last lines of the history, or none while nothing has happened since the incident opened."""
    if all(each.what in (Occurrence.BEGAN, Occurrence.OPENED) for each in incident.history):
        return []
    return _shortened(history_lines(incident), _FIRST_HAPPENINGS, _LAST_HAPPENINGS)


def short_in_flight(incident: Incident) -> list[str]:
    return _shortened(in_flight_lines(incident), _MAX_IN_FLIGHT, 0)


def _shortened(lines: list[str], first: int, last: int) -> list[str]:
    between = len(lines) - first - last
    return [*lines[:first], f"and {between} more", *lines[first + between :]] if between > 1 else lines
