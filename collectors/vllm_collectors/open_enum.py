"""The base of the verdict's enumerations, so that a verdict which a later release stored still opens."""

from enum import StrEnum
from typing import Self


class OpenEnum(StrEnum):
    """An unknown value is kept as it is, and equals no member."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, str):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_, unknown._value_ = f"unknown {value}", value
        return unknown

    @property
    def is_known(self) -> bool:
        return self.name in type(self).__members__
