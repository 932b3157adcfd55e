"""Cuts what a model or a client wrote out of an exception's message. Programs quote it when they cannot parse it."""

import re

from vllm_watchdog.privacy.client_text import REMOVED

_QUOTATION = re.compile(
    # A chat template's markup, or Markdown's
    r"</?(?:think|thinking|reasoning|answer|solution|tool_call|tool_response|function[=_]\w{0,60})>"
    r"|<[|\uff5c]|\[/?(?:INST|THINK|TOOL_CALLS)\]|\\{1,2}boxed\{|```"
    # Words that announce it
    r"|(?i:\b(?:answer|completion|response|reply|output|generation|generated|prediction|solution|sample|rollout|text"
    r"|prompt|parse|json|said)s?\b[a-z ]{0,24}[:=] ?)(?P<announced>)(?=\W{0,3}\S+ [^\W\d]\S* \S+ \S|[^ -~]{4})"
)
_STRING = re.compile(r"""(?<!\w)b?(?:'((?:[^'\\]|\\.)*+)(?:'|$)|"((?:[^"\\]|\\.)*+)(?:"|$))""")
_PROSE = re.compile(r"(?:[^\W\d_]{1,20}[,.:;!?]? ){4}|[^ -~]{8}|\\n")
_ANOTHER_ERROR = re.compile(r"(?:[Ee]rror|[Ee]xception|Command):?[ (]$")


def without_quotations(message: str) -> str:
    """Cuts to the end, since the quoted text decides for itself where it seems to end."""
    starts = [len(message)]
    if found := _QUOTATION.search(message):
        starts.append(found.start() if found["announced"] is None else found.end())
    for string in _STRING.finditer(message):
        if _PROSE.search(string[1] or string[2] or "") and not _ANOTHER_ERROR.search(message, 0, string.start()):
            starts.append(string.start())
            break
    return message if len(starts) == 1 else message[: min(starts)] + REMOVED
