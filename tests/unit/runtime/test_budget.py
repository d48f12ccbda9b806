"""Validation of `Budget`."""

import math
import re

import pytest

from dspy_l2i import Budget
from dspy_l2i.errors import BudgetError


@pytest.mark.parametrize("limit", [0, -1, math.nan, math.inf, "600", True, 10**7])
def test_budget_with_an_invalid_limit_raises(limit):
    with pytest.raises(BudgetError, match=re.escape(f"Invalid calls={limit!r}: it should be")):
        Budget(calls=limit)
