"""The confusions and the remaining failures that a report shows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from dspy_l2i.evaluation.evaluator import Evaluator
from dspy_l2i.evaluation.holdout_test import Pair
from dspy_l2i.evaluation.labels import get_labels
from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.program.rendering import normalize, render_fields, truncate
from dspy_l2i.proposal.topics import flatten_outputs
from dspy_l2i.report.builder import MAX_FIELD_CHARS, render_output
from dspy_l2i.report.schema import Confusion, FailedExample, FailureSample
from dspy_l2i.search.redaction import redact_texts

MAX_FAILURES = 100  # of one sample
MAX_CONFUSION_CHARS = 120


@dataclass(frozen=True)
class ErrorAnalyzer:
    evaluator: Evaluator
    hide_credentials: Callable[[str], str]

    def sample_failures(self, rollouts: Collection[Rollout]) -> FailureSample:
        """Return the failures among `rollouts`, the lowest score first."""
        score_range = self.evaluator.score_range
        failures = sorted(filter(score_range.is_failure, rollouts), key=score_range.get_score)
        return FailureSample(len(rollouts), len(failures), list(map(self._describe_failure, failures[:MAX_FAILURES])))

    def count_confusions(self, pairs: Sequence[Pair], label_fields: Collection[str]) -> list[Confusion]:
        """Count the wrong labels of each program in `pairs`. Those that the last program makes most come first."""
        before, after = (
            Counter(key for pair in pairs for key in self._find_confusions(pair[index], label_fields))
            for index in (0, -1)
        )
        keys = sorted(before.keys() | after.keys(), key=lambda key: (-after[key], -before[key], key))
        return [Confusion(*key, before[key], after[key]) for key in keys]

    def _describe_failure(self, rollout: Rollout) -> FailedExample:
        message = self.evaluator.failures.describe_error(rollout.error, None) if rollout.error else rollout.feedback
        return FailedExample(
            render_fields(rollout.example.inputs, MAX_FIELD_CHARS),
            render_fields(rollout.expected_outputs, MAX_FIELD_CHARS),
            render_output(rollout, self.hide_credentials),
            self.evaluator.score_range.get_score(rollout),
            truncate(redact_texts([message], self.hide_credentials)[0], MAX_FIELD_CHARS),
        )

    def _find_confusions(self, rollout: Rollout, label_fields: Collection[str]) -> Iterator[tuple[str, str, str]]:
        """Yield each wrong field with its missed and its extra labels. An output that the metric accepts has none."""
        if not self.evaluator.score_range.is_failure(rollout):
            return
        values, prediction = get_labels(rollout.example.example), rollout.prediction
        names = values.keys() & (prediction or values).keys()  # a rollout that raised has no prediction
        labels, outputs = flatten_outputs(values), flatten_outputs(prediction)
        for field in label_fields:
            expected, predicted = labels.get(field, []), outputs.get(field, [])
            missed, extra = self._subtract_labels(expected, predicted), self._subtract_labels(predicted, expected)
            if (missed or extra) and field.split(".")[0] in names:
                yield field, missed, extra

    def _subtract_labels(self, labels: list[str], others: list[str]) -> str:
        known = normalize(others)
        difference = ", ".join(sorted({label for label in labels if normalize(label) not in known}))
        return truncate(self.hide_credentials(difference), MAX_CONFUSION_CHARS)
