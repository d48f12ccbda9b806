"""TS-ZO over single rules. The engineer is the writer of the shared rule search, and each rule is its own decode."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import numpy as np

from dspy_l2i.aio import text_bandit
from dspy_l2i.aio.algorithm import report_update
from dspy_l2i.aio.config import AIOConfig
from dspy_l2i.aio.decoding import adapt_epsilon
from dspy_l2i.aio.engineer import compute_max_prompt_tokens
from dspy_l2i.aio.gradients import GradientEstimator
from dspy_l2i.aio.input_vectors import embed_texts
from dspy_l2i.aio.trainer import Trainer
from dspy_l2i.errors import SetupError
from dspy_l2i.program.rendering import compute_hash, truncate
from dspy_l2i.proposal.parsing import Reply, UnusableReplyError, parse_instruction
from dspy_l2i.proposal.prompts import WriterPrompt
from dspy_l2i.proposal.rule_writer import RuleWriter
from dspy_l2i.proposal.writer import CHARS_PER_CONTEXT_TOKEN, PromptBuilder
from dspy_l2i.report.events import NoteAdded
from dspy_l2i.report.schema import StopReason
from dspy_l2i.routing.embedding import render_input
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.algorithm import Selection
from dspy_l2i.search.context import SearchContext
from dspy_l2i.search.rule_search import RuleSearch, RuleSettings

PAIRS_PER_RULE = 2
PROMPTS_PER_BATCH = 8
GROUP_COUNT, GROUP_SIZE = 6, 4
MIN_PROMPT_CHARS = 40


@dataclass
class _DecodedRule:
    """One arm of a prompt. `reward` is NaN until the task LM has been run with it."""

    prompt: WriterPrompt
    reply: Reply
    tokens: list[int]
    is_selected: bool = False
    score: float = math.nan  # the mean on the covered examples
    reward: float = math.nan  # the mean gain on them


class RuleTSZO:
    """An `Algorithm` whose writer is the engineer."""

    def __init__(self, trainer: Trainer, config: AIOConfig, context: SearchContext) -> None:
        self.context, self._trainer, self._engineer, self._config = context, trainer, trainer.engineer, config
        inputs = [*context.dataset.inputs, *(each.inputs for each in context.dataset.untraced_examples)]
        vectors = embed_texts(trainer.decoder, list(map(render_input, inputs)))
        settings = RuleSettings(
            config.rounds, GROUP_COUNT, GROUP_SIZE, learns_from_errors=True, generalizes=False, label_request_share=1
        )
        writer = RuleWriter(context.task, context.screen, is_small=True)
        self._search = RuleSearch(context, vectors, writer, self._write_rules, settings)
        self._pool: list[_DecodedRule] = []
        self._epsilon, self._local_seconds = config.epsilon, 0.0
        self._state_hash = compute_hash(context.name, self._engineer.compute_fingerprint())  # keys stored local work

    def run(self, seeds: Sequence[tuple[str, str]], allowance: Allowance) -> StopReason:
        reason = self._search.run(seeds, allowance)
        self._learn_from_rewards(allowance)
        return reason

    def build_selection(self) -> Selection:
        row = self._search.lineage.row if self._search.lineage else self.context.scores.best_row
        return Selection(self.context.create_policy(self.context.scores.proposals[row].candidate), [[row]])

    def _write_rules(
        self, allowance: Allowance, round_number: int, step: str, builders: Sequence[PromptBuilder]
    ) -> list[Reply]:
        """Return the selected reply to as many leading `builders` as the remaining time allows."""
        self._learn_from_rewards(allowance)
        replies: list[Reply] = []
        # A label is defined once, before any reward could select among arms.
        pair_count = 0 if step == "labels" else self._config.pairs or PAIRS_PER_RULE
        for batch in batched(builders, PROMPTS_PER_BATCH):
            if (start_seconds := allowance.available.seconds) < self._local_seconds:
                note = f"the seconds cap left time for {len(replies)} of {len(builders)} rules from {step}."
                self.context.emit_event(NoteAdded(self.context.name, note))
                break
            prompts = list(map(self._fit_prompt, batch))
            replies += map(self._select_reply, prompts, self._decode_prompts(prompts, pair_count))
            if math.isfinite(start_seconds):
                self._local_seconds = start_seconds - allowance.available.seconds
        self.context.report_replies(step, replies)
        return replies

    def _fit_prompt(self, build_prompt: PromptBuilder) -> WriterPrompt:
        context_length = self._engineer.decoder.context_length
        max_tokens = compute_max_prompt_tokens(context_length)
        max_chars = max_tokens * CHARS_PER_CONTEXT_TOKEN
        while max_chars >= MIN_PROMPT_CHARS:
            prompt = build_prompt(max_chars)
            prompt = replace(prompt, question=truncate(prompt.question, 2 * max_chars))  # a record has a minimum size
            if len(self._engineer.encode_prompt(prompt)) <= max_tokens:
                return prompt
            max_chars = max_chars * 2 // 3
        raise SetupError(f"The engineer's context of {context_length} tokens fits no example.")

    def _decode_prompts(self, prompts: list[WriterPrompt], pair_count: int) -> list[list[tuple[str, bool]]]:
        """Return each prompt's distinct (text, is complete) pairs: the greedy one, then those along random arms."""
        context, epsilon = self.context, self._epsilon
        paired = prompts * pair_count
        directions = context.rng.standard_normal((len(paired), self._engineer.decoder.vocabulary_size), np.float32)
        estimator = GradientEstimator(self._trainer, self._config, context.rng)
        generate = partial(estimator.generate_texts, prompts, paired, directions, epsilon)
        self._state_hash = compute_hash(self._state_hash, [prompt.question for prompt in prompts])
        replies = context.store.get_or_compute(self._state_hash, list[tuple[str, bool]], generate)
        texts = [list(dict.fromkeys(replies[index :: len(prompts)])) for index in range(len(prompts))]
        if paired:
            self._epsilon = adapt_epsilon(self._config, epsilon, sum(map(len, texts)) / len(replies))
        return texts

    def _select_reply(self, prompt: WriterPrompt, texts: list[tuple[str, bool]]) -> Reply:
        """Add the usable `texts` to the pool, and return the one with the highest sample from the posterior."""
        decoder, arms = self._engineer.decoder, []
        for text, is_complete in texts:
            with suppress(UnusableReplyError):
                parse_instruction(reply := prompt.join_prefill(text, is_complete))
                arms.append(_DecodedRule(prompt, reply, decoder.encode_reply(text)))
        if not arms:
            return prompt.join_prefill(*texts[0])
        self._pool += arms
        selected = arms[int(self._sample_scores()[-len(arms) :].argmax())]
        selected.is_selected = True
        return selected.reply

    def _sample_scores(self) -> np.ndarray:
        """Eq. 8 on the words of the pool's rules. Before any reward all scores are 0, so the greedy text wins."""
        features = text_bandit.compute_features([each.reply.text for each in self._pool], np.zeros(len(self._pool)))
        rewards = np.array([each.reward for each in self._pool])
        rng = None if np.isnan(rewards).all() else self.context.rng
        return text_bandit.predict_scores(features, rewards, self._config.nu, rng)

    def _learn_from_rewards(self, allowance: Allowance) -> None:
        """Reward the rules that were evaluated since the last call, and take one step on the largest difference."""
        values = self.context.scores.values
        pending = [each for each in self._pool if each.is_selected and math.isnan(each.reward)]
        for rule in pending:
            rule.score, rule.reward = self._measure_rule(rule, values)
        if not (rewarded := [each for each in pending if not math.isnan(each.reward)]):
            return
        scores = np.array([each.score for each in rewarded])
        report_update(self.context, self.context.scores.proposals[-1].round, scores, self._epsilon)
        if self._config.gradient == "frozen" or allowance.available.seconds < self._local_seconds:
            return
        rule = max(rewarded, key=lambda each: abs(each.reward))  # each further rule costs a backward pass
        self._state_hash = compute_hash(self._state_hash, round(rule.reward, 6))
        self._trainer.step_on_texts([(self._engineer.encode_prompt(rule.prompt), rule.tokens)], np.array([rule.reward]))

    def _measure_rule(self, rule: _DecodedRule, values: np.ndarray) -> tuple[float, float]:
        """Return the mean score and gain of the first candidate with `rule`, on the examples that the rule covers.

        A definition covers the examples of its label, and a rule from errors those on which it was tested.
        The gain is over the earlier candidates or, on an example that none was run on, over the candidate's mean.
        """
        scores = self.context.scores
        row = next((row for row in range(len(values)) if rule.reply.text in scores.get_instruction(row)), 0)
        columns = np.flatnonzero(~np.isnan(values[row]))
        covered = np.intersect1d(columns, rule.prompt.columns) if rule.prompt.columns else columns
        if not (row and covered.size):
            return math.nan, math.nan
        references = np.ma.masked_invalid(values[:row, covered]).mean(axis=0).filled(values[row, columns].mean())
        return float(values[row, covered].mean()), float((values[row, covered] - references).mean())
