import dataclasses

import pytest

from tests.diagnosis.world import World
from vllm_watchdog.plumbing.frozen import replace


def test_a_copy_equals_the_standard_librarys_and_leaves_the_original_alone():
    state = World().run(5).fold_state
    before = dataclasses.replace(state)
    assert (
        replace(state, table_at=1.0, life=None)
        == dataclasses.replace(state, table_at=1.0, life=None)
        != state
        == before
    )
    with pytest.raises(KeyError, match="no_such_field"):
        replace(state, no_such_field=1)


def test_a_class_that_checks_its_fields_still_does():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Span:
        first: int
        last: int

        def __post_init__(self):
            assert self.first <= self.last

    with pytest.raises(AssertionError):
        replace(Span(1, 2), first=3)
