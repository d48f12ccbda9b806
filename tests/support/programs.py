"""DSPy programs with different structures, and fake LM scripts for them."""

import json
import queue
import re
import threading

import dspy

from tests.support import fakes


class WrapperProgram(dspy.Module):
    def __init__(self, inner=None):
        self.inner = inner or fakes.make_program()

    def forward(self, text):
        return self.inner(text=text)


class Pipeline(dspy.Module):
    """Extracts the word from a request such as "please do: abc", then solves it."""

    def __init__(self):
        self.pick = dspy.Predict("request -> word")
        self.solve = fakes.make_program()

    def forward(self, request):
        return self.solve(text=self.pick(request=request).word)


def make_request_examples(examples):
    return [dspy.Example(request=f"please do: {e.text}", answer=e.answer).with_inputs("request") for e in examples]


def solve_pipeline_step(prompt):
    return (
        fakes.format_xml(word=fakes.parse_field(prompt, "request").split()[-1])
        if "<request>" in prompt
        else fakes.solve_task(prompt)
    )


def compute_answer(prompt):
    """Return the answer of `fakes.solve_task` without its tags."""
    return fakes.parse_field(fakes.solve_task(prompt), "answer")


def look_up(word: str) -> str:
    """Find a word in the dictionary."""
    return f"{word} is listed"


def solve_agent_step(prompt):
    """Call the tool once, then submit the answer."""
    text = fakes.parse_field(prompt, "text")
    has_result = "[tool_result]" in prompt.rpartition("<text>")[2]
    name, args = ("submit", {"answer": compute_answer(prompt)}) if has_result else ("look_up", {"word": text})
    if not re.search(r"You are an Agent.*call `submit`", prompt, re.DOTALL):
        return "What tools?"
    return fakes.format_xml(next_thought="Next.", tool_calls=json.dumps({"tool_calls": [{"name": name, "args": args}]}))


def get_instructions(program):
    return {name: predictor.signature.instructions for name, predictor in program.named_predictors()}


class MultiCallProgram(dspy.Module):
    """Makes two LM calls per input, and three for 20% of inputs."""

    def __init__(self):
        self.solve, self.check = fakes.make_program(), fakes.make_program()

    def forward(self, text):
        first = self.solve(text=text)
        for _ in range(1 + fakes.is_sampled(text, 0.2)):
            self.check(text=first.answer)
        return first


class WorkerProgram(dspy.Module):
    """Its worker calls the predictor of the copy that started it, whichever copy queued the job."""

    def __init__(self, jobs):
        self.step, self.jobs, self.thread = fakes.make_program(), jobs, None

    def start_worker(self):
        self.thread = threading.Thread(target=self.process_jobs, daemon=True)
        self.thread.start()

    def process_jobs(self):
        for text, replies in iter(self.jobs.get, None):
            replies.put(self.step(text=text))

    def forward(self, text):
        if self.thread is None:
            self.start_worker()
        self.jobs.put((text, replies := queue.Queue()))
        return replies.get()
