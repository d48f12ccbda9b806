"""The round loop of a search, and the successive halving within its rounds."""

from collections.abc import Sequence

from dspy_l2i.candidate import Candidate
from dspy_l2i.evaluation import successive_halving
from dspy_l2i.proposal.dataset import INITIAL_ROLLOUTS, MIN_EXEMPLARS
from dspy_l2i.report.schema import StopReason
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.algorithm import Round, RoundAlgorithm
from dspy_l2i.search.context import SearchContext

MAX_STALE_ROUNDS = 4  # without a new best candidate, unless the user set the number of rounds
MAX_EMPTY_ROUNDS = 3  # consecutive rounds without a new candidate
MIN_ROUND_ROLLOUTS = 4
MAX_FIRST_ROUND_ROLLOUTS = 600  # doubles each round, so that a large budget is not spent on an easy task
FINAL_RUNG_SIZE = 6


def run_search(algorithm: RoundAlgorithm, seeds: Sequence[tuple[str, str]], allowance: Allowance) -> StopReason:
    """Run rounds and then a final selection. `seeds` are (instruction, origin) pairs that compete in round 1."""
    context, schedule = algorithm.context, algorithm.schedule
    scores, evaluator = context.scores, context.evaluator
    initial_count = evaluator.count_affordable(allowance)
    round_count = schedule.count_rounds(initial_count)
    baseline_size = INITIAL_ROLLOUTS if context.cluster is None else MIN_EXEMPLARS
    context.evaluate_rows([0], schedule.validation_size or baseline_size, allowance)
    for instruction, origin in seeds:
        if instruction:  # a router's empty instruction is row 0
            context.add_candidate(Candidate(instruction), origin, 0)
    reason: StopReason = "rounds"
    number = last_improvement = last_proposal = 0
    first_new_row, local_seconds = 1, 0.0
    while number < round_count and not is_solved(context, scores.best_row, initial_count, allowance):
        is_stale = number - last_improvement >= MAX_STALE_ROUNDS and not schedule.round_count
        if is_stale or number - last_proposal >= MAX_EMPTY_ROUNDS:
            reason = "converged"
            break
        if evaluator.count_affordable(allowance) < MIN_ROUND_ROLLOUTS or allowance.available.seconds < local_seconds:
            reason = "budget"
            break
        _report_progress(context, number, allowance, f"round {number + 1}/{round_count}")
        number, best_row = number + 1, scores.best_row
        proposal_count = schedule.count_proposals(evaluator.count_affordable(allowance) // (round_count - number + 2))
        earlier_seconds = (allowance.gateway.spent - evaluator.total_cost).seconds
        algorithm.run_round(Round(number, round_count, proposal_count, first_new_row, allowance))
        local_seconds = (allowance.gateway.spent - evaluator.total_cost).seconds - earlier_seconds
        last_improvement = number if scores.best_row != best_row else last_improvement
        last_proposal = number if len(scores.proposals) > first_new_row else last_proposal
        first_new_row = len(scores.proposals)
    if is_solved(context, scores.best_row, initial_count, allowance):
        reason = "perfect"
    else:
        _report_progress(context, number, allowance, "final")
        if not schedule.validation_size:
            run_final_rungs(algorithm, allowance)
        if evaluator.count_affordable(allowance) < max(MIN_ROUND_ROLLOUTS, initial_count // 10):
            reason = "budget"
    _report_progress(context, number, allowance)
    return reason


def evaluate_proposals(algorithm: RoundAlgorithm, current: Round) -> None:
    """Evaluate the round's new candidates on a few examples, and then fewer of all candidates on more examples."""
    context, allowance = algorithm.context, current.allowance
    rows = list(range(current.first_new_row, len(context.scores.proposals)))
    if rows and algorithm.schedule.validation_size:
        context.evaluate_rows(rows, algorithm.schedule.validation_size, allowance)
    elif rows:
        share = context.evaluator.count_affordable(allowance) // (current.count - current.number + 2)  # with the final
        rollout_count = min(share, MAX_FIRST_ROUND_ROLLOUTS * 2 ** (current.number - 1))
        _run_rungs(algorithm, successive_halving.compute_rung_sizes(len(rows)), rollout_count, allowance, rows)


def run_final_rungs(algorithm: RoundAlgorithm, allowance: Allowance) -> None:
    """Spend the rest of `allowance` on the best candidates, until one is significantly better than the others."""
    context, scores = algorithm.context, algorithm.context.scores
    sizes = [*successive_halving.compute_rung_sizes(min(len(scores.proposals), FINAL_RUNG_SIZE)), 2]
    _run_rungs(algorithm, sizes, context.evaluator.count_affordable(allowance), allowance)
    max_count = max(map(len, scores.rollouts))
    # A clear winner ends the rungs early, with too few scores to return it or to route by it.
    while len(scores.rollouts[scores.best_row]) < max_count * successive_halving.MIN_EVALUATED_SHARE:
        if not context.evaluate_rows([scores.best_row], max_count, allowance):
            break


def _run_rungs(
    algorithm: RoundAlgorithm,
    sizes: list[int],
    rollout_count: int,
    allowance: Allowance,
    first_rows: Sequence[int] = (),
) -> None:
    """Divide `rollout_count` evenly among rungs of `sizes` candidates. `first_rows`, if given, are the first rung."""
    context = algorithm.context
    for index, size in enumerate(sizes):
        rows = first_rows
        if index or not first_rows:
            rows = algorithm.select_survivors(context.scores.values, size)
            if len(rows) < 2:
                return
        share = min(rollout_count // (len(sizes) - index), context.evaluator.count_affordable(allowance))
        counts = [len(context.scores.rollouts[row]) for row in rows]
        example_count = successive_halving.compute_affordable_prefix(counts, share, len(context.dataset.examples))
        rollout_count -= context.evaluate_rows(rows, max(example_count, 2), allowance)


def is_solved(context: SearchContext, row: int, rollout_count: int, allowance: Allowance) -> bool:
    """Return whether `row` has the maximum score on every label, and on a tenth of `rollout_count`."""
    example_count = max(30, min(rollout_count // 10, 200))
    score_range = context.evaluator.score_range
    rollouts, examples = context.scores.rollouts[row], context.dataset.examples
    example_count = min(max(example_count, len({each.stratum for each in examples})), len(examples))
    while rollouts and all(map(score_range.is_max, rollouts.values())):
        if len(rollouts) >= example_count:
            return True
        if not context.evaluate_rows([row], min(2 * len(rollouts), example_count), allowance):
            break
    return False


def _report_progress(context: SearchContext, round_number: int, allowance: Allowance, next_phase: str = "") -> None:
    row = context.scores.best_row
    context.report_progress(row, context.scores.rollouts[row].values(), round_number, allowance, next_phase)
