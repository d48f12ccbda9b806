"""AdaIn's prompts beyond induction itself. The paper's own are not printed in its text."""

from collections.abc import Sequence

from dspy_l2i.program.rendering import truncate
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.prompts import (
    SENTENCE_STOPS,
    TaskContext,
    WriterPrompt,
    compute_exemplar_chars,
    render_exemplars,
)


def build_analysis_prompt(task: TaskContext, exemplars: Sequence[Exemplar], max_chars: int) -> WriterPrompt:
    question = "In one or two sentences, what kind of task is this, and what does one need to know to do it?"
    max_chars = compute_exemplar_chars(max_chars, len(exemplars))
    return WriterPrompt(
        "\n\n".join([*task.render(max_chars), render_exemplars(exemplars, max_chars), question]),
        "This task",
        stops=SENTENCE_STOPS,
    )


def render_guidance(scored_instructions: Sequence[tuple[str, float]], feedback: Sequence[str]) -> list[str]:
    scored = "\n".join(f"- (score {score:.2g}) {text}" for text, score in scored_instructions)
    parts = (
        ("Earlier instructions, which a new one must beat:", scored),
        ("Feedback on their mistakes:", "\n".join(f"- {line}" for line in feedback)),
    )
    return [f"{heading}\n{text}" for heading, text in parts if text]


def build_keyword_prompt(instruction: str, max_chars: int) -> WriterPrompt:
    question = (
        f"Text: {truncate(instruction, max_chars // 2)}\n\nName the few main verbs and nouns that appear in this text."
    )
    return WriterPrompt(question, "The main verbs and nouns are", stops=SENTENCE_STOPS)


def build_correction_prompt(instruction: str, words: str, max_chars: int) -> WriterPrompt:
    question = (
        "Write a simpler instruction from these verbs and nouns. Keep what must be done, and leave out needless "
        "restrictions, such as on count, order or wording."
    )
    context = f"Instruction: {truncate(instruction, max_chars // 2)}\n\n{truncate(words, max_chars // 4)}"
    return WriterPrompt(f"{context}\n\n{question}", "For each input,", "Instruction: ", SENTENCE_STOPS)
