"""The checks that a writer's reply passes before it becomes a candidate."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from dspy_l2i.candidate import Rule
from dspy_l2i.errors import ProposalError
from dspy_l2i.program.instructions import remove_heading
from dspy_l2i.program.rendering import normalize
from dspy_l2i.proposal.leak_filter import LeakFilter
from dspy_l2i.proposal.parsing import PROVIDER_REFUSAL, Reply, UnusableReplyError
from dspy_l2i.proposal.prompts import MAX_LABEL_CHARS
from dspy_l2i.proposal.rules import Change, parse_edit
from dspy_l2i.proposal.tokenization import tokenize


class ProposalScreen:
    """Parses, filters and reviews the proposals for one predictor, and counts those that it rejects.

    `kept_instruction` is the user's text to which proposals are added. A line that repeats one of its lines is
    removed, unless it has no word, like the brace of a JSON template.
    """

    def __init__(
        self, leak_filter: LeakFilter, review: Callable[[str], bool | None] | None = None, kept_instruction: str = ""
    ) -> None:
        self.leak_filter = leak_filter
        self._kept_lines = {normalize(line) for line in kept_instruction.splitlines() if tokenize(line)}
        self.unusable_counts: Counter[str] = Counter()  # replies without an instruction, by reason
        self.rejection_counts: Counter[str] = Counter()  # instructions that were not evaluated, by reason
        self._review = review
        self._approvals: dict[str, bool] = {}
        self.has_usable_reply = False
        self._provider_error: Exception | None = None

    def extract_instruction(self, reply: Reply) -> str | None:
        """Return the instruction in `reply` without private text, or None if it has none."""
        try:
            instruction = remove_heading(self.leak_filter.extract_instruction(reply))
        except UnusableReplyError as reason:
            self._record_unusable(reply, reason)
            return None
        self.has_usable_reply = True
        new_text = "\n".join(
            line for line in instruction.split("\n") if normalize(line) not in self._kept_lines
        ).strip()
        if not new_text:
            self.rejection_counts["duplicate"] += 1
        return new_text or None

    def extract_edit(self, reply: Reply, rules: Sequence[Rule] = ()) -> list[Change]:
        """Return the changes to `rules` in `reply`. Each new rule is screened alone, so a bad one costs no other."""
        try:
            parsed = parse_edit(reply, rules)
        except UnusableReplyError as reason:
            self._record_unusable(reply, reason)
            return []
        self.has_usable_reply |= not parsed  # the writer found nothing to change
        changes = []
        for change in parsed:
            if change.new is None:
                changes.append(change)
            elif text := self.extract_instruction(Reply(change.new.text)):
                is_name_removed = ":" in change.new.text[:MAX_LABEL_CHARS] and ":" not in text  # by the leak filter
                if is_name_removed:
                    self.rejection_counts["private name"] += 1
                else:
                    changes.append(Change(change.old, Rule(text)))
        return changes

    def _record_unusable(self, reply: Reply, reason: UnusableReplyError) -> None:
        self.unusable_counts[str(reason)] += 1
        self._provider_error = reply.error or self._provider_error

    def extract_instructions(self, replies: Iterable[Reply]) -> list[str]:
        return [instruction for reply in replies if (instruction := self.extract_instruction(reply))]

    def is_rejected_by_review(self, instruction: str) -> bool:
        return not self._approvals.get(normalize(instruction), True)

    def request_approval(self, instruction: str) -> bool:
        """Return whether the user's `review` allows `instruction`. It is called once for each instruction."""
        if self._review and normalize(instruction) not in self._approvals:
            answer = self._review(instruction)
            self._approvals[normalize(instruction)] = answer is None or bool(answer)
        return not self.is_rejected_by_review(instruction)

    def check_writer(self, name: str, has_candidates: bool) -> str:
        """If the writer gave no usable reply, raise an error or, if `has_candidates`, return a note for the report."""
        if self.has_usable_reply or not self.unusable_counts:
            return ""
        if self._provider_error and self.unusable_counts.keys() == {PROVIDER_REFUSAL}:
            raise self._provider_error
        counts = ", ".join(f"{count} {reason}" for reason, count in self.unusable_counts.items())
        is_truncated = "cut off" in self.unusable_counts
        advice = (
            "Increase prompt_model's max_tokens, or use another writer" if is_truncated else "Use a stronger writer"
        )
        if has_candidates:
            return f"The writer gave no usable instruction: {counts}. {advice}."
        raise ProposalError(f"The writer gave no usable instruction for {name!r}: {counts}. {advice}.")
