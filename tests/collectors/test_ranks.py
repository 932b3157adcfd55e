"""The rank resolver, against servers of every shape and any part of what could be known about them."""

from itertools import product
from math import prod

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.collectors.test_topology import AXES, titles_in_order
from vllm_collectors.ranks import Claim, Scope, by_start_order, resolve
from vllm_collectors.topology import Axis, Source, Topology
from vllm_collectors.vllm.title_parts import claims_in

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def topology_of(sizes):
    return Topology().with_sizes(dict(zip(AXES, sizes, strict=True)), Source.LOG)


def claims_about(rank, sizes, *, is_dense):
    """By who says them: a title gives all its axes or none. Each engine of a dense model is a world of its own."""
    engine, index = divmod(rank, prod(sizes[1:]))
    title = titles_in_order((1, *sizes[1:]))[index] if is_dense else titles_in_order(sizes)[rank]
    return {
        "title": claims_in(title),
        "parent": claims_in(f"EngineCore_DP{engine}"),
        "executor": claims_in(f"VllmWorker-{index}"),
        "torch": [Claim(Scope.WORLD, index if is_dense else rank, Source.LOG)],
        "site": [Claim(Scope.SERVER, rank, Source.LOG)],
    }


@st.composite
def workers(draw):
    sizes = draw(st.tuples(*[st.integers(1, 3)] * 4))
    rank = draw(st.integers(0, prod(sizes) - 1))
    return sizes, rank, claims_about(rank, sizes, is_dense=draw(st.booleans()))


@seeded
@given(workers(), st.sets(st.sampled_from(AXES)))
def test_any_true_claims_give_the_true_rank_or_none(worker, unknown):
    sizes, rank, said = worker
    topology = Topology({axis: size for axis, size in topology_of(sizes).sizes.items() if axis not in unknown})
    for heard in product((False, True), repeat=len(said)):
        claims = [claim for is_heard, each in zip(heard, said.values(), strict=True) if is_heard for claim in each]
        assert resolve(claims, topology, may_lack_engines=Axis.DATA in unknown).rank in (rank, None), claims


@seeded
@given(workers())
def test_the_engine_and_any_one_number_prove_the_rank(worker):
    sizes, rank, said = worker
    for claims in (said["executor"], said["torch"], said["site"], [claim for each in said.values() for claim in each]):
        assert resolve([*said["parent"], *claims], topology_of(sizes)) == (rank, rank // prod(sizes[1:]))


@seeded
@given(workers(), st.integers(0, 80), st.sampled_from(["title", "executor", "torch", "site"]))
def test_a_claim_about_another_rank_names_nobody(worker, number, speaker):
    sizes, rank, said = worker
    other, size = number % prod(sizes), prod(sizes[1:])
    wrong = claims_about(other, sizes, is_dense=False)[speaker]
    # Within an engine the two may have the same number, and then the claim is true of both.
    is_true_too = other % size == rank % size and (speaker == "executor" or (speaker == "torch" and other < size))
    found = resolve([*said["parent"], *said["executor"], *wrong], topology_of(sizes))
    assert found.rank == (rank if other == rank or is_true_too else None)


def test_an_assumption_yields_to_what_is_shown():
    one_node = topology_of((1, 1, 1, 2)).with_sizes({Axis.NODES: 1}, Source.LOG)
    first = by_start_order(0, 2, one_node, are_v0=False)
    assert resolve(first, one_node).rank == 0
    assert resolve([*first, Claim(Scope.WORLD, 1, Source.LOG)], one_node).rank == 1
    assert by_start_order(0, 2, one_node.with_sizes({Axis.NODES: 2}, Source.LOG), are_v0=False) == []
