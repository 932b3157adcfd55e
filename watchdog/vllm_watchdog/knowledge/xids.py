"""What an Xid, an error report of NVIDIA's driver, means: one table for the live rules and for logs."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from vllm_watchdog.knowledge.data_files import FOLDER, TomlTable, known_only, load
from vllm_watchdog.knowledge.names import Group
from vllm_watchdog.knowledge.signature import SHIPPED, Signature
from vllm_watchdog.verdict import Kind


@dataclass(frozen=True, slots=True, kw_only=True)
class XidMeaning:
    """What one Xid says about a fault. xids.toml describes the fields."""

    kind: Kind
    title: str
    advice: tuple[str, ...]
    severity: int
    is_fatal: bool
    names_process: bool
    is_contained: bool


class _Xids(TomlTable):
    codes: tuple[int, ...] = Field(min_length=1)
    severity: int = Field(gt=0)
    is_fatal: bool
    is_contained: bool
    needs_text: bool = False


class _Family(TomlTable):
    id: str
    role: Literal["cause", "clue"]
    kind: Kind
    title: str
    advice: tuple[str, ...]
    names_process: bool
    harmless_if: str = ""
    vague: bool = False
    sample: str
    xids: tuple[_Xids, ...] = Field(min_length=1)

    _known = field_validator("kind")(known_only)

    @property
    def codes(self) -> list[int]:
        return [code for xids in self.xids for code in xids.codes]

    def signature(self) -> Signature:
        # Under MIG the instance follows the address: (PCI:0000:01:00 GPU-I:05 GPU-CI:00).
        pattern = rf"Xid \([\w:. -]{{1,64}}\): (?P<{Group.XID}>{'|'.join(map(str, self.codes))}),"
        if self.harmless_if:
            pattern += f"(?!.{{0,200}}{re.escape(self.harmless_if)})"
        if self.names_process:
            pattern += rf"(?: pid=(?P<{Group.PID}>\d{{1,9}}))?"
        shared = {name: getattr(self, name) for name in ("id", "role", "kind", "title", "advice", "vague", "sample")}
        own = {"phrases": "NVRM: Xid", "pattern": pattern, "origin": "NVIDIA kernel driver"}
        return Signature.model_validate(shared | own, context=SHIPPED)

    @model_validator(mode="after")
    def _makes_a_signature(self) -> Self:
        self.signature().check_sample()
        return self


class XidTable(TomlTable):
    family: tuple[_Family, ...]

    @model_validator(mode="after")
    def _one_meaning_each(self) -> Self:
        uses = Counter(code for family in self.family for code in family.codes)
        if twice := [code for code, count in uses.items() if count > 1]:
            raise ValueError(f"codes: {twice} are listed twice")
        return self


def meaning_of(code: int, text: str | None = "") -> XidMeaning | None:
    """What an Xid means. None if it is informational, by its code or by the `text`, which NVML does not give."""
    listed = ((family, xids) for family in _table().family for xids in family.xids if code in xids.codes)
    family, xids = next(listed, (None, None))
    if family is None or xids is None or (family.harmless_if and family.harmless_if in (text or "")):
        return None
    return XidMeaning(
        kind=family.kind,
        title=family.title,
        advice=tuple(sentence.replace(f"{{{Group.XID}}}", str(code)) for sentence in family.advice),
        severity=xids.severity,
        is_fatal=xids.is_fatal and not (xids.needs_text and text is None),
        names_process=family.names_process,
        is_contained=xids.is_contained,
    )


def xid_signatures() -> list[Signature]:
    return [family.signature() for family in _table().family]


@cache
def _table() -> XidTable:
    return load(FOLDER / "xids.toml", TypeAdapter(XidTable))
