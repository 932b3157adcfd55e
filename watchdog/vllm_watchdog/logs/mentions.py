"""Tells a failure from a mere mention of one: in a warning, in quotes, or in the prose of a bug report."""

import re

from vllm_watchdog.knowledge.names import LineRole, SignatureId
from vllm_watchdog.logs.catalogue import Match
from vllm_watchdog.logs.layers import Line
from vllm_watchdog.logs.tracebacks import EXCEPTION
from vllm_watchdog.verdict import Kind

QUIET_LEVELS = ("DEBUG", "INFO", "WARNING")
# Modules that handle single requests, and so may quote a client.
REQUEST_ORIGIN = re.compile(
    r"serving|tool_?parser|reasoning|chat_utils|api_router|protocol|_error\.py|exception_handl|backend_|structured"
)

_PROSE = re.compile(
    r"^#{1,6} |^[-*] |\b(?:I|[Ww]e|[Mm]y|[Oo]ur|[Ii]t|saw|seen?|gets?|says?|said|no|any)\b|[`\"\u201c]$"
)
# Other libraries' loggers, whose headers have no fixed form. NCCL has no level above WARN.
_QUIET_HEADER = re.compile(r"\b(?:INFO|DEBUG|WARNING|(?<!NCCL )WARN|CCL_WARN|CCL_INFO|[Ww]arning)\b|[a-z]Warning: ")
_OTHER_SIGNALS = (SignatureId.BUS_ERROR, SignatureId.SHELL_KILLED)
_REPR = re.compile(r"""\w{1,60}Error\(['"]""")  # the V0 engine and its client log a fatal exception this way


def reports_failure(line: Line, match: Match) -> bool:
    if match.signature.any_level or match.signature.role is LineRole.WARNING:
        return True
    if line.level:
        return line.level not in QUIET_LEVELS
    before = line.text[: match.start]
    prose = line.bare and _PROSE.search(before[-300:]) and not EXCEPTION.match(line.text)
    return not prose and not _QUIET_HEADER.search(before[:200])


def announces_traceback(line: Line, match: Match) -> bool:
    if not match.signature.announces:
        return False
    return not (REQUEST_ORIGIN.search(line.origin) or EXCEPTION.match(line.text) or in_quotes(line, match))


def reports_a_signal(line: Line, match: Match) -> bool:
    """Whether a dying process or its shell printed this, so that it is no part of the exception before it."""
    is_a_signal = match.signature.kind is Kind.NATIVE_CRASH or match.signature.id in _OTHER_SIGNALS
    return is_a_signal and not line.origin and not EXCEPTION.match(line.text) and not line.text.startswith("    ")


def in_quotes(line: Line, match: Match) -> bool:
    before = line.text[: match.start]
    if _REPR.fullmatch(before):
        return False
    return before.count('"') % 2 == 1 or len(re.findall(r"(?<![a-z])'|'(?![a-z])", before)) % 2 == 1
