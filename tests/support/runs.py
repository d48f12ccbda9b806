"""Parametrization marks and helpers for tests of a complete compile."""

import pytest

ENGINES = ["lm15", "litellm"]
each_engine = pytest.mark.parametrize(  # the optimizers share this code, so two pairs are opt-in
    ("make_optimizer", "engine"),
    [
        ("aio", "lm15"),
        ("adain", "litellm"),
        pytest.param("adain", "lm15", marks=pytest.mark.long),
        pytest.param("aio", "litellm", marks=pytest.mark.long),
    ],
    indirect=["make_optimizer"],
)
single_optimizer = pytest.mark.parametrize(
    "make_optimizer", ["adain", pytest.param("aio", marks=pytest.mark.long)], indirect=True
)


def get_deterministic_result(compiled):
    """Return the parts of a result that must not depend on thread count, faults or restarts."""
    nondeterministic_fields = ("seconds", "spend", "calls", "cached_calls", "tokens", "usd")
    report = {
        name: value for name, value in compiled.l2i_report.to_dict().items() if name not in nondeterministic_fields
    }
    return repr(report), [predictor.signature.instructions for predictor in compiled.predictors()]
