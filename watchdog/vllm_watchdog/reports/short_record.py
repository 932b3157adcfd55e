"""As much of an incident's record as a report has room for. The page and the bundle have all of it."""

from vllm_watchdog.reports import record
from vllm_watchdog.verdict import Incident, Occurrence

_FIRST_HAPPENINGS, _LAST_HAPPENINGS = 2, 4
_MAX_IN_FLIGHT = 4


def short_history(incident: Incident) -> list[str]:
    """Empty while nothing has happened since it opened."""
    if all(each.what in (Occurrence.BEGAN, Occurrence.OPENED) for each in incident.history):
        return []
    lines = record.history_lines(incident)
    if (between := len(lines) - _FIRST_HAPPENINGS - _LAST_HAPPENINGS) > 1:
        lines[_FIRST_HAPPENINGS:-_LAST_HAPPENINGS] = [f"and {between} more"]
    return lines


def short_in_flight(incident: Incident) -> list[str]:
    lines = record.in_flight_lines(incident)
    if (beyond := len(lines) - _MAX_IN_FLIGHT) > 1:
        lines[_MAX_IN_FLIGHT:] = [f"and {beyond} more"]
    return lines
