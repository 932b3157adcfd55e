"""A signature: how to know one message in a log, and what it means."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from vllm_watchdog.knowledge.data_files import TomlTable, known_only
from vllm_watchdog.knowledge.names import FAILURE_ROLES, LineRole, Step
from vllm_watchdog.privacy.patterns import HOW_TO_SPEED_UP, UserPattern
from vllm_watchdog.privacy.plain_text import strip_escapes
from vllm_watchdog.verdict import Kind

SHIPPED = "shipped"  # as the context of validation: the pattern is trusted, and needs no time limit
_MATCH_LIMIT = 2000  # characters around a phrase that a pattern sees
# Log lines lose their colours and no-break spaces as they are read, so text that kept them would never match.
_AS_IN_A_LOG = BeforeValidator(lambda value: strip_escapes(value) if isinstance(value, str) else value)


class ShippedPattern:
    """A trusted regular expression, compiled at its first use: compiling them all would slow every command."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern

    @property
    def groups(self) -> list[str]:
        return re.findall(r"\(\?P<(\w+)>", self.pattern)

    @cached_property
    def search(self) -> Callable[[str, int, int], re.Match[str] | None]:
        return re.compile(self.pattern).search


class Signature(TomlTable):
    """One message, or family of messages. docs/logs.md describes the fields."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    id: str = Field(pattern=r"^[\w.-]{1,64}$")
    role: LineRole = LineRole.CAUSE
    kind: Kind | None = None
    stage: Step | None = None
    phrases: tuple[Annotated[str, Field(min_length=4), _AS_IN_A_LOG], ...] = Field(min_length=1)
    pattern: ShippedPattern | UserPattern | None = None
    title: str = ""
    advice: tuple[str, ...] = ()
    origin: str = ""
    sample: Annotated[str, _AS_IN_A_LOG]
    vague: bool = False
    death: bool = False
    announces: bool = False
    any_level: bool = False
    incidental: bool = False

    @field_validator("phrases", "advice", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    _known = field_validator("kind")(known_only)

    @field_validator("pattern", mode="before")
    @classmethod
    def _compiled(cls, value: object, info: ValidationInfo) -> object:
        if not isinstance(value, str):
            raise ValueError("Input should be a string")
        try:
            return ShippedPattern(value) if info.context == SHIPPED else UserPattern(value)
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None

    @model_validator(mode="after")
    def _complete(self, info: ValidationInfo) -> Self:
        if self.role in FAILURE_ROLES and self.kind is None:
            raise ValueError(f"a {self.role} needs a kind")
        if self.role is LineRole.MILESTONE and self.stage is None:
            raise ValueError("a milestone needs a stage")
        if info.context != SHIPPED:  # a test reads each of those
            self.check_sample()
        return self

    def check_sample(self) -> None:
        starts = [self.sample.find(phrase) for phrase in self.phrases if phrase in self.sample]
        if not starts or self.confirm(self.sample, min(starts)) is None:
            raise ValueError(self._why_the_sample_fails())

    def _why_the_sample_fails(self) -> str:
        if self.has_timed_out:
            return f"its pattern takes too long on its sample. {HOW_TO_SPEED_UP.removesuffix('.')}"
        if self.pattern and "\xa0" in self.pattern.pattern:
            return "its pattern has a no-break space (U+00A0), but log lines are read with a plain space in its place"
        return "its sample must hold one of its phrases and match its pattern"

    @property
    def has_timed_out(self) -> bool:
        return isinstance(self.pattern, UserPattern) and self.pattern.timeouts > 0

    def confirm(self, text: str, start: int) -> dict[str, str] | None:
        """The pattern's named groups, or None if it does not match."""
        if self.pattern is None:
            return {}
        begin = max(0, start - _MATCH_LIMIT // 4)
        try:
            match = self.pattern.search(text, begin, begin + _MATCH_LIMIT)
        except TimeoutError:
            return None
        return {name: value for name, value in match.groupdict().items() if value} if match else None
