"""The hashes by which a run directory recognizes its run. They reveal no data or key."""

from dataclasses import asdict
from typing import Any

import dspy

from dspy_l2i.program.credentials import strip_credentials
from dspy_l2i.program.rendering import compute_hash
from dspy_l2i.search.planning import CompilePlan


def compute_run_fingerprint(plan: CompilePlan, optimizer_name: str, config: Any, model_identity: Any) -> dict[str, str]:
    """Return a hash for each part of the run. Code is not hashed: replies are keyed by request and rescored."""
    predictors = [
        (name, each.signature.dump_state(), str(each.signature), each.demos, strip_credentials(each.config))
        for name, each in plan.student.named_predictors()
    ]
    lms = [(lm.model, strip_credentials({k: v for k, v in lm.kwargs.items() if k != "timeout"})) for lm in plan.lms]
    defaults = asdict(type(config)())  # omitted, so that a release that adds a setting opens older directories
    changes = {name: value for name, value in asdict(config).items() if value != defaults[name]}
    options, split = plan.options, plan.split
    return {
        "dataset or seed": compute_hash(options.seed, sorted(each.key for each in [*split.search, *split.holdout])),
        "predictors": compute_hash(predictors, type(dspy.settings.adapter).__name__),
        "LM": compute_hash(lms),
        "optimizer": compute_hash((optimizer_name, changes, options.rewrite, options.task_description, model_identity)),
    }
