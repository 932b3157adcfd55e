"""Parametrizes a test with far fewer cases than the product of its arguments' values."""

from itertools import combinations, product

import pytest


def each_pair(**values):
    """Every value of each argument meets every value of each other argument in some case."""
    cases = {case: set(combinations(enumerate(case), 2)) for case in product(*values.values())}
    missing, chosen = set().union(*cases.values()), []
    while missing:
        chosen.append(max(cases, key=lambda case: len(cases[case] & missing)))
        missing -= cases[chosen[-1]]
    return pytest.mark.parametrize(tuple(values), chosen)
