"""Removes what clients and models wrote from a log, across its lines. It is never evidence and never kept."""

import re
from collections.abc import Iterable
from dataclasses import replace

from vllm_watchdog.logs.events import Speaker
from vllm_watchdog.logs.layers import Line
from vllm_watchdog.logs.times import DAY, elapsed, seconds
from vllm_watchdog.privacy.client_text import CLIENT_TEXT_START, REJECTED_GRAMMAR, REMOVED

_RECORD = re.compile(
    r"(?:Received request|Generated (?:response|text)|Request \S{1,256} (?:details|JSON body)|Prompt:)"
)
_RECORD_END = re.compile(
    r"(?:lora_request|adapter_request|embeds shape|finish_reason): [^'\"]{1,200}$|token_ids: \[[\d, ]*+\]\.?$"
)
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+(')?|"(?:[^"\\]|\\.)*+(")?""")
_REQUEST_LOGGER = re.compile(r"(?:^|/)request_logger\.py:|entrypoints/logger\.py:")
_LONGEST_END = 4096
_MAX_ORIGINS = 64
_QUOTATION = re.compile(
    # A chat template's markup, or Markdown's
    r"</?(?:think|thinking|reasoning|answer|solution|tool_call|tool_response|function[=_]\w{0,60})>"
    r"|<[|\uff5c]|\[/?(?:INST|THINK|TOOL_CALLS)\]|\\{1,2}boxed\{|```"
    # Words that announce it
    r"|(?i:\b(?:answer|completion|response|reply|output|generation|generated|prediction|solution|sample|rollout|text"
    r"|prompt|parse|json|said)s?\b[a-z ]{0,24}[:=] ?)(?P<announced>)(?=\W{0,3}\S+ [^\W\d]\S* \S+ \S|[^ -~]{4})"
)
_QUOTED = re.compile(r"""(?<!\w)b?(?:'((?:[^'\\]|\\.)*+)(?:'|$)|"((?:[^"\\]|\\.)*+)(?:"|$))""")
_PROSE = re.compile(r"(?:[^\W\d_]{1,20}[,.:;!?]? ){4}|[^ -~]{8}|\\n")
_ANOTHER_ERROR = re.compile(r"(?:[Ee]rror|[Ee]xception|Command):?[ (]$")

_LONGEST_GRAMMAR = 200  # lines
# Whatever is raised below these is about the client's grammar. Applying a bitmask is not: device errors surface there.
_COMPILING_FRAME = re.compile(
    r'File "[^"]*(?:structured_output|guided_decoding|xgrammar|llguidance|outlines|lmformatenforcer|interegular)[^"]*"'
    r", line \d+, in _?(?:validate_|compile_|create_grammar|serialize_|build_regex|get_parser|parse_pattern"
    r"|convert_lark|from_(?:regex|ebnf|lark|json_schema|structural_tag))"
)
_EXCEPTION = re.compile(r"((?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception|error))(: |$)")
_OF_THE_INSTALLATION = re.compile(r"(?:Import|ModuleNotFound|Attribute|Memory|OS|Permission|FileNotFound)Error$")
_NEXT_TRACEBACK = re.compile(r"Traceback \(most recent|The above exception was|During handling of the above")
# With no header to tell whose a line is, these must not be lost.
_ANOTHER_MESSAGE = re.compile(
    r"^(?:[\w.]+(?:Error|Exception): |Process |Exception in |Fatal Python|terminate called|\[)"
    r"|Segmentation fault|core dumped|Killed|Aborted|Bus error"
)

# Nothing else may stand on the line, and only these words are kept, so no client's text is.
_SHELLS_REPORT = re.compile(
    r"(?:\S{1,200}: line \d{1,6}: {1,8}\d{1,9} |\[\d{1,3}\][+-]? {1,8}(?:\d{1,9} )?|zsh: |(?=\w[\w ]{4,24}(?:\(|$)))"
    r"(?P<signal>(?i:segmentation fault|abort(?:ed)?|bus error|illegal instruction|floating point exception|killed))"
    r"(?P<core> {0,24}\(core dumped\))?(?: {0,40}$| {2}|(?(core) |(?!)))"
)
_LINES_AFTER_A_REPORT = 8  # a prompt, or Python's warning about leaked semaphores


def _unfinished(text: str) -> bool:
    if _RECORD_END.search(text[-_LONGEST_END:]):
        return False
    if any(string.lastindex is None for string in _STRING.finditer(text)):
        return True
    rest = _STRING.sub("", text)
    return rest.count("[") > rest.count("]")


def begins_inside_a_request(lines: Iterable[Line]) -> bool:
    """Whether the lines start part way through a logged request: one ends before any begins."""
    for line in lines:
        if _RECORD.search(line.text):
            return False
        if _RECORD_END.search(line.text[-_LONGEST_END:]):
            return True
    return False


class ClientText:
    """Follows a client's text across lines, whether they repeat the record's header or have none."""

    def __init__(self) -> None:
        self._origins: set[str] = set()
        self._opener: Line | None = None
        self.grammars = RejectedGrammars()

    @property
    def open(self) -> bool:
        return self._opener is not None or self.grammars.open

    def screen(self, line: Line) -> bool:
        """Removes the client's text from `line`. Returns whether the whole record is about a request."""
        if self._opener and self._continues(self._opener, line):
            if _RECORD_END.search(line.text[-_LONGEST_END:]):
                self._opener = None
            line.text = REMOVED
            return True
        self._opener = None
        if self.grammars.screen(line) or (line.level == "DEBUG" and "tool_parser" in line.origin):
            line.text = REMOVED
            return True
        start = CLIENT_TEXT_START.search(line.text)
        record = bool(start and _RECORD.match(line.text, start.start()))
        if not record and line.origin and (line.origin in self._origins or _REQUEST_LOGGER.search(line.origin)):
            line.text = REMOVED
            return True
        if not start:
            return False
        if record and line.origin and not line.origin.endswith(":0") and len(self._origins) < _MAX_ORIGINS:
            self._origins.add(line.origin)
        if (record or line.level in ("INFO", "DEBUG")) and _unfinished(line.text[start.end() :]):
            self._opener = line
        line.text = line.text[: start.end()] + REMOVED
        return record

    @staticmethod
    def _continues(opener: Line, line: Line) -> bool:
        if line.origin == opener.origin and line.stamp == opener.stamp and line.origin:
            return True
        if not line.origin:
            # A prompt that someone shortened by hand never closes: the access log, at the latest, ends it.
            return line.level != "INFO" and (bool(opener.origin) or line.bare)
        began, now = seconds(opener.stamp), seconds(line.stamp)
        # A record from another day is a log that the client pasted.
        return began is not None and now is not None and not -60 <= elapsed(began, now) <= DAY


def without_quotations(message: str) -> str:
    """Cuts what a model or a client wrote out of an exception's message, which quotes it when parsing fails.

    It cuts to the end, since the quoted text decides for itself where it seems to end.
    """
    starts = [len(message)]
    if found := _QUOTATION.search(message):
        starts.append(found.start() if found["announced"] is None else found.end())
    for string in _QUOTED.finditer(message):
        if _PROSE.search(string[1] or string[2] or "") and not _ANOTHER_ERROR.search(message, 0, string.start()):
            starts.append(string.start())
            break
    return message if len(starts) == 1 else message[: min(starts)] + REMOVED


class RejectedGrammars:
    """Removes a client's regex, grammar or schema from the error that rejects it, on however many lines."""

    def __init__(self) -> None:
        self._compiling: Speaker | None = None  # whose traceback has passed through a grammar's compiler
        self._opener: Line | None = None
        self._lines_left = 0

    @property
    def open(self) -> bool:
        return self._opener is not None

    def see_frame(self, speaker: Speaker, text: str) -> None:
        if 'File "' in text and _COMPILING_FRAME.search(text):
            self._compiling = speaker

    def screen(self, line: Line) -> bool:
        """Cuts the line on which a rejection begins. Returns whether the line only continues one."""
        if self._opener:
            self._lines_left -= 1
            is_same_writer = line.speaker == self._opener.speaker or line.bare
            if self._lines_left < 0 or (is_same_writer and not _continues_a_rejection(self._opener, line)):
                self._opener = None
            elif is_same_writer:
                return bool(line.text.strip())
        self.see_frame(line.speaker, line.text)
        if (kept := self._own_words(line)) is not None:
            line.text = line.text[:kept] + REMOVED
            self.follow(line)
        return False

    def follow(self, line: Line) -> None:
        """Treats the further lines of this one's message as the client's too."""
        self._opener, self._lines_left = line, _LONGEST_GRAMMAR

    def _own_words(self, line: Line) -> int | None:
        """How much of the line comes before the client's text."""
        wording = None if line.text.startswith("    ") else REJECTED_GRAMMAR.search(line.text)
        if self._compiling and line.speaker == self._compiling and (raised := _EXCEPTION.match(line.text)):
            self._compiling = None
            if not wording and raised[2] and not _OF_THE_INSTALLATION.search(raised[1]):
                return raised.end()
        return wording.end() if wording else None


def _continues_a_rejection(opener: Line, line: Line) -> bool:
    if _NEXT_TRACEBACK.match(line.text):
        return False
    if line.level:
        return bool(line.origin) and (line.origin, line.stamp) == (opener.origin, opener.stamp)
    return not line.native_pid and not _ANOTHER_MESSAGE.search(line.text)


class LastWords:
    """Holds a shell's report of a signal that was seen inside a logged request.

    It counts only if the request's record never ends. One that does end was all the client's, whatever it quoted.
    """

    def __init__(self) -> None:
        self._report: Line | None = None

    def see(self, line: Line) -> None:
        """Looks at a line of an open request's record, before the client's text is removed."""
        if line.bare and (found := _SHELLS_REPORT.match(line.text)):
            words = found["signal"].capitalize().replace("Aborted", "Abort").replace("Abort", "Aborted")
            self._report = replace(line, text=words + (" (core dumped)" if found["core"] else ""))
        elif self._report and line.number - self._report.number > _LINES_AFTER_A_REPORT:
            self._report = None

    def take(self) -> Line | None:
        report, self._report = self._report, None
        return report
