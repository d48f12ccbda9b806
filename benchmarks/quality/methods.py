"""The methods that an experiment can run, by name. `aio:gradient=frozen,rounds=3` overrides config fields."""

from ast import literal_eval
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import dspy
from sklearn.linear_model import LogisticRegression

from benchmarks import internals
from benchmarks.quality.baselines import BASELINES
from benchmarks.quality.experiment import Experiment
from benchmarks.quality.models import get_initial_engineer
from dspy_l2i import AdaInConfig, AdaInOptimizer, AIOConfig, AIOOptimizer, Budget

DEMO_COUNT = 4
L2_PENALTY = 0.01  # weaker than the default of 1, as the inputs are unit vectors


def compile_aio(
    experiment: Experiment, create_config: Callable[..., AIOConfig] = AIOConfig, **overrides: Any
) -> dspy.Module:
    engineer = get_initial_engineer(experiment.setup.engineer, int8=experiment.setup.int8)
    return _compile_program(experiment, partial(AIOOptimizer, config=create_config(**overrides), engineer=engineer))


def compile_adain(
    experiment: Experiment, create_config: Callable[..., AdaInConfig] = AdaInConfig, **overrides: Any
) -> dspy.Module:
    models = {"prompt_model": experiment.writer, "embedder": experiment.setup.embedder}
    return _compile_program(experiment, partial(AdaInOptimizer, config=create_config(**overrides), **models))


def _compile_program(experiment: Experiment, create_optimizer: Callable[..., Any]) -> dspy.Module:
    optimizer = create_optimizer(
        experiment.task.score_with_feedback,
        budget=Budget(calls=experiment.budget),
        seed=experiment.seed,
        num_threads=experiment.num_threads,
    )
    compiled = optimizer.compile(experiment.build_program(), trainset=experiment.task.train)
    report = compiled.l2i_report
    duplicate_count = report.dropped.get("duplicate", 0)
    distinct_count = len(report.candidates) - len(report.predictors)
    experiment.proposal_counts.update(
        usable=distinct_count + duplicate_count,
        distinct=distinct_count,
        unusable=sum(report.dropped.values()) - duplicate_count,
    )
    return compiled


def build_reference_program(experiment: Experiment) -> dspy.Module:
    """Return the program with the data set's reference instruction on its last predictor."""
    program = experiment.build_program()
    predictor = program.predictors()[-1]
    instruction = experiment.task.reference_instruction or predictor.signature.instructions
    predictor.signature = predictor.signature.with_instructions(instruction)
    return program


def compile_knn_few_shot(experiment: Experiment) -> dspy.Module:
    vectorizer = dspy.Embedder(internals.create_embedder(experiment.setup.embedder), caching=False)
    optimizer = dspy.KNNFewShot(
        DEMO_COUNT, experiment.task.train, vectorizer, max_bootstrapped_demos=0, max_labeled_demos=DEMO_COUNT
    )
    return optimizer.compile(experiment.build_program())


class EmbeddingClassifier(dspy.Module):
    """A logistic regression on the embeddings of the training inputs. It calls no LM."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self.embed = internals.create_embedder(experiment.setup.embedder)
        inputs, labels = zip(*((each.input, str(each.output)) for each in experiment.task.train), strict=True)
        self.classifier = LogisticRegression(alpha=L2_PENALTY, max_iter=1000).fit(self.embed(inputs), labels)

    def forward(self, input: str) -> dspy.Prediction:
        return dspy.Prediction(output=str(self.classifier.predict(self.embed([input]))[0]))


UNBUDGETED_METHODS = {
    "start": Experiment.build_program,
    "reference": build_reference_program,
    "nearest-shots": compile_knn_few_shot,
    "logistic-regression": EmbeddingClassifier,
}
METHODS: dict[str, Callable[..., dspy.Module]] = {
    "aio": compile_aio,
    "adain": compile_adain,
    "aio-paper": partial(compile_aio, create_config=AIOConfig.paper),
    "adain-paper": partial(compile_adain, create_config=AdaInConfig.paper),
    **BASELINES,
    **UNBUDGETED_METHODS,
}


def resolve_method(spec: str) -> Callable[[Experiment], dspy.Module]:
    """Parse `NAME` or `NAME:FIELD=VALUE,...`. A value that is not a Python literal stays a string."""
    name, _, settings = spec.partition(":")
    if name not in METHODS:
        raise ValueError(f"Unknown method {name!r}. Choose from {list(METHODS)}.")
    overrides = dict(setting.split("=") for setting in settings.split(",") if setting)
    for key, text in overrides.items():
        with suppress(ValueError):
            overrides[key] = literal_eval(text)
    return partial(METHODS[name], **overrides)
