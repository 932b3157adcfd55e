"""The parts that a log line can play."""

from enum import StrEnum


class LineRole(StrEnum):
    """What a line means for the diagnosis."""

    CAUSE = "cause"
    CONSEQUENCE = "consequence"  # fatal, but something else went wrong first
    CLUE = "clue"  # harmless alone; explains a failure that follows it
    WARNING = "warning"  # someone is slow; a hang only if the log ends that way
    MILESTONE = "milestone"
    READY = "ready"
    STATS = "stats"
    ACTIVITY = "activity"  # shows a running server, but not that its engine advances
    STOP = "stop"
    FACT = "fact"


FAILURE_ROLES = frozenset({LineRole.CAUSE, LineRole.CONSEQUENCE, LineRole.CLUE, LineRole.WARNING})
ROUTINE_ROLES = frozenset({LineRole.STATS, LineRole.ACTIVITY})
