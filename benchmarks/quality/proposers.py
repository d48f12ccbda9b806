"""Two ways to run a baseline with a small writer: parse its responses leniently, or use the package's prompts."""

import re
from typing import Any

import dspy
import numpy as np

from benchmarks import internals
from benchmarks.quality.experiment import Experiment

PROPOSAL_FIELDS = ("proposed_instruction", "new_instruction", "module_advice")
BATCH_SIZE = 6
EXAMPLES_PER_PROMPT = 6
MAX_STALE_BATCHES = 2  # in a row without a new proposal; more would only use up the baseline's budget


def _count_proposal(experiment: Experiment, instruction: str) -> None:
    experiment.proposal_counts["usable" if instruction else "unusable"] += 1


class LenientWriterAdapter(dspy.XMLAdapter):
    """Uses the writer's whole response for each output field if it is not XML. The task LM keeps its own adapter."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self.experiment = experiment

    def __call__(self, lm: dspy.BaseLM, *args: Any, **kwargs: Any) -> Any:
        if lm.engine is not self.experiment.writer.engine:
            return (self.experiment.adapter or dspy.XMLAdapter())(lm, *args, **kwargs)
        try:
            return super().__call__(lm, *args, **kwargs)
        except dspy.AdapterParseError as error:  # DSPy raises on an empty response before it calls `parse`
            return [self.parse(error.signature, "")]

    def __deepcopy__(self, memo: dict[int, Any]) -> "LenientWriterAdapter":
        return self

    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        try:
            values = super().parse(signature, completion)
        except dspy.AdapterParseError:
            text = re.sub(f"</?(?:{'|'.join(signature.output_fields)})>", "", completion).strip()
            values = dict.fromkeys(signature.output_fields, text)
            if "module_advice" in values:
                names = [name for name, _ in self.experiment.build_program().named_predictors()]
                values["module_advice"] = dict.fromkeys(names, text)
        for name in values.keys() & PROPOSAL_FIELDS:
            _count_proposal(self.experiment, internals.parse_instruction(str(values[name])))
        return values


class InductionProposer:
    """Proposes with the package's induction prompts, each on newly sampled examples. Like AIO, it reads no feedback."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._rng = experiment, np.random.default_rng(experiment.seed)
        signature = experiment.build_program().predictors()[-1].signature
        self._prompts = internals.InductionPrompts(signature, experiment.task.train)
        self._proposals: dict[str, str] = {}  # by normalized text
        self._returned_count = self._stale_count = 0

    def propose_guidance(self) -> str:
        """Return a new proposal until the writer only repeats itself, and then cycle through the earlier ones."""
        while self._stale_count < MAX_STALE_BATCHES and self._returned_count >= (count := len(self._proposals)):
            self._generate_batch()
            self._stale_count = self._stale_count + 1 if len(self._proposals) == count else 0
        index, proposals = self._returned_count, list(self._proposals.values())
        self._returned_count += 1
        return proposals[index % len(proposals)] if proposals else ""

    def _generate_batch(self) -> None:
        writer, groups = self._experiment.writer, [self._sample_example_indices() for _ in range(BATCH_SIZE)]
        for instruction in self._experiment.map_in_threads(
            lambda index: self._prompts.request_instruction(writer, groups[index], index), range(BATCH_SIZE)
        ):
            _count_proposal(self._experiment, instruction)
            if instruction:
                self._proposals.setdefault(internals.normalize_instruction(instruction), instruction)
        self._experiment.proposal_counts["distinct"] = len(self._proposals)

    def _sample_example_indices(self) -> list[int]:
        shuffled_indices = self._rng.permutation(len(self._experiment.task.train)).tolist()
        return self._prompts.sample_stratified(shuffled_indices, EXAMPLES_PER_PROMPT)
