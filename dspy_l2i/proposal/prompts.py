"""The prompts that ask a writer for an instruction. User text is only concatenated, and never used as a template."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from dspy_l2i.program.rendering import render_fields, truncate
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.parsing import Reply
from dspy_l2i.proposal.tokenization import tokenize
from dspy_l2i.proposal.word_frequency import detect_language

MAX_EXEMPLAR_CHARS = 1200
MIN_EXEMPLAR_CHARS = 40
MAX_LABEL_COUNT = 40
MAX_LABEL_CHARS = 60
# Stop sequences of a prefilled reply. Without them, a small model adds comments or quotes the examples.
STOPS = ("\n\n", " For example", " For instance", "\nFor example", "\nInput:")
SENTENCE_STOPS = (*STOPS, ". ", ".\n")


@dataclass(frozen=True)
class WriterPrompt:
    question: str
    prefill: str = ""  # the first words of the instruction
    heading: str = ""  # precedes `prefill` in a prefilled reply
    stops: tuple[str, ...] = STOPS
    reply_format: str = "Reply with that alone."  # follows `question` if the reply cannot be prefilled
    columns: tuple[int, ...] = ()  # if it asks for a definition, the indices of the search examples that this covers

    def to_messages(self, *, prefill: bool) -> list[dict[str, str]]:
        """Return the chat messages. A small model writes far better if its reply is prefilled."""
        if not prefill:
            return [{"role": "user", "content": f"{self.question} {self.reply_format}"}]
        messages = [{"role": "user", "content": self.question}]
        if self.heading + self.prefill:
            messages.append({"role": "assistant", "content": self.heading + self.prefill})
        return messages

    def join_prefill(self, continuation: str, is_complete: bool) -> Reply:
        """Return the whole prefilled reply, which is empty if the model added nothing."""
        text = self.prefill + continuation.rstrip() if any(map(str.isalnum, continuation)) else ""
        is_complete = is_complete and text.count("(") <= text.count(")")
        return Reply(text + "." * text[-1:].isalnum(), is_complete, question=self.question)


# (introduction, closing prompt). A small model repeats its reply to one wording, so the wording varies.
TEMPLATES = (
    (
        "Someone followed one instruction to write an output for each input below.",
        WriterPrompt("What was the instruction? Be specific.", "For each input,", "Instruction: "),
    ),
    (
        "",
        WriterPrompt(
            "What task do these examples show? Write a precise instruction for it.",
            "The task is to",
            "",
            SENTENCE_STOPS,
        ),
    ),
    ("", WriterPrompt("How is each output related to its input?", "Each output is the", "", SENTENCE_STOPS)),
)
_RATED_TEMPLATE = (
    "An assistant wrote an output for each input below, and each was rated. Higher is better.",
    WriterPrompt(
        "Write an instruction that would get the assistant higher ratings. Be specific.",
        "For each input,",
        "Instruction: ",
    ),
)


@dataclass(frozen=True)
class TaskContext:
    """What the writer is told about a predictor, besides its exemplars."""

    description: str = ""
    user_instruction: str = ""
    rewrite: bool = False
    field_descriptions: Sequence[str] = ()
    labels: Sequence[str] = ()  # every output, if the task is a classification
    step_name: str = ""  # of the predictor, if the program has others

    @cached_property
    def is_english(self) -> bool:
        return not self.user_instruction or detect_language(tokenize(self.user_instruction[:2000])) == "en"

    @property
    def language_request(self) -> str:
        return "Write in the language of the existing instruction." if self.user_instruction else ""

    def fit_prompt(
        self, exemplars: Sequence[Exemplar], template_index: int, hints: Sequence[str], max_prompt_chars: int
    ) -> WriterPrompt:
        """Return `build_prompt` in about `max_prompt_chars` characters."""
        max_chars = compute_exemplar_chars(max_prompt_chars, len(exemplars))
        return self.build_prompt(
            exemplars, template_index, max_chars, [truncate(each, 4 * max_chars) for each in hints]
        )

    def build_prompt(
        self,
        exemplars: Sequence[Exemplar],
        template_index: int,
        max_chars: int = MAX_EXEMPLAR_CHARS,
        hints: Sequence[str] = (),
    ) -> WriterPrompt:
        introduction, closing = _RATED_TEMPLATE if exemplars[0].rating else TEMPLATES[template_index % len(TEMPLATES)]
        parts = [*self.render(max_chars * 4), introduction, render_exemplars(exemplars, max_chars), *hints]
        question = "\n\n".join(filter(None, [*parts, closing.question]))
        reply_format = "Answer with an instruction for a model that sees only the input, and with nothing else."
        return replace(closing, question=question, reply_format=f"{reply_format} {self.language_request}".strip())

    def render(self, max_chars: int | None = None) -> list[str]:
        role = "The current instruction, to improve on" if self.rewrite else "Already given, so add only what it lacks"
        fields = "\n".join(self.field_descriptions)
        parts = (
            ("About the task: ", self.description),
            ("The instruction is for this step of a program: ", self.step_name),
            (f"{role}: ", self.user_instruction),
            ("Fields:\n", fields),
            (
                "The possible outputs are: ",
                "" if all(each in fields for each in self.labels) else ", ".join(self.labels),
            ),
        )
        return [heading + truncate(text, max_chars) for heading, text in parts if text]

    def sample_stratified(self, indices: Sequence[int], exemplars: Mapping[int, Exemplar], count: int) -> list[int]:
        """Return the first `count` of `indices`, taking each label in turn, because one label teaches a constant."""
        by_label: dict[str, list[int]] = {}
        for index in indices if self.labels else indices[:count]:
            by_label.setdefault(render_fields(exemplars[index].outputs) if self.labels else "", []).append(index)
        return [index for turn in zip_longest(*by_label.values()) for index in turn if index is not None][:count]


def compute_exemplar_chars(max_prompt_chars: int, exemplar_count: int) -> int:
    """Return the characters for each input and output, leaving room for the task's description."""
    return max(max_prompt_chars // (2 * exemplar_count + 4), MIN_EXEMPLAR_CHARS)


def render_exemplars(exemplars: Iterable[Exemplar], max_chars: int) -> str:
    return "\n\n".join(
        f"Input: {render_fields(exemplar.inputs, max_chars)}\nOutput: {render_fields(exemplar.outputs, max_chars)}"
        + (f"\nRating: {exemplar.rating.strip()}" if exemplar.rating else "")
        for exemplar in exemplars
    )


def find_label_set(exemplars: Iterable[Exemplar]) -> list[str]:
    """Return the distinct outputs if they are few, short and frequent, and otherwise an empty list."""
    counts = Counter(render_fields(exemplar.outputs) for exemplar in exemplars if not exemplar.rating)
    is_small = 1 < len(counts) <= min(MAX_LABEL_COUNT, counts.total() / 4)
    return sorted(counts) if is_small and max(map(len, counts)) <= MAX_LABEL_CHARS else []
