"""Finds signatures in text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ahocorasick_rs import AhoCorasick

from vllm_watchdog.knowledge.signature import Signature
from vllm_watchdog.knowledge.signature_files import load_signatures
from vllm_watchdog.logs.anchors import Anchors
from vllm_watchdog.privacy.client_text import RECORD_ANCHORS
from vllm_watchdog.privacy.patterns import HOW_TO_SPEED_UP, UserPattern

# Lines that no signature knows, but that the reader must not skip.
_STRUCTURE = ("Traceback (most", 'File "', 'File \\"', "Error: ", "Exception: ", " stdout P ", " stderr P ")


@dataclass(frozen=True, slots=True)
class Match:
    signature: Signature
    fields: dict[str, str]
    start: int


class Catalogue:
    """All the signatures, ready to search. Where several match, the one listed first wins."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self.signatures = tuple(signatures)
        self._with_deadline = [each for each in signatures if isinstance(each.pattern, UserPattern)]
        owners: dict[str, list[int]] = {}
        for index, signature in enumerate(self.signatures):
            for phrase in signature.phrases:
                owners.setdefault(phrase, []).append(index)
        self._owners = list(owners.values())
        self._phrases = AhoCorasick(list(owners))
        wanted = {phrase for signature in self.signatures if not signature.incidental for phrase in signature.phrases}
        anchors = {_anchor(phrase) for phrase in wanted} | {*_STRUCTURE, *RECORD_ANCHORS}
        self._anchors = Anchors([text.encode() for text in anchors])

    @property
    def problem(self) -> str | None:
        slow = [signature.id for signature in self._with_deadline if signature.has_timed_out]
        if not slow:
            return None
        return (
            f"The pattern of the signature {' and '.join(slow)} took too long on some lines, so a fault may have been "
            f"missed. {HOW_TO_SPEED_UP}"
        )

    def find(self, text: str) -> list[Match]:
        starts: dict[int, int] = {}
        for phrase, start, _ in self._phrases.find_matches_as_indexes(text, overlapping=True):
            for index in self._owners[phrase]:
                starts.setdefault(index, start)
        return [
            Match(self.signatures[index], fields, start)
            for index, start in sorted(starts.items())
            if (fields := self.signatures[index].confirm(text, start)) is not None
        ]

    def anchors_in(self, block: bytes) -> list[int]:
        """Offsets into the lines that deserve a closer look."""
        return self._anchors.find(block)


def _anchor(phrase: str) -> str:
    """The longest part of a phrase that JSON encoders leave as it is."""
    return max(re.split(r'["\\<>&]|[^ -~]', phrase), key=len) or phrase


def load_catalogue(extra: Sequence[Path] = ()) -> Catalogue:
    return Catalogue(load_signatures(extra)) if extra else _shipped()


@cache
def _shipped() -> Catalogue:
    return Catalogue(load_signatures())
