"""Finds the lines of a block that deserve a closer look. On a large log, this search is most of the work."""

from collections.abc import Collection
from functools import cached_property

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

_STRIDE = 3
_LONG = 4 * _STRIDE  # the samples of a shorter anchor would match by chance
_SAMPLE = 8
_VECTOR_LIMIT = 64  # the library searches for up to this many patterns with vector instructions
_LARGE_BLOCK = 128 * 1024
_LARGE_BLOCKS_TO_SAMPLE = 32  # below this, building the automata for it costs more than they save
_BYTES_FOR_EACH_HIT = 2048


class Anchors:
    def __init__(self, anchors: Collection[bytes]) -> None:
        self._anchors = sorted(anchors)
        self._longest = max(map(len, anchors))
        self._all = BytesAhoCorasick(self._anchors, implementation=Implementation.DFA)
        self._quiet_blocks = 0

    def find(self, block: bytes) -> list[int]:
        """Offsets in ascending order, at least one in each line that holds an anchor."""
        is_large = len(block) >= _LARGE_BLOCK
        starts = self.by_sampling(block) if is_large and self._quiet_blocks >= _LARGE_BLOCKS_TO_SAMPLE else None
        if starts is None:
            starts = _starts(self._all, block)
        if is_large:
            self._quiet_blocks = self._quiet_blocks + 1 if len(starts) * _BYTES_FOR_EACH_HIT < len(block) else 0
        return starts

    def by_sampling(self, block: bytes) -> list[int] | None:
        """Looks at every third byte, and then closely at what may be a long anchor. None where too much may be."""
        hits = _starts(self._samples, block[::_STRIDE])
        if len(hits) * _BYTES_FOR_EACH_HIT > len(block):
            return None
        starts = {start for group in self._short for start in _starts(group, block)}
        reach = self._longest + _STRIDE * _SAMPLE
        for hit in hits:
            first = max(0, _STRIDE * hit - reach)
            starts.update(first + start for start in _starts(self._all, block[first : _STRIDE * hit + reach]))
        return sorted(starts)

    @cached_property
    def _samples(self) -> BytesAhoCorasick:
        long = (anchor for anchor in self._anchors if len(anchor) >= _LONG)
        samples = {anchor[offset::_STRIDE][:_SAMPLE] for anchor in long for offset in range(_STRIDE)}
        return BytesAhoCorasick(sorted(samples), implementation=Implementation.DFA)

    @cached_property
    def _short(self) -> list[BytesAhoCorasick]:
        short = [anchor for anchor in self._anchors if len(anchor) < _LONG]
        groups = (short[first : first + _VECTOR_LIMIT] for first in range(0, len(short), _VECTOR_LIMIT))
        return [BytesAhoCorasick(group, MatchKind.LeftmostFirst, Implementation.DFA) for group in groups]


def _starts(automaton: BytesAhoCorasick, text: bytes) -> list[int]:
    return [start for _, start, _ in automaton.find_matches_as_indexes(text)]
