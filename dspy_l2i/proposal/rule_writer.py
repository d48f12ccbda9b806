"""`RuleWriter`: rules induced from labels and from errors, parsed and filtered."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

from dspy_l2i.candidate import Rule
from dspy_l2i.proposal import rule_prompts
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.parsing import Reply
from dspy_l2i.proposal.prompts import TaskContext
from dspy_l2i.proposal.records import Record
from dspy_l2i.proposal.rules import Change, Edit
from dspy_l2i.proposal.screening import ProposalScreen
from dspy_l2i.proposal.topics import Topic, find_topic_name, flatten_outputs
from dspy_l2i.proposal.writer import PromptBuilder

MAX_TOPICS_PER_REQUEST = 50  # bounds the length of a reply
MAX_PASSES = 4  # over the topics that a reply omitted or was cut off before
SMALL_WRITER_EXAMPLES = 7
MAX_RETRIED_SHARE = 0.25  # of the topics; with more unusable replies, the writer is the cause

type SendPrompts = Callable[[str, Sequence[PromptBuilder]], list[Reply]]  # takes the name of the step


@dataclass(frozen=True)
class EditRequest:
    source: str
    records: Sequence[Record]
    rejected_texts: Sequence[str]


@dataclass(frozen=True)
class RuleWriter:
    """A writer that `is_small` completes one sentence per request."""

    task: TaskContext
    screen: ProposalScreen
    is_small: bool

    def count_requests(self, topics: Sequence[Topic]) -> int:
        return len(topics) if self.is_small else math.ceil(len(topics) / MAX_TOPICS_PER_REQUEST)

    def induce_rules(self, topics: Sequence[Topic], exemplars: Mapping[int, Exemplar], send: SendPrompts) -> list[Rule]:
        """Return a definition of each label and the conventions of each other field in `topics`."""
        if self.is_small:
            return self._induce_per_topic(topics, exemplars, send)
        records = {
            index: Record([("Input", each.inputs), ("Output", each.outputs)]) for index, each in exemplars.items()
        }
        self.screen.leak_filter.add_values(exemplars.values())
        rules: list[Rule] = []
        for _ in range(MAX_PASSES):
            builders = [
                partial(
                    rule_prompts.build_topics_prompt,
                    self.task,
                    batch,
                    [[records[index] for index in topic.indices] for topic in batch],
                )
                for batch in batched(topics, MAX_TOPICS_PER_REQUEST)
            ]
            changes = [change for reply in send("labels", builders) for change in self.screen.extract_edit(reply)]
            rules += [
                Rule(each.new.text, "labels", find_topic_name(each.new.text, topics)) for each in changes if each.new
            ]
            missing = [topic for topic in topics if all(rule.source != topic.name for rule in rules)]
            if len(missing) in (0, len(topics)):  # a writer that ignores the format would do so again
                break
            topics = missing
        return rules

    def propose_edits(self, rules: Sequence[Rule], requests: Sequence[EditRequest], send: SendPrompts) -> list[Edit]:
        """Return one edit of `rules`, possibly empty, for each leading request that the budget covers."""
        builders = []
        for request in requests:
            self.screen.leak_filter.add_values(dict([part]) for record in request.records for part in record.parts)
            arguments = (self.task, rules, request.records, request.rejected_texts)
            builders.append(partial(rule_prompts.build_error_prompt, *arguments))
        return [
            _set_provenance(self.screen.extract_edit(reply, rules), "errors", request.source)
            for request, reply in zip(requests, send("errors", builders), strict=False)
        ]

    def generalize_rules(self, rules: Sequence[Rule], send: SendPrompts) -> Edit:
        """Return an edit that merges and shortens `rules`. A small writer rewrites only the longest."""
        if self.is_small:
            rules = [max(rules, key=lambda rule: len(rule.text))]
        replies = send("generalize", [partial(rule_prompts.build_generalization_prompt, self.task, rules)])
        edit = [change for reply in replies for change in self.screen.extract_edit(reply, rules)]
        if edit and not any(change.old for change in edit):  # plain lines are the whole new list
            edit += [Change(rule, None) for rule in rules]
        return _set_provenance(edit, "corrected", "rules from errors")

    def _induce_per_topic(
        self, topics: Sequence[Topic], exemplars: Mapping[int, Exemplar], send: SendPrompts
    ) -> list[Rule]:
        """A topic whose reply is unusable gets one more request with other examples, as a gap biases the task LM."""
        texts: dict[str, str] = {}
        for is_retry in (False, True):
            missing, builders = [topic for topic in topics if topic.name not in texts], []
            if is_retry and len(missing) > MAX_RETRIED_SHARE * len(topics):
                break
            for topic in missing:
                indices = topic.indices[::-1] if is_retry else topic.indices
                sample = [exemplars[index] for index in indices[:SMALL_WRITER_EXAMPLES]]
                self.screen.leak_filter.add_values(sample)
                records = [_build_topic_record(exemplar, topic) for exemplar in sample]
                builders.append(partial(rule_prompts.build_topic_prompt, self.task, topic, records))
            for topic, reply in zip(missing, send("labels", builders), strict=False):
                if text := self.screen.extract_instruction(reply):
                    texts[topic.name] = text
        rules = [
            Rule(f"{topic.name}: {texts[topic.name]}", "labels", topic.name) for topic in topics if topic.name in texts
        ]
        return rules + [Rule(text, "labels") for text in rule_prompts.render_conventions(self.task, topics)]


def _build_topic_record(exemplar: Exemplar, topic: Topic) -> Record:
    if topic.label is not None:
        return Record([("", exemplar.inputs)])
    values = flatten_outputs(exemplar.outputs).get(topic.field)
    return Record([("Input", exemplar.inputs), (topic.field, ", ".join(values) if values else exemplar.outputs)])


def _set_provenance(edit: Edit, origin: str, source: str) -> Edit:
    return [replace(change, new=change.new and Rule(change.new.text, origin, source)) for change in edit]
