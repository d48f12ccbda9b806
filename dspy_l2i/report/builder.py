"""Construction of a `Report` from the events of a compile."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from dspy_l2i.candidate import Candidate
from dspy_l2i.evaluation.holdout_test import HoldoutResult
from dspy_l2i.evaluation.rollout import Rollout
from dspy_l2i.program.rendering import render_fields, render_value, truncate
from dspy_l2i.report import events
from dspy_l2i.report.report import Report
from dspy_l2i.report.schema import ExampleComparison, PredictorRecord, ProgressPoint, WriterRequest
from dspy_l2i.routing.policies import ConstantPolicy

MAX_FIELD_CHARS = 600
MAX_WRITER_TEXT_CHARS = 20_000  # of one prompt or reply
MAX_WRITER_CHARS = 400_000  # of all prompts and replies


def build_report(
    optimizer_name: str, history: Sequence[events.Event], hide_credentials: Callable[[str], str]
) -> Report:
    report = Report(optimizer_name)
    records: dict[str, PredictorRecord] = {}
    for event in history:
        match event:
            case events.TuningStarted(name, instruction, router_instructions, rules):
                text = ConstantPolicy(Candidate("\n".join(rules))).compose_instruction(instruction)
                records[name] = PredictorRecord(
                    name, text, text, router_before=router_instructions, inherited_rules=rules
                )
                report.predictors.append(records[name])
            case events.NoteAdded(name, text):
                records[name].note = f"{records[name].note} {text}".strip()
            case ProgressPoint():
                report.milestones.append(event)
            case events.EngineerUpdated(name, statistics):
                records[name].learning.append(statistics)
            case events.SearchFinished(name, candidates, dropped):
                report.dropped = dict(Counter(report.dropped) + Counter(dropped))
                records[name].removed_text = event.removed_text
                if any(isinstance(each, events.PolicyRejected) and each.predictor == name for each in history):
                    report.candidates += [replace(candidate, chosen=False) for candidate in candidates]
                else:
                    report.candidates += candidates
                    record = records[name]
                    record.after, record.routing, record.rules = event.instruction, event.routing, event.rules
                    record.added_demos, record.shortlists_labels = event.added_demos, event.shortlists_labels
                    report.search_failures = event.failures  # each search runs the predictors tuned before it
            case HoldoutResult(pairs) if pairs:
                _add_holdout_result(report, event, hide_credentials)
            case events.HoldoutAnalyzed(confusions, failures):
                report.confusions, report.holdout_failures = confusions, failures
            case events.SessionClosed():
                report.stop_reason, report.spend, report.seconds = event.stop_reason, event.spend, event.seconds
                report.unparsed_replies = event.unparsed_replies
                report.failures = [
                    {"input": render_fields(example.inputs, MAX_FIELD_CHARS), "error": error}
                    for example, error in event.failures
                ]
        if isinstance(event, HoldoutResult):
            report.refused_examples = event.oversized_count
    _add_writer_requests(records, [event for event in history if isinstance(event, events.WriterAnswered)])
    return report


def render_output(rollout: Rollout, hide_credentials: Callable[[str], str]) -> str:
    """A program may return a tool's error, with a key in it. That is hidden before the text is cut."""
    texts = {name: hide_credentials(render_value(value)) for name, value in rollout.prediction.items()}
    return render_fields(texts, MAX_FIELD_CHARS)


def _add_writer_requests(records: dict[str, PredictorRecord], answers: Sequence[events.WriterAnswered]) -> None:
    """Keep the first request of each step, then the second of each, and so on, up to `MAX_WRITER_CHARS`."""
    step_counts: Counter[tuple[str, str]] = Counter()
    ranked = []
    for answer in answers:
        record = records[answer.predictor]
        record.writer_request_count += 1
        step_counts[answer.predictor, answer.step] += 1
        prompt, reply = (truncate(text, MAX_WRITER_TEXT_CHARS) for text in (answer.prompt, answer.reply))
        request = WriterRequest(answer.step, prompt, reply, record.writer_request_count)
        ranked.append((step_counts[answer.predictor, answer.step], record, request))
    size = 0
    for _, record, request in sorted(ranked, key=lambda entry: entry[0]):
        if (size := size + len(request.prompt) + len(request.reply)) <= MAX_WRITER_CHARS:
            record.writer_requests.append(request)
    for record in records.values():
        record.writer_requests.sort(key=lambda request: request.number)


def _add_holdout_result(report: Report, result: HoldoutResult, hide_credentials: Callable[[str], str]) -> None:
    means = result.scores.mean(axis=0).tolist()
    report.held_out_examples, report.improved = len(result.pairs), result.is_improved
    report.baseline_score, report.score = means[0], means[result.is_improved]
    if result.decision:
        report.challenger_score, report.interval = means[1], result.decision.interval
        for (before, after), scores in zip(result.pairs, result.scores.tolist(), strict=True):
            fields = (before.example.inputs, before.expected_outputs)
            inputs, label = (render_fields(each, MAX_FIELD_CHARS) for each in fields)
            old, new = (render_output(each, hide_credentials) for each in (before, after))
            report.comparisons.append(ExampleComparison(inputs, label, old, new, *scores))
    for record in report.predictors:
        if pair := next((pair for pair in result.pairs if all(record.name in each.traces for each in pair)), None):
            record.messages_before = pair[0].traces[record.name].messages
            record.messages_after = pair[-1].traces[record.name].messages
