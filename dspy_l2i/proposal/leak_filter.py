"""Removal of the private values of the training data from instructions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from dspy_l2i.program.rendering import iterate_leaves, to_json_data
from dspy_l2i.proposal import value_patterns
from dspy_l2i.proposal.common_words import COMMON_WORDS
from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.document_frequency import DocumentFrequency
from dspy_l2i.proposal.parsing import Reply, UnusableReplyError, parse_instruction
from dspy_l2i.proposal.personal_names import find_names
from dspy_l2i.proposal.prompts import MAX_LABEL_CHARS
from dspy_l2i.proposal.span_removal import remove_spans
from dspy_l2i.proposal.text_index import TextIndex
from dspy_l2i.proposal.tokenization import LETTER, TOKEN, Span, count_words, fold_case, tokenize
from dspy_l2i.proposal.word_frequency import detect_language, is_rare

PHRASE_WORDS = 5
MIN_RECURRENCE = 3  # a term in fewer distinct examples is example-specific
MIN_REMAINING_WORDS = 4
MAX_ERROR_CODE_DIGITS, ERROR_CODE_WORDS = 8, ("error", "code", "status", "fehler", "erreur", "model", "version")
DOMAIN_WORD_SHARE, MAX_DOMAIN_WORD_COUNT = 0.02, 40  # a word in this share or number of examples is a domain word


class LeakFilter:
    """Removes secrets, contact details, and example-specific terms: rare ones of one or two examples.

    Args:
        allowed: Text that an instruction may always use: the signature, the user's instruction and the label names.
        exemplars: All search exemplars. They determine which terms recur, whereas only the text passed to
            `add_values` counts as copied.

    Attributes:
        filtered_count: The number of instructions from which a part was removed.
        removed_texts: Each distinct removed part, with secrets and contact details masked.
    """

    def __init__(self, allowed: str, exemplars: Iterable[Exemplar]) -> None:
        self.filtered_count = 0
        self.removed_texts: list[str] = []
        self._allowed, self._shown = TextIndex(), TextIndex()
        self._allowed.add_text(allowed)
        self._secrets: set[str] = set()
        self._frequency = DocumentFrequency(
            "\n".join(text for _, text in _iterate_leaves(to_json_data([each.inputs, each.outputs])))
            for each in exemplars
        )

    def add_values(self, values: Iterable[Any]) -> None:
        """Register `values` as shown to the writer."""
        for path, text in _iterate_leaves(to_json_data(list(values))):
            self._shown.add_text(text)
            self._secrets.update(value_patterns.find_assigned_secrets(f"{path}: {text}"))

    def extract_instruction(self, reply: Reply) -> str:
        """Return the instruction in `reply` without copied text. Raises `UnusableReplyError` if too little remains."""
        text = parse_instruction(reply)
        if (kept := self.remove_leaks(text)) == text:
            return text
        if count_words(tokenize(kept)) < MIN_REMAINING_WORDS:
            raise UnusableReplyError("copied training text")
        self.filtered_count += 1
        return parse_instruction(Reply(kept))

    def remove_leaks(self, instruction: str) -> str:
        """Return `instruction` without private values, and record the removed parts in `removed_texts`."""
        while True:  # a removal joins its neighbours, which may then form a copied phrase
            secrets, spans = list(self._find_secrets(instruction)), list(self._find_example_specific_terms(instruction))
            if not secrets and not spans:
                return instruction
            instruction, removed = remove_spans(instruction, spans, secrets)
            self.removed_texts = list(dict.fromkeys([*self.removed_texts, *removed]))

    @cached_property
    def _data_language(self) -> str:
        return detect_language([token for each in self._frequency.documents[:100] for token in tokenize(each[:200])])

    def _find_secrets(self, text: str) -> Iterator[Span]:
        """Yield the copied values that are removed however often they recur."""
        for start, end in value_patterns.find_confidential_values(text):
            value = text[start:end]
            if self._shown.has_value(value) and not self._allowed.has_value(value) and not self._is_error_code(value):
                yield start, end
        folded = fold_case(text)
        for secret in self._secrets:
            if secret not in folded or self._allowed.has_tokens(tokenize(secret)):
                continue
            # An alphabetic value may be a predicate, as in "my PIN is useless".
            if not secret.isalpha() or is_rare(secret, ["en"]) or not self._is_domain_word(secret):
                pattern = f"(?<!{LETTER}){re.escape(secret)}(?!{LETTER})"
                yield from (match.span() for match in re.finditer(pattern, text, re.IGNORECASE))

    def _is_error_code(self, value: str) -> bool:
        """Return whether the data introduces `value` as a code, although it has the form of a local phone number."""
        is_short_number = value.isdigit() and len(value) <= MAX_ERROR_CODE_DIGITS
        return is_short_number and any(self._shown.has_tokens([word, value]) for word in ERROR_CODE_WORDS)

    def _find_example_specific_terms(self, text: str) -> Iterator[Span]:
        """Yield the copied identifiers, dates, names, rare words and phrases that do not recur."""
        matches = list(TOKEN.finditer(text))
        words = [fold_case(match[0]) for match in matches]
        languages = list(dict.fromkeys(["en", self._data_language, detect_language(words)]))
        rare_words = (
            match.span()
            for match, word in zip(matches, words, strict=True)
            if len(word) > 2
            and not any(map(str.isdigit, word))
            and word not in COMMON_WORDS
            and is_rare(word, languages)
        )
        for start, end in (*value_patterns.find_identifiers(text), *find_names(text, languages), *rare_words):
            if self._is_example_specific(tokenize(text[start:end])):
                yield start, end
        for span, key in value_patterns.find_dates(text):
            if key not in self._allowed.dates and self._is_example_specific(self._shown.dates.get(key, [])):
                yield span
        # A definition of the label next_song may well say "skip to the next song", as one example does.
        public_words = {word for word in words if word in COMMON_WORDS or self._allowed.has_tokens([word])}
        for start, end in _iterate_phrases(words):
            content_words = [word for word in words[start:end] if word not in public_words]
            is_example_specific = len(content_words) > 1 and self._is_example_specific(words[start:end])
            if is_example_specific and not all(map(self._is_domain_word, content_words)):
                yield matches[start].start(), matches[end - 1].end()

    def _is_example_specific(self, tokens: Sequence[str]) -> bool:
        is_copied = self._shown.has_tokens(tokens) and not self._allowed.has_tokens(tokens)
        return is_copied and not self._frequency.is_recurring(tokens, MIN_RECURRENCE)

    def _is_domain_word(self, word: str) -> bool:
        min_count = min(int(DOMAIN_WORD_SHARE * len(self._frequency.documents)), MAX_DOMAIN_WORD_COUNT)
        return self._frequency.is_recurring([word], max(min_count, MIN_RECURRENCE))


def _iterate_phrases(tokens: Sequence[str]) -> Iterator[Span]:
    """Yield the index range of the shortest run of `PHRASE_WORDS` words from each token."""
    word_counts = [count_words([token]) for token in tokens]
    for start in range(len(tokens)):
        end = start + PHRASE_WORDS
        while end <= len(tokens) and sum(word_counts[start:end]) < PHRASE_WORDS:
            end += 1
        if end <= len(tokens):
            yield start, end


def collect_label_names(exemplars: Iterable[Exemplar]) -> str:
    """Return the output values that an instruction may use, one per line.

    These are the short values of a field with few distinct values, and any value that occurs at least three times.
    A field whose values are mostly substrings of the input is skipped, because it extracts data such as names.
    """
    values: dict[str, Counter[str]] = defaultdict(Counter)
    copied: Counter[str] = Counter()
    for exemplar in exemplars:
        input_text = " ".join(text for _, text in _iterate_leaves(to_json_data(exemplar.inputs))).casefold()
        for path, text in _iterate_leaves(to_json_data(exemplar.outputs)):
            values[path][text] += 1
            copied[path] += text.casefold() in input_text
    return "\n".join(
        text
        for path, counts in values.items()
        if copied[path] < 0.8 * counts.total()
        for text, count in counts.items()
        if count >= 3 or (len(counts) <= 0.6 * counts.total() and len(text) <= MAX_LABEL_CHARS)
    )


def _iterate_leaves(data: Any) -> Iterator[tuple[str, str]]:
    return ((path, str(value)) for path, value in iterate_leaves(data))
