"""TS-ZO: Algorithm 1 of "Learning to Instruct: Fine-Tuning a Task-Aware Instruction Optimizer for Black-Box LLMs"."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from dspy_l2i.aio.config import AIOConfig
from dspy_l2i.aio.decoding import DecodedBatch, DecodedInstruction, Rewards, adapt_epsilon
from dspy_l2i.aio.gradients import GRADIENTS
from dspy_l2i.aio.likelihood import compute_label_likelihood
from dspy_l2i.aio.selectors import get_selector_class
from dspy_l2i.aio.thompson import compute_finite_differences
from dspy_l2i.aio.trainer import Trainer
from dspy_l2i.candidate import Candidate
from dspy_l2i.evaluation import successive_halving
from dspy_l2i.program.rendering import compute_hash, normalize, truncate
from dspy_l2i.proposal.prompts import TEMPLATES, WriterPrompt
from dspy_l2i.report.events import EngineerUpdated
from dspy_l2i.report.schema import StopReason
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.algorithm import Round, Schedule, Selection
from dspy_l2i.search.context import SearchContext
from dspy_l2i.search.loop import evaluate_proposals, run_search


class TSZO:
    """A `RoundAlgorithm`. The line numbers in `run_round` are those of Algorithm 1."""

    select_survivors = staticmethod(successive_halving.select_survivors)

    def __init__(self, trainer: Trainer, config: AIOConfig, context: SearchContext) -> None:
        self.context, self._engineer, self._config = context, trainer.engineer, config
        self.schedule = Schedule(config.rounds, config.validation, 14, min_rounds=2, max_rounds=12, proposal_factor=1.0)
        self._gradient = GRADIENTS[config.gradient](trainer, config, context.rng)
        self._selector = get_selector_class(config)(
            self._engineer, config, context.rng, cache(self._compute_likelihood)
        )
        self._epsilon = config.epsilon
        self._fixed_prompts = [] if config.fresh_exemplars else [self._build_prompt(0)]
        columns = sample_labelled(context, lambda _: config.likelihood_examples)
        self._likelihood_exemplars = [context.dataset.exemplars[column] for column in columns]
        self._pool: dict[str, DecodedInstruction] = {}  # by normalized text
        self._state_hash = compute_hash(context.name, self._engineer.compute_fingerprint())  # keys stored local work

    def run(self, seeds: Sequence[tuple[str, str]], allowance: Allowance) -> StopReason:
        return run_search(self, seeds, allowance)

    def run_round(self, current: Round) -> None:
        batch = self._decode_directions(current)  # lines 4-5
        rewards = self._query_rewards(batch, current)  # line 6
        if rewards.pool:
            self._selector.initialize_checkpoint(batch)  # line 2
            self._gradient.update_engineer(batch, rewards)  # lines 7-8
            self._selector.update_posterior(batch, rewards)  # lines 9-16

    def build_selection(self) -> Selection:
        row = self.context.scores.best_row
        return Selection(self.context.create_policy(self.context.scores.proposals[row].candidate), [[row]])

    def _decode_directions(self, current: Round) -> DecodedBatch:
        """Select directions and decode along them. New texts join the pool, and epsilon adapts to their share."""
        config, decoder, screen = self._config, self._engineer.decoder, self.context.screen
        count = current.proposal_count
        count = config.pairs or ((count + 1) // 2 if self._selector.evaluates_all_texts else count * 2 // 3 + 1)
        indices = range(current.number, current.number + min(count, len(TEMPLATES)))
        prompts = self._fixed_prompts or [self._build_prompt(index) for index in indices]
        paired = list(islice(cycle(prompts), count))
        directions, epsilon = self._gradient.select_directions(count, self._selector.select_arms), self._epsilon
        generate = partial(self._gradient.generate_texts, prompts, paired, directions, epsilon)
        all_prompts, decoded, pool_size = [*prompts, *paired, *paired], [], len(self._pool)
        key = ["decode", current.number, [each.question for each in all_prompts]]
        outputs = self._load_or_compute(key, list[tuple[str, bool]], generate)
        replies = [prompt.join_prefill(*output) for prompt, output in zip(all_prompts, outputs, strict=True)]
        self.context.report_replies("induce", replies[: len(prompts)])
        for prompt, (output, _), reply in zip(all_prompts, outputs, replies, strict=True):
            text = screen.extract_instruction(reply)
            decoded.append(DecodedInstruction(prompt, decoder.encode_reply(output), text))
            if text is not None and self._pool.setdefault(normalize(text), decoded[-1]) is not decoded[-1]:
                screen.rejection_counts["duplicate"] += 1
        self._epsilon = adapt_epsilon(config, epsilon, (len(self._pool) - pool_size) / len(decoded))
        return DecodedBatch(
            directions, epsilon, decoded[: len(prompts)], decoded[len(prompts) : -count], decoded[-count:]
        )

    def _query_rewards(self, batch: DecodedBatch, current: Round) -> Rewards:
        context, texts = self.context, [each.text or "" for each in self._pool.values()]
        candidates = filter(
            context.is_new, map(Candidate, self._selector.rank_texts(texts, self._estimate_scores(texts)))
        )
        remaining_count = math.inf if self._selector.evaluates_all_texts else current.proposal_count
        while remaining_count and (candidate := next(candidates, None)) is not None:
            remaining_count -= context.add_candidate(candidate, "engineer", current.number) is not None
        evaluate_proposals(self, current)
        scores = self._estimate_scores(texts)
        values = self._selector.estimate_values(texts, scores) if texts else scores
        self._state_hash = compute_hash(self._state_hash, np.nan_to_num(values).round(6))
        evaluated = self._get_pool_values(scores, batch.instructions)
        if (evaluated := evaluated[~np.isnan(evaluated)]).size:
            report_update(context, current.number, evaluated, batch.epsilon)
        plus, minus = self._get_pool_values(values, batch.plus), self._get_pool_values(values, batch.minus)
        return Rewards(compute_finite_differences(plus, minus, batch.epsilon), list(self._pool.values()), values)

    def _build_prompt(self, template_index: int) -> WriterPrompt:
        context = self.context
        columns = context.rng.permutation(list(context.dataset.exemplars)).tolist()
        exemplars = context.select_exemplars(columns, self._config.exemplars)
        return self._engineer.fit_prompt(context.task, exemplars, template_index)

    def _estimate_scores(self, texts: list[str]) -> np.ndarray:
        """Return each text's adjusted mean score, or NaN if it has not been evaluated."""
        scores = self.context.scores
        means, rows = successive_halving.estimate_means(scores.values)[0], map(scores.find_row, texts)
        return np.array([means[row] if row and scores.rollouts[row] else np.nan for row in rows])

    def _get_pool_values(self, pool_values: np.ndarray, instructions: list[DecodedInstruction]) -> np.ndarray:
        by_text = dict(zip(self._pool, pool_values, strict=True))
        return np.array([np.nan if each.text is None else by_text[normalize(each.text)] for each in instructions])

    def _compute_likelihood(self, text: str) -> float:
        instruction = truncate(f"{self.context.task.user_instruction}\n\n{text}".strip(), 1500)
        arguments = (self._engineer.decoder, instruction, self._likelihood_exemplars)
        if not self._likelihood_exemplars:
            return 0.0
        return self._load_or_compute(["likelihood", text], float, lambda: compute_label_likelihood(*arguments))

    def _load_or_compute[T](self, key: list[Any], value_type: type[T], compute: Callable[[], T]) -> T:
        return self.context.store.get_or_compute(compute_hash(self._state_hash, key), value_type, compute)


def report_update(context: SearchContext, round_number: int, scores: np.ndarray, epsilon: float) -> None:
    statistics = {"mean_score": float(scores.mean()), "best_score": float(scores.max()), "epsilon": epsilon}
    context.emit_event(EngineerUpdated(context.name, {"round": round_number, **statistics}))


def sample_labelled(context: SearchContext, get_count: Callable[[int], int]) -> list[int]:
    """Return a stratified sample of the last labelled exemplars. `get_count` takes the number of labelled ones."""
    exemplars = context.dataset.exemplars
    columns = [column for column in reversed(exemplars) if not exemplars[column].rating]
    return context.task.sample_stratified(columns, exemplars, get_count(len(columns)))
