from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_collectors.ranks import resolve
from vllm_collectors.topology import Axis, Source, Topology
from vllm_collectors.vllm.title_parts import claims_in

AXES = (Axis.DATA, Axis.PIPELINE, Axis.CONTEXT, Axis.TENSOR)
shapes = st.tuples(*[st.integers(1, 3)] * 4).filter(lambda sizes: max(sizes) > 1)


def titles_in_order(sizes):
    """vLLM lays its ranks out with the tensor axis innermost, and titles them by the axes that are larger than 1."""
    return [
        "Worker" + "".join(f"_{axis}{index}" for axis, index, size in zip(AXES, place, sizes, strict=True) if size > 1)
        for place in product(*map(range, sizes))
    ]


@settings(derandomize=True)
@given(shapes)
def test_on_one_node_the_titles_alone_give_every_size_and_rank(sizes):
    titles = titles_in_order(sizes)
    topology = (
        Topology()
        .with_sizes({Axis.NODES: 1}, Source.ASSUMED)
        .with_titles(range(sizes[0]), [(0, title) for title in titles])
    )
    assert topology.ranks == len(titles)
    assert [resolve(claims_in(title), topology).rank for title in titles] == list(range(len(titles)))


@settings(derandomize=True)
@given(shapes, st.integers(0, 80), st.integers(1, 8))
def test_from_one_nodes_titles_a_rank_is_right_or_unknown(sizes, first, count):
    titles = titles_in_order(sizes)
    here = list(enumerate(titles))[first % len(titles) :][:count]
    topology = Topology().with_titles([], [(0, title) for _, title in here])
    assert topology.ranks is None
    assert all(resolve(claims_in(title), topology).rank in (rank, None) for rank, title in here)
