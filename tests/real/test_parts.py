import pytest

from tests.real.parts import SUITES, collect


@pytest.mark.parametrize("suite", SUITES)
def test_every_slow_test_is_in_exactly_one_part_and_no_part_is_empty(suite):
    tests = collect(suite)
    selections = [part.select(tests) for part in SUITES[suite].values()]
    assert all(selections)
    assert sorted(test for selected in selections for test in selected) == sorted(tests)
