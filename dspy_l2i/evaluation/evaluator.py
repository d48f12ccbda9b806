"""Evaluation of programs on examples, in batches that fit an allowance."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dspy_l2i.evaluation.failures import MAX_CONSECUTIVE_FAILURES, FailureMonitor, Job
from dspy_l2i.evaluation.metric import Metric
from dspy_l2i.evaluation.rollout import Rollout, Runner, run_rollout
from dspy_l2i.evaluation.score_range import ScoreRange
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.runtime.executor import BatchExecutor, Task


class Evaluator:
    def __init__(
        self,
        executor: BatchExecutor,
        metric: Metric,
        score_range: ScoreRange,
        failures: FailureMonitor,
        runner: Runner | None = None,
    ) -> None:
        self.executor, self.score_range, self.failures = executor, score_range, failures
        self.total_cost = Cost()
        self._metric, self._runner = metric, runner
        self._rollout_count = 0
        self.max_cost = Cost()  # of one rollout, except that `seconds` is the mean

    @property
    def rollout_cost(self) -> Cost:
        """The mean cost of one rollout, including its metric."""
        return self.total_cost / max(self._rollout_count, 1)

    def count_affordable(self, allowance: Allowance) -> int:
        return allowance.count_affordable(self.rollout_cost)

    def evaluate(
        self,
        jobs: Sequence[Job],
        allowance: Allowance,
        *,
        predictor_name: str | None = None,
        record_messages: bool = False,
        has_more_examples: bool = False,
    ) -> list[Rollout]:
        """Return the rollouts of as many leading `jobs` as `allowance` covers. Programs must be evaluation copies.

        A first evaluation in which every job fails raises, however few they are, unless `has_more_examples`.
        """
        rollouts: list[Rollout] = []
        while len(rollouts) < len(jobs) and (self.count_affordable(allowance) or not self._rollout_count):
            batch = jobs[len(rollouts) :][: allowance.compute_batch_size(self.max_cost)]
            start_seconds = allowance.gateway.spent.seconds
            tasks = [self._create_task(job, predictor_name, record_messages) for job in batch]
            if not (results := self.executor.run_batch(tasks, allowance)):
                break
            self._record(batch, results, allowance.gateway.spent.seconds - start_seconds)
            rollouts += [rollout for rollout, _ in results]
        has_all_examples = len(rollouts) == self._rollout_count and not has_more_examples
        max_failures = min(MAX_CONSECUTIVE_FAILURES, len(rollouts)) if has_all_examples else MAX_CONSECUTIVE_FAILURES
        self.failures.check_program(partial(self._replay, allowance), max_failures)
        return rollouts

    def _create_task(self, job: Job, predictor_name: str | None = None, record_messages: bool = False) -> Task[Rollout]:
        # A copy per rollout is slow for a large program, so it is made only once a call could not be attributed.
        run = partial(run_rollout, *job, self._metric, use_private_copy=self.executor.has_unattributed_calls)
        return job[1].key, partial(
            run, predictor_name=predictor_name, record_messages=record_messages, runner=self._runner
        )

    def _record(self, batch: Sequence[Job], results: list[tuple[Rollout, Cost]], seconds: float) -> None:
        for job, (rollout, cost) in zip(batch, results, strict=False):
            self._rollout_count += 1
            self.total_cost += cost
            self.max_cost = self.max_cost.combine(max, cost)
            self.score_range.update(rollout)
            self.failures.record(job, rollout)
        self.total_cost += Cost(seconds=seconds)
        self.max_cost = replace(self.max_cost, seconds=self.rollout_cost.seconds)

    def _replay(self, allowance: Allowance, job: Job) -> list[Rollout]:
        """Run `job` again. Its LM calls are replayed, so only the user's code and its services are tested."""
        return [rollout for rollout, _ in self.executor.run_batch([self._create_task(job)], allowance)]
