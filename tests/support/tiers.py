"""`make test` runs the first tier, and CI also the second, which is marked `slow`."""

import pytest


def first_tier(cases, every):
    """Parameters of which one in `every` stays in the first tier."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=[pytest.mark.slow] * bool(n % every)) for n, row in enumerate(rows)]
