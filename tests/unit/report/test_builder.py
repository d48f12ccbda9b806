"""The construction of a report from events."""

from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.program.instructions import split_learned
from dspy_l2i.report.builder import MAX_WRITER_CHARS, MAX_WRITER_TEXT_CHARS, build_report
from dspy_l2i.report.events import TuningStarted, WriterAnswered


def build_record(*events):
    return build_report("X", [TuningStarted("p", "Be brief.", []), *events], str).predictors[0]


def test_instruction_before_includes_the_inherited_rules():
    record = build_report("X", [TuningStarted("p", "Be brief.", [], ["One.", "Two."])], str).predictors[0]
    assert split_learned(record.before) == ("Be brief.", "One.\nTwo.")
    assert (record.after, record.inherited_rules) == (record.before, ["One.", "Two."])


def test_long_prompt_keeps_its_start_and_end():
    [request] = build_record(WriterAnswered("p", "labels", f"start{'x' * 100_000}end", "reply")).writer_requests
    assert (request.prompt[:5], request.prompt[-3:], request.reply) == ("start", "end", "reply")
    assert len(request.prompt) <= MAX_WRITER_TEXT_CHARS + len(" [...] ")


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 60_000), st.integers(1, 40)), max_size=8))
def test_writer_requests_are_bounded_and_cover_every_step(batches):
    answers = [WriterAnswered("p", step, "x" * size, "y") for step, size, count in batches for _ in range(count)]
    record = build_record(*answers)
    requests = record.writer_requests
    assert record.writer_request_count == len(answers)
    assert sum(len(request.prompt + request.reply) for request in requests) <= MAX_WRITER_CHARS
    assert {request.step for request in requests} == {answer.step for answer in answers}
    assert [request.number for request in requests] == sorted({request.number for request in requests})
    assert all(answers[request.number - 1].step == request.step for request in requests)
