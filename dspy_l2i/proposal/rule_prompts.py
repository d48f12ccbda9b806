"""The prompts that ask for rules. Each builder takes the maximum number of characters last.

A hosted writer gets one prompt for many rules, and may edit the list. A small writer completes one sentence.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from dspy_l2i.candidate import Rule
from dspy_l2i.program.rendering import truncate
from dspy_l2i.proposal.prompts import SENTENCE_STOPS, TaskContext, WriterPrompt
from dspy_l2i.proposal.records import Record, fit_records
from dspy_l2i.proposal.topics import Topic

LINE_STOPS = (*SENTENCE_STOPS, "\n", ", such as", ", including")
_STYLE = (
    "The model that follows the rules will not see these examples. State what generalizes, in your own words, and copy "
    "no sentence, identifier or personal detail from an example."
)
_EDIT_FORMAT = (
    "Reply with one edit per line and nothing else, in these forms:\n"
    "ADD: the new rule\nREPLACE number: the whole new text of that rule\nREMOVE number"
)


def build_topics_prompt(
    task: TaskContext, topics: Sequence[Topic], records_by_topic: Sequence[Sequence[Record]], max_chars: int
) -> WriterPrompt:
    """Ask for the rules of all `topics`. They take turns in the list of examples, so that each has some that fit."""
    records = list({id(each): each for turn in zip_longest(*records_by_topic) for each in turn if each}.values())
    requests = ["Write the rules that a model needs to give the right output for new inputs."]
    if labels := [topic.name for topic in topics if topic.label is not None]:
        requests.append(
            'Write one line for each of these labels, as "label: definition". In at most 25 words, say which inputs it '
            f"covers and what separates it from the labels most like it: {', '.join(labels)}"
        )
    if fields := [topic.name for topic in topics if topic.label is None]:
        requests.append(
            'Write up to four lines for each of these outputs, as "name: rule". Say how it follows from the input, '
            f"which conventions of wording and format it keeps, and when it is empty: {', '.join(fields)}"
        )
    closing = WriterPrompt("\n".join([*requests, _STYLE]), reply_format="Reply with those lines and nothing else.")
    return _assemble_prompt(task, "Labelled examples:", records, len(topics), closing, max_chars)


def build_topic_prompt(task: TaskContext, topic: Topic, records: Sequence[Record], max_chars: int) -> WriterPrompt:
    """Ask a small writer for one sentence. Naming the label in the prefill keeps it out of the sentence."""
    if topic.label is None:
        introduction = f'Each of these inputs is shown with its "{topic.field}":'
        question, heading = f'In one short sentence, what is "{topic.field}" in general?', f'"{topic.field}" is'
    else:
        introduction = f'These inputs all have the output "{topic.name}":'
        question = "In one short sentence, when does an input have this output?"
        heading = f'The output is "{topic.name}" when'
    prefill = " the words in the input that" if topic.is_extracted else " the"
    closing = WriterPrompt(question, prefill, heading, LINE_STOPS, columns=tuple(topic.indices))
    # Given the list of labels, a small writer repeats the examples.
    summary = TaskContext(f"{task.description} {task.user_instruction}".strip())
    return _assemble_prompt(summary, introduction, records, 3, _localize(task, closing), max_chars)


def render_conventions(task: TaskContext, topics: Sequence[Topic]) -> list[str]:
    """Return what the labels show about all fields, which a small writer cannot see from the examples of one."""
    fields = [topic for topic in topics if topic.label is None]
    if not (task.is_english and fields and all(topic.is_extracted for topic in fields)):
        return []
    rules = ["Copy each value word for word from the input."]
    if any(topic.is_optional for topic in fields):
        rules.append("Fill only the fields that the input states, and leave the others empty. Never guess a value.")
    return rules


def build_error_prompt(
    task: TaskContext,
    rules: Sequence[Rule],
    records: Sequence[Record],
    rejected_texts: Sequence[str],
    max_chars: int,
) -> WriterPrompt:
    """`records` start with a failure and a similar success. `rejected_texts` were written for them before."""
    sections = [_render_rules(rules, max_chars)]
    if rejected_texts:
        sections.append(truncate("\n- ".join(["These rules did not help:", *rejected_texts]), max_chars // 10))
    question = "Write the fewest short rules that would correct these failures and keep the successes."
    reply_format = (
        "Find the cause, using the steps if any are shown. If a rule is too narrow or too broad, replace it. If the "
        f'expected output looks mistaken, reply "No changes". Keep each rule under 40 words. {_STYLE}\n'
        f"{_EDIT_FORMAT}"
    )
    closing = WriterPrompt(question, "If the input", "Rule: ", LINE_STOPS, reply_format)
    introduction = "\n\n".join(filter(None, [*sections, "A model followed this instruction, with these results:"]))
    return _assemble_prompt(task, introduction, records, 2, _localize(task, closing), max_chars)


def build_generalization_prompt(task: TaskContext, rules: Sequence[Rule], max_chars: int) -> WriterPrompt:
    question = (
        "These rules were written for single failures. Make them shorter and more general: keep what must be done, "
        "and leave out needless restrictions."
    )
    reply_format = f"Merge rules that say the same, and leave the good ones as they are. {_EDIT_FORMAT}"
    closing = WriterPrompt(question, "If the input", "Rule: ", LINE_STOPS, reply_format)
    return _assemble_prompt(task, _render_rules(rules, max_chars), [], 0, _localize(task, closing), max_chars)


def _render_rules(rules: Sequence[Rule], max_chars: int) -> str:
    lines = [f"[{number}] {rule.text}" for number, rule in enumerate(rules, 1)]
    return truncate("\n".join(["The current rules:", *lines]), max_chars // 2) if rules else ""


def _localize(task: TaskContext, closing: WriterPrompt) -> WriterPrompt:
    """Remove an English prefill, which a small writer would continue in English, if the user wrote another language."""
    if task.is_english:
        return closing
    return replace(closing, question=f"{closing.question} {task.language_request}", prefill="", heading="")


def _assemble_prompt(
    task: TaskContext,
    introduction: str,
    records: Sequence[Record],
    min_count: int,
    closing: WriterPrompt,
    max_chars: int,
) -> WriterPrompt:
    sections = [*task.render(max_chars // 2), introduction]
    remaining_chars = max_chars - sum(map(len, [*sections, closing.question, closing.reply_format]))
    texts = fit_records(records, remaining_chars, min_count)
    sections += [("\n\n" if any("\n" in text for text in texts) else "\n").join(texts), closing.question]
    reply_format = f"{task.language_request} {closing.reply_format}".strip()
    return replace(closing, question="\n\n".join(filter(None, sections)), reply_format=reply_format)
