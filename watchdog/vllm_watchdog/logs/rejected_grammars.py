"""Removes a client's regex, grammar or schema from the error that rejects it, on however many lines."""

import re

from vllm_watchdog.logs.events import Speaker
from vllm_watchdog.logs.layers import Line
from vllm_watchdog.privacy.client_text import REJECTED_GRAMMAR, REMOVED

_LONGEST = 200  # lines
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


class RejectedGrammars:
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
            if self._lines_left < 0 or (is_same_writer and not _continues(self._opener, line)):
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
        self._opener, self._lines_left = line, _LONGEST

    def _own_words(self, line: Line) -> int | None:
        """How much of the line comes before the client's text."""
        wording = None if line.text.startswith("    ") else REJECTED_GRAMMAR.search(line.text)
        if self._compiling and line.speaker == self._compiling and (raised := _EXCEPTION.match(line.text)):
            self._compiling = None
            if not wording and raised[2] and not _OF_THE_INSTALLATION.search(raised[1]):
                return raised.end()
        return wording.end() if wording else None


def _continues(opener: Line, line: Line) -> bool:
    if _NEXT_TRACEBACK.match(line.text):
        return False
    if line.level:
        return bool(line.origin) and (line.origin, line.stamp) == (opener.origin, opener.stamp)
    return not line.native_pid and not _ANOTHER_MESSAGE.search(line.text)
