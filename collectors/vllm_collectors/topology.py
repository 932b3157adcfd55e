"""The server's shape: how many ranks it has, on how many nodes, and how each of those facts is known."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod

from vllm_collectors.open_enum import OpenEnum


class Axis(OpenEnum):
    """One way in which a server is divided. The values are those of vLLM's process titles."""

    DATA = "DP"  # into engines
    PIPELINE = "PP"
    CONTEXT = "PCP"
    TENSOR = "TP"
    NODES = "nodes"


class Source(OpenEnum):
    COMMAND_LINE = "command line"  # with vLLM's default for an option that is absent
    CONFIG_FILE = "config file"
    LOG = "log"
    PEERS = "peers"
    TITLES = "titles"
    ASSUMED = "assumed"


ENGINE_AXES = (Axis.PIPELINE, Axis.CONTEXT, Axis.TENSOR)  # outermost first, as vLLM numbers an engine's ranks
# As vLLM's config file and log spell them. Its options have dashes.
SETTING_NAMES = {
    Axis.DATA: "data_parallel_size",
    Axis.PIPELINE: "pipeline_parallel_size",
    Axis.CONTEXT: "prefill_context_parallel_size",
    Axis.TENSOR: "tensor_parallel_size",
    Axis.NODES: "nnodes",
}
_INDEX = re.compile(r"[_ ](DP|PP|PCP|TP)(\d{1,5})")


@dataclass(frozen=True, slots=True)
class Size:
    count: int
    source: Source


@dataclass(frozen=True, slots=True)
class Topology:
    sizes: dict[Axis, Size] = field(default_factory=dict)  # one that is absent is unknown, not 1
    departed_engines: tuple[int, ...] = ()  # they left in good order, as in a scale-down

    def size(self, axis: Axis) -> int | None:
        return self.sizes[axis].count if axis in self.sizes else None

    @property
    def ranks_per_engine(self) -> int | None:
        is_known = all(axis in self.sizes for axis in ENGINE_AXES)
        return prod(self.sizes[axis].count for axis in ENGINE_AXES) if is_known else None

    @property
    def engines(self) -> int | None:
        started = self.size(Axis.DATA)
        return None if started is None else started - sum(engine < started for engine in self.departed_engines)

    @property
    def ranks(self) -> int | None:
        return None if self.ranks_per_engine is None or self.engines is None else self.ranks_per_engine * self.engines

    @property
    def may_span_nodes(self) -> bool:
        return self.size(Axis.NODES) != 1

    @property
    def has_several_engines(self) -> bool:
        return (self.size(Axis.DATA) or 1) > 1

    def with_sizes(self, counts: Mapping[Axis, int], source: Source) -> "Topology":
        """Adds sizes. The larger wins: a rank too many only withholds a name, but one too few can give a wrong one."""
        larger = {axis: Size(count, source) for axis, count in counts.items() if count > (self.size(axis) or 0)}
        return replace(self, sizes=self.sizes | larger) if larger else self

    def with_titles(self, engines: Iterable[int], ranks: Iterable[tuple[int, str]]) -> "Topology":
        """Adds what one node shows: its engines' numbers, and each rank's title with any key of its engine."""
        by_engine = ([title for _, title in group] for _, group in groupby(sorted(ranks), key=lambda rank: rank[0]))
        at_least, exactly = _shown_by_titles(engines, by_engine, counts_workers=self.ranks_per_engine is None)
        if self.may_span_nodes:  # then they can correct a size, but the rest of an unknown one may be elsewhere
            at_least = {axis: count for axis, count in at_least.items() if axis in self.sizes}
        return self.with_sizes(exactly | at_least, Source.TITLES)


def indexes_in(title: str) -> dict[Axis, int]:
    """The index along each axis in a process title or a log prefix, such as Worker_PP1_TP0."""
    return {Axis(axis): int(index) for axis, index in _INDEX.findall(title)}


def _shown_by_titles(
    engines: Iterable[int], ranks: Iterable[Sequence[str]], *, counts_workers: bool
) -> tuple[dict[Axis, int], dict[Axis, int]]:
    """The least that each size can be, and the sizes that are proven to be 1."""
    at_least = {Axis.DATA: count} if (count := max(engines, default=-1) + 1) else {}
    exactly: dict[Axis, int] = {}
    for titles in ranks:
        placed = [indexes for title in titles if (indexes := indexes_in(title))]
        shown = [(axis, index + 1) for indexes in placed for axis, index in indexes.items()]
        if placed:
            exactly |= {axis: 1 for axis in ENGINE_AXES if axis not in placed[0]}
        elif counts_workers:  # along which axis is not shown, and changes no rank's number
            shown = [(Axis.PIPELINE, 1), (Axis.CONTEXT, 1), (Axis.TENSOR, len(titles))]
        for axis, count in shown:
            at_least[axis] = max(count, at_least.get(axis, 0))
    return at_least, exactly
