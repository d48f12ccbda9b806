"""AIO's search of one predictor: for rules if the task is stated, and otherwise for a whole instruction."""

from dataclasses import replace

import dspy

from dspy_l2i.aio.algorithm import TSZO, sample_labelled
from dspy_l2i.aio.config import AIOConfig
from dspy_l2i.aio.input_vectors import embed_texts, order_by_coverage
from dspy_l2i.aio.rule_algorithm import RuleTSZO
from dspy_l2i.aio.trainer import Trainer
from dspy_l2i.proposal.dataset import INITIAL_ROLLOUTS
from dspy_l2i.routing.embedding import render_input
from dspy_l2i.routing.policies import ConstantPolicy
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.algorithm import Search
from dspy_l2i.search.context import SearchContext


def create_search(trainer: Trainer, config: AIOConfig, context: SearchContext, allowance: Allowance) -> Search:
    """In few-shot mode (appendix C.2), the demos are the last labelled examples, which are then not evaluated."""
    untraced_examples = context.dataset.untraced_examples
    if config.demos and not context.predictor.demos:
        columns = sample_labelled(context, lambda labelled_count: min(config.demos, labelled_count // 2))
        columns = [column for column in columns if context.dataset.exemplars[column].is_demo_for(context.predictor)]
        demos = tuple(dspy.Example(**context.dataset.exemplars[column].to_demo()) for column in columns)
        create_policy = context.create_policy
        context = context.restrict([column for column in range(len(context.dataset.examples)) if column not in columns])
        context = replace(context, create_policy=lambda candidate: create_policy(replace(candidate, demos=demos)))
    if config.learns_rules and context.is_task_stated:
        context = replace(context, dataset=replace(context.dataset, untraced_examples=untraced_examples))
        rule_algorithm = RuleTSZO(trainer, config, context)
        return Search([rule_algorithm], rule_algorithm.build_selection, isinstance(context.baseline, ConstantPolicy))
    algorithm = TSZO(trainer, config, context if config.validation else _order_examples(trainer, context))
    return Search([algorithm], algorithm.build_selection)


def _order_examples(trainer: Trainer, context: SearchContext) -> SearchContext:
    """The first rung has as few as two examples, and would discard an instruction for any cluster that they miss."""
    if any(example.stratum for example in context.dataset.examples):  # already ordered to cover the labels
        return context
    vectors = embed_texts(trainer.decoder, list(map(render_input, context.dataset.inputs)))
    return context.restrict(order_by_coverage(vectors, INITIAL_ROLLOUTS))
