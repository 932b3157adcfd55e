"""Works out a process's global rank, for live verdicts, logs and dumps alike.

vLLM and its libraries number a process in several ways. Each such number is a claim, with the scope in which it counts.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from vllm_collectors.topology import ENGINE_AXES, Axis, Source, Topology


class Scope(Enum):
    """Among which ranks a number counts. An `Axis` is a scope too, and along `Axis.DATA` the number is an engine's."""

    SERVER = auto()
    ENGINE = auto()
    # torch's, as in `[rank1]:`. The engines of an MoE model share one, but each engine of a dense model has its own.
    WORLD = auto()


class Claim(NamedTuple):
    scope: Scope | Axis
    number: int
    source: Source  # one that is ASSUMED counts only where the others give no answer


class Position(NamedTuple):
    rank: int | None = None
    engine: int | None = None


_Numbers = Mapping[Scope | Axis, int]


def resolve(claims: Sequence[Claim], topology: Topology, *, may_lack_engines: bool = False) -> Position:
    """The rank and the engine that one process's claims prove. Claims that conflict give no rank.

    A server is taken to have one engine unless the topology has more, or `may_lack_engines`.
    """
    if conflict(claims):
        return Position()
    shown = {claim.scope: claim.number for claim in claims if claim.source is not Source.ASSUMED}
    assumed = {claim.scope: claim.number for claim in reversed(claims) if claim.source is Source.ASSUMED}
    only_engine = None if may_lack_engines or topology.has_several_engines else 0
    engine = shown.get(Axis.DATA, assumed.get(Axis.DATA, only_engine))
    ranks = set(_ranks(shown, engine, topology)) - {None} or set(_ranks(assumed, engine, topology)) - {None}
    rank = ranks.pop() if len(ranks) == 1 else None
    return Position(rank if rank is not None and _fits(rank, shown, engine, topology) else None, engine)


def conflict(claims: Sequence[Claim]) -> bool:
    """Whether they show two numbers in one scope."""
    shown = {(claim.scope, claim.number) for claim in claims if claim.source is not Source.ASSUMED}
    return len(dict(shown)) < len(shown)


def by_start_order(place: int, workers: int, topology: Topology, *, are_v0: bool) -> list[Claim]:
    """The claim of the worker that started at `place` on its node: up to release 0.8, they start in order of rank.

    The order is local to a node, so it claims nothing unless the node has all the server's workers.
    """
    first = int(are_v0 and workers + 1 == topology.ranks_per_engine)  # in V0 the engine is rank 0
    has_all = first + workers == topology.ranks_per_engine and not topology.may_span_nodes
    return [Claim(Scope.ENGINE, first + place, Source.ASSUMED)] if has_all and not topology.has_several_engines else []


def _ranks(numbers: _Numbers, engine: int | None, topology: Topology) -> Iterator[int | None]:
    """The global rank that each number means, or None where that needs something unknown."""
    size, index = topology.ranks_per_engine, _index_by_axes(numbers, 0, topology)
    yield numbers.get(Scope.SERVER)
    if engine is not None:
        yield _index_by_axes(numbers, engine, topology)
    if Scope.ENGINE in numbers:
        yield _across_engines(numbers[Scope.ENGINE], engine, size)
    if (in_world := numbers.get(Scope.WORLD)) is not None:
        is_global = (size is not None and in_world >= size) or numbers.get(Scope.ENGINE, index) not in (None, in_world)
        yield in_world if is_global else _across_engines(in_world, engine, size)


def _across_engines(index: int, engine: int | None, size: int | None) -> int | None:
    return index if engine == 0 else engine * size + index if engine and size else None


def _index_by_axes(numbers: _Numbers, engine: int, topology: Topology) -> int | None:
    """Counts from the first rank of engine 0, as vLLM lays ranks out."""
    if not any(axis in numbers for axis in ENGINE_AXES):
        return None
    rank = engine
    for axis in ENGINE_AXES:
        size = topology.size(axis) or 1
        if axis in numbers:
            # A title has only the axes that are larger than 1, so such a size is wrong or unknown.
            if rank and size <= max(numbers[axis], 1):
                return None
            rank = rank * size + numbers[axis]
        elif size > 1:
            return None
    return rank


def _fits(rank: int, numbers: _Numbers, engine: int | None, topology: Topology) -> bool:
    """Whether a rank agrees with the engine and the index within it, which prove no rank by themselves."""
    size = topology.ranks_per_engine
    index = numbers.get(Scope.ENGINE, _index_by_axes(numbers, 0, topology))
    if size and (engine or topology.has_several_engines):
        return engine in (None, rank // size) and index in (None, rank % size)
    return index is None or (rank >= index if engine is None else rank > index if engine else rank == index)
