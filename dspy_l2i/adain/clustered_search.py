"""AdaIn's search of one predictor: over all its examples, or per cluster of inputs with a router over the results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import dspy
import numpy as np

from dspy_l2i.adain.algorithm import AdaIn
from dspy_l2i.adain.clustering import find_clusters
from dspy_l2i.adain.config import AdaInConfig
from dspy_l2i.adain.policy_builder import PolicyBuilder
from dspy_l2i.candidate import Candidate
from dspy_l2i.program.rendering import compute_hash
from dspy_l2i.proposal.dataset import INITIAL_ROLLOUTS
from dspy_l2i.routing.embedding import Embedder, render_input
from dspy_l2i.routing.table import RoutingTable
from dspy_l2i.runtime.allowance import Allowance
from dspy_l2i.search.algorithm import Search, Selection
from dspy_l2i.search.context import SearchContext

MAX_CLUSTERS = 8
MIN_ROLLOUTS_PER_CLUSTER = 25


def create_search(
    writer: dspy.BaseLM, embedder: Embedder, config: AdaInConfig, context: SearchContext, allowance: Allowance
) -> Search:
    """Each cluster gets its own search, because in a shared one most calls for a candidate go to other clusters."""
    rollout_count = context.evaluator.count_affordable(allowance)  # later examples could not be evaluated
    texts = [render_input(inputs) for inputs in context.dataset.inputs[: max(rollout_count, 200)]]
    untraced = context.dataset.untraced_examples[: max(rollout_count - len(texts), 0)]
    context = context.restrict(range(len(texts)))
    context = replace(context, dataset=replace(context.dataset, untraced_examples=untraced))
    vectors, probe = embedder(texts + [render_input(each.inputs) for each in untraced]), embedder.embed_probe()
    builder = PolicyBuilder(context, config, embedder, probe, vectors)
    clusters = np.zeros(len(texts), dtype=int)
    # A classification is one task, however its inputs cluster.
    is_classification = context.task.labels or (context.is_task_stated and builder.can_shortlist)
    if config.by_kind and builder.can_route and config.mode != "voted" and not is_classification:
        max_count = min(rollout_count // MIN_ROLLOUTS_PER_CLUSTER, config.keep, MAX_CLUSTERS)
        compute = partial(find_clusters, builder.vectors, list(context.dataset.exemplars), max_count)
        # Stored, because a hosted embedder's vectors vary slightly and a resumed run must repeat its requests.
        clusters = np.array(context.store.get_or_compute(compute_hash("kinds", texts, max_count), list[int], compute))
    if not clusters.any() or (config.learns_rules and _solves_each_cluster(context, clusters, allowance)):
        algorithm = AdaIn(writer, builder)
        baseline = context.baseline
        keeps_routing = not baseline.demo_count and (
            builder.can_shortlist or not baseline.candidates[0].shortlists_labels
        )
        starts_from_baseline = config.learns_rules and context.is_task_stated and keeps_routing
        return Search([algorithm], algorithm.build_selection, starts_from_baseline)
    context = replace(context, is_task_stated=False)
    algorithms: list[AdaIn] = []
    cluster_config = replace(config, keep=config.keep // int(clusters.max() + 1))
    for cluster in range(clusters.max() + 1):
        columns = np.flatnonzero(clusters == cluster).tolist()
        arguments = (context.restrict(columns, cluster), cluster_config, embedder, probe, vectors[columns])
        algorithms.append(AdaIn(writer, PolicyBuilder(*arguments), tuple(algorithms)))
    return Search(algorithms, partial(_merge_clusters, builder, clusters, algorithms))


def _solves_each_cluster(context: SearchContext, clusters: np.ndarray, allowance: Allowance) -> bool:
    """Return whether the user's instruction states the task of every cluster, so that one list of rules can serve."""
    if not context.is_task_stated:
        return False
    context = context.restrict(range(min(INITIAL_ROLLOUTS, len(clusters))))  # these rollouts are already paid for
    context.evaluate_rows([0], INITIAL_ROLLOUTS, allowance)
    clusters = clusters[:INITIAL_ROLLOUTS]
    is_above_failure_score = context.scores.values[0] > context.evaluator.score_range.failure_score
    return set(clusters[is_above_failure_score]) == set(clusters)


def _merge_clusters(builder: PolicyBuilder, clusters: np.ndarray, algorithms: Sequence[AdaIn]) -> Selection:
    contexts, rows = [each.context for each in algorithms], [each.select_rows()[0] for each in algorithms]
    chosen = [(context, row) for context, cluster_rows in zip(contexts, rows, strict=True) for row in cluster_rows]
    instructions = list(dict.fromkeys(context.scores.get_instruction(row) for context, row in chosen))
    instructions.sort(key=lambda text: -sum(_estimate_total_gain(context, text) for context in contexts))
    scores = np.full((len(instructions), len(clusters)), np.nan)
    filled = scores.copy()  # without any score, a cluster that was never searched would get another's instruction
    for context, row in chosen:
        cells = instructions.index(context.scores.get_instruction(row)), clusters == context.cluster
        scores[cells] = context.scores.values[row]
        filled[cells] = scores[cells] if context.scores.rollouts[row] else context.evaluator.score_range.failure_score
    if len(instructions) == 1:
        return Selection(builder.create_policy([Candidate(instructions[0])], filled, "single"), rows)
    table = RoutingTable(builder.vectors, filled, clusters)  # examples without scores still define the centroids
    routing = builder.describe_routing(instructions, scores, "routed", map(table.route_vector, table.vectors), {})
    return Selection(builder.create_routed_policy(list(map(Candidate, instructions)), table, "routed"), rows, routing)


def _estimate_total_gain(context: SearchContext, instruction: str) -> float:
    """Return what `instruction` adds to a cluster's total score. If it was not evaluated there, assume it fails."""
    row, baseline_mean = context.scores.find_row(instruction), context.scores.compute_mean(0)
    mean = None if row is None else context.scores.compute_mean(row)
    mean = context.evaluator.score_range.failure_score if mean is None else mean
    return 0.0 if baseline_mean is None else (mean - baseline_mean) * len(context.dataset.examples)
