"""Validation of `AdaInConfig`."""

import pytest

from dspy_l2i import AdaInConfig
from dspy_l2i.errors import SetupError


def test_config_with_invalid_value_raises_with_the_field_name():
    with pytest.raises(SetupError, match="Invalid grouping='nearest': it should be 'both', 'embedding'"):
        AdaInConfig(grouping="nearest")
    with pytest.raises(SetupError, match="Invalid keep=0: it should be greater than 0"):
        AdaInConfig(keep=0)
