"""DSPy's own optimizers and best-of-N, sized to a budget. GEPA stops on all its calls; the others count task calls."""

from typing import Any

import dspy
import numpy as np

from benchmarks import internals
from benchmarks.quality.experiment import Experiment
from benchmarks.quality.models import LOCAL_PREFIX
from benchmarks.quality.proposers import InductionProposer, LenientWriterAdapter

LOCAL_WRITER_MAX_TOKENS = 1024  # for a local writer's response to a baseline's own prompt


def _compute_validation_size(experiment: Experiment) -> int:
    """Return a tenth of the budget, so that about ten candidates are evaluated, and at most half of the examples."""
    return min(max(experiment.budget // 10, 10), len(experiment.task.train) // 2)


def _get_writer(experiment: Experiment) -> dspy.LM:
    writer = experiment.writer
    return writer.copy(max_tokens=LOCAL_WRITER_MAX_TOKENS) if writer.model.startswith(LOCAL_PREFIX) else writer


def _run_gepa(experiment: Experiment, proposer: Any) -> dspy.Module:
    def is_budget_exhausted(_: Any) -> bool:
        return experiment.lm.engine.call_count + experiment.writer.engine.call_count >= experiment.budget

    optimizer = dspy.GEPA(
        experiment.task.score_with_feedback,
        max_metric_calls=20 * experiment.budget,  # GEPA counts cache hits too; the stop callback counts engine calls
        reflection_lm=_get_writer(experiment),
        instruction_proposer=proposer,
        num_threads=experiment.num_threads,
        seed=experiment.seed,
        gepa_kwargs={"stop_callbacks": [is_budget_exhausted]},
    )
    train, size = experiment.task.train, _compute_validation_size(experiment)
    return optimizer.compile(experiment.build_program(), trainset=train[size:], valset=train[:size])


def compile_gepa(experiment: Experiment) -> dspy.Module:
    from dspy.teleprompt.gepa.instruction_proposal import InstructionProposer  # needs the gepa package

    return _run_gepa(experiment, InstructionProposer(adapter=LenientWriterAdapter(experiment)))


def compile_gepa_with_our_proposer(experiment: Experiment) -> dspy.Module:
    proposer, predictors = InductionProposer(experiment), dict(experiment.build_program().named_predictors())

    def propose_instructions(
        candidate: dict[str, str], reflective_dataset: Any, components_to_update: list[str]
    ) -> dict[str, str]:
        return {
            name: internals.compose_instruction(predictors[name].signature.instructions, proposer.propose_guidance())
            for name in components_to_update
        }

    return _run_gepa(experiment, propose_instructions)


def compile_best_of_n(experiment: Experiment) -> dspy.Module:
    """Score each proposal for the last predictor on the same validation examples, and return the best program."""
    proposer, size = InductionProposer(experiment), _compute_validation_size(experiment)
    proposals = ["", *(proposer.propose_guidance() for _ in range(experiment.budget // size - 1))]
    programs = [_build_guided_program(experiment, guidance) for guidance in proposals]
    scores = [np.mean(experiment.score_examples(program, experiment.task.train[:size])) for program in programs]
    return programs[int(np.argmax(scores))]


def _build_guided_program(experiment: Experiment, guidance: str) -> dspy.Module:
    program = experiment.build_program()
    predictor = program.predictors()[-1]
    instruction = internals.compose_instruction(predictor.signature.instructions, guidance)
    predictor.signature = predictor.signature.with_instructions(instruction)
    return program


def compile_mipro(experiment: Experiment, demos: int = 0) -> dspy.Module:
    train, size = experiment.task.train, _compute_validation_size(experiment)
    num_trials = max(experiment.budget // size - 2, 1)  # the initial evaluation and bootstrapping use the remainder
    optimizer = dspy.MIPROv2(
        experiment.task.compute_score,
        prompt_model=_get_writer(experiment),
        auto=None,
        num_candidates=max(num_trials, 2),
        max_bootstrapped_demos=demos,
        max_labeled_demos=demos,
        num_threads=experiment.num_threads,
        seed=experiment.seed,
    )
    with dspy.context(adapter=LenientWriterAdapter(experiment)):
        return optimizer.compile(
            experiment.build_program(),
            trainset=train[size:],
            valset=train[:size],
            num_trials=num_trials,
            minibatch=False,
        )


def compile_simba(experiment: Experiment) -> dspy.Module:
    train, batch_size, candidate_count = experiment.task.train, 8, 3
    final_evaluation_calls, calls_per_step = (candidate_count + 1) * len(train), batch_size * (2 * candidate_count + 1)
    optimizer = dspy.SIMBA(
        metric=experiment.task.score_with_feedback,
        bsize=batch_size,
        num_candidates=candidate_count,
        max_steps=max((experiment.budget - final_evaluation_calls) // calls_per_step, 1),
        max_demos=0,
        prompt_model=_get_writer(experiment),
        num_threads=experiment.num_threads,
    )
    with dspy.context(adapter=LenientWriterAdapter(experiment)):
        return optimizer.compile(experiment.build_program(), trainset=train, seed=experiment.seed)


def compile_copro(experiment: Experiment) -> dspy.Module:
    size, depth = _compute_validation_size(experiment), 2
    breadth = max(experiment.budget // (size * depth), 2)
    optimizer = dspy.COPRO(_get_writer(experiment), experiment.task.compute_score, breadth=breadth, depth=depth)
    with dspy.context(adapter=LenientWriterAdapter(experiment)):
        return optimizer.compile(
            experiment.build_program(),
            trainset=experiment.task.train[:size],
            eval_kwargs={"num_threads": experiment.num_threads},
        )


BASELINES = {
    "gepa": compile_gepa,
    "gepa-our-proposer": compile_gepa_with_our_proposer,
    "best-of-n": compile_best_of_n,
    "mipro": compile_mipro,
    "simba": compile_simba,
    "copro": compile_copro,
}
