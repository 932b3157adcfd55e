"""The one language in which data files describe frames, and its matcher.

name          a function, by its own or its qualified name; `*` stands for any characters
name@part     the same, in a file whose path contains `part`
outer>inner   `outer` calls `inner` directly
"""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Generic

from pydantic import Field, TypeAdapter

from vllm_watchdog.knowledge.data_files import Key, load_table

_Pattern = Annotated[str, Field(pattern=r"^(?:[\w.*]+(?:@[^@\s]+)?|\w+>\w+)$")]
_Patterns = Annotated[list[_Pattern], Field(min_length=1)]
_CACHED_FRAMES = 4096


class FramePatterns(Generic[Key]):
    """A file that lists patterns under each of `meanings`."""

    def __init__(self, path: Path, meanings: Iterable[Key]) -> None:
        self._calls: list[tuple[Key, tuple[str, ...]]] = []
        names: dict[tuple[Key, str], list[str]] = {}
        for meaning, patterns in load_table(path, meanings, TypeAdapter(dict[str, _Patterns])).items():
            for pattern in patterns:
                name, _, part = pattern.partition("@")
                if ">" in name:
                    self._calls.append((meaning, tuple(name.split(">"))))
                else:
                    names.setdefault((meaning, part), []).append(fnmatch.translate(name))
        self._frames = [(meaning, part, re.compile("|".join(each))) for (meaning, part), each in names.items()]
        self.of_frame = lru_cache(_CACHED_FRAMES)(self._of_frame)

    def of_stack(self, frames: Sequence[tuple[str, str]]) -> frozenset[Key]:
        """Each frame is a function and its file, the outermost first."""
        calls = set(pairwise(own_name(name) for name, _ in frames)) if self._calls else set()
        by_call = frozenset(meaning for meaning, call in self._calls if call in calls)
        return by_call.union(*(self.of_frame(name, file) for name, file in frames))

    def _of_frame(self, name: str, file: str) -> frozenset[Key]:
        own = own_name(name)
        return frozenset(
            meaning for meaning, part, names in self._frames if part in file and (names.match(own) or names.match(name))
        )


def own_name(qualified: str) -> str:
    return qualified.rpartition(".")[2]
