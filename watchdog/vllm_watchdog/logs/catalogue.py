"""Loads the signatures, and finds them in text."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from ahocorasick_rs import AhoCorasick, BytesAhoCorasick, Implementation
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.knowledge.data_files import known_only
from vllm_watchdog.knowledge.line_roles import FAILURE_ROLES, LineRole
from vllm_watchdog.knowledge.stages import Stage
from vllm_watchdog.privacy.client_text import RECORD_ANCHORS
from vllm_watchdog.privacy.encoding import encoding_of
from vllm_watchdog.privacy.patterns import compile_bounded
from vllm_watchdog.verdict import Kind

_MATCH_LIMIT = 2000  # characters around a phrase that a pattern sees
_FILE_LIMIT = 1024 * 1024
_SHIPPED = Path(__file__).parents[1] / "knowledge" / "signatures"
# Lines that no signature knows, but that the reader must not skip.
_STRUCTURE = ("Traceback (most", 'File "', 'File \\"', "Error: ", "Exception: ", " stdout P ", " stderr P ")


class Signature(BaseModel):
    """One message, or family of messages. docs/logs.md describes the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str = Field(pattern=r"^[\w.-]{1,64}$")
    role: LineRole = LineRole.CAUSE
    kind: Kind | None = None
    stage: Stage | None = None
    phrases: tuple[Annotated[str, Field(min_length=4)], ...] = Field(min_length=1)
    pattern: re.Pattern[str] | None = None
    title: str = ""
    advice: tuple[str, ...] = ()
    origin: str = ""
    sample: str
    vague: bool = False
    death: bool = False
    announces: bool = False
    any_level: bool = False
    incidental: bool = False

    @field_validator("phrases", "advice", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    _known = field_validator("role", "kind", "stage")(known_only)

    @field_validator("pattern", mode="before")
    @classmethod
    def _bounded(cls, value: object) -> object:
        return compile_bounded(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.role in FAILURE_ROLES and self.kind is None:
            raise ValueError(f"a {self.role} needs a kind")
        if self.role is LineRole.MILESTONE and self.stage is None:
            raise ValueError("a milestone needs a stage")
        starts = [self.sample.find(phrase) for phrase in self.phrases if phrase in self.sample]
        if not starts or self.confirm(self.sample, min(starts)) is None:
            raise ValueError("its sample must hold one of its phrases and match its pattern")
        return self

    def confirm(self, text: str, start: int) -> dict[str, str] | None:
        """The pattern's named groups, or None if it does not match."""
        if self.pattern is None:
            return {}
        begin = max(0, start - _MATCH_LIMIT // 4)
        match = self.pattern.search(text, begin, begin + _MATCH_LIMIT)
        return {name: value for name, value in match.groupdict().items() if value} if match else None


@dataclass(frozen=True, slots=True)
class Match:
    signature: Signature
    fields: dict[str, str]
    start: int


class Catalogue:
    """Where several signatures match, the one listed first wins."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self.signatures = tuple(signatures)
        owners: dict[str, list[int]] = {}
        for index, signature in enumerate(self.signatures):
            for phrase in signature.phrases:
                owners.setdefault(phrase, []).append(index)
        self._owners = list(owners.values())
        self._phrases = AhoCorasick(list(owners))
        wanted = {phrase for signature in self.signatures if not signature.incidental for phrase in signature.phrases}
        anchors = {_anchor(phrase) for phrase in wanted} | {*_STRUCTURE, *RECORD_ANCHORS}
        self._anchors = BytesAhoCorasick([text.encode() for text in sorted(anchors)], implementation=Implementation.DFA)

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
        return [start for _, start, _ in self._anchors.find_matches_as_indexes(block)]


def _anchor(phrase: str) -> str:
    """The longest part of a phrase that JSON encoders leave as it is."""
    return max(re.split(r'["\\<>&]|[^ -~]', phrase), key=len) or phrase


def load_catalogue(extra: Sequence[Path] = ()) -> Catalogue:
    """A site's signatures come first, and replace shipped ones with the same id."""
    if not extra:
        return _shipped()
    own = [signature for path in extra for signature in _read(path)]
    replaced = {signature.id for signature in own}
    return Catalogue([*own, *(signature for signature in _shipped().signatures if signature.id not in replaced)])


@cache
def _shipped() -> Catalogue:
    return Catalogue([signature for path in sorted(_SHIPPED.glob("*.toml")) for signature in _read(path)])


def _read(path: Path) -> list[Signature]:
    document = _parse(path)
    entries = document.get("signature")
    if set(document) != {"signature"} or not isinstance(entries, list):
        raise WatchdogError(f"{path} must hold [[signature]] tables and nothing else. See docs/logs.md for an example.")
    signatures: dict[str, Signature] = {}
    for position, entry in enumerate(entries, 1):
        name = f"{path}: signature {position}" + (f" ({entry.get('id', 'no id')})" if isinstance(entry, dict) else "")
        try:
            signature = Signature.model_validate(entry)
        except ValidationError as error:
            problems = "; ".join(
                ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
                for problem in error.errors()
            )
            raise WatchdogError(f"{name}: {problems}. Correct that entry; docs/logs.md lists the fields.") from None
        if signatures.setdefault(signature.id, signature) is not signature:
            raise WatchdogError(f"{name}: its id is used twice. Give each entry its own.")
    return list(signatures.values())


def _parse(path: Path) -> dict[str, Any]:
    text = _text_of(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        row = text.split("\n")[int(place[1]) - 1] if place else ""
        quote = f", in {row[:80]!r}" if row else ""
        raise WatchdogError(f"{path} is not valid TOML: {error}{quote}. Correct it; see docs/logs.md.") from None


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_FILE_LIMIT + 1)
        if len(data) > _FILE_LIMIT:
            raise WatchdogError(f"{path} is over 1 MiB, too large for signatures. Check the path, or split the file.")
        text = data.decode(encoding_of(data))
    except OSError as error:
        raise WatchdogError(f"Cannot read signatures from {path}: {error.strerror}. Check the path.") from None
    except UnicodeError as error:
        raise WatchdogError(f"{path} cannot be decoded: {error}. Save it as UTF-8.") from None
    # Logs lose their no-break spaces as they are read, so a phrase copied from a web page would never match.
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).replace("\xa0", " ")
