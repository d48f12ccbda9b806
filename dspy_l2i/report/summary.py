"""The few lines that `print(report)` shows."""

from dspy_l2i.report.schema import ReportData
from dspy_l2i.runtime.budget import format_usd

_STOP_DESCRIPTIONS = {
    "budget": "the search used its share of the budget",
    "rounds": "all rounds ran, with budget remaining",
    "converged": "new proposals no longer beat the best one",
    "perfect": "the best instruction passed every example it was given",
    "perfect_baseline": "your program already passed every held-out example it was given",
    "unreached": "too few examples reached the predictors",
    "interrupted": "the run was interrupted",
}


def format_summary(report: ReportData) -> str:
    return "\n".join(f"{label + ':':<9}{text}" for label, text in build_summary_lines(report))


def build_summary_lines(report: ReportData) -> list[tuple[str, str]]:
    notes = [("Note", f"{record.name}: {record.note}") for record in report.predictors if record.note]
    if report.failures:
        error = " ".join(report.failures[0]["error"].split())
        notes.append(("Note", f"{_format_count(len(report.failures), 'example')} raised, first {error}"))
    if report.unparsed_replies:
        notes.append(("Note", f"{_format_count(report.unparsed_replies, 'rollout')} had an unparsable reply."))
    if timeout_count := sum(spend.timed_out_attempts for spend in report.spend.values()):
        notes.append(
            ("Note", f"{_format_count(timeout_count, 'attempt')} timed out, and may be billed beyond the cost above.")
        )
    if report.refused_examples:
        refused = _format_count(report.refused_examples, "held-out example")
        notes.append(("Note", f"the cap refused a prompt on {refused}. The holdout test counts that as a loss."))
    tried = len({(each.predictor, each.instruction) for each in report.candidates if each.origin != "baseline"})
    return [
        ("Result", _describe_result(report)),
        *(("Routing", text) for text in _describe_routers(report)),
        ("Cost", _describe_cost(report)),
        ("Stopped", f"{_STOP_DESCRIPTIONS[report.stop_reason]}, after {_format_count(tried, 'candidate')}."),
        *notes,
        ("Next", _suggest_next_step(report)),
    ]


def format_score(score: float | None, sign: str = "") -> str:
    """Three significant digits, on whatever scale the metric has. 1,250 doesn't become 1.25e+03."""
    if score is None:
        return "not run"
    return f"{score:{sign},.0f}" if abs(score) >= 100 else f"{score:{sign}z.3g}"


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _describe_result(report: ReportData) -> str:
    if report.stop_reason == "interrupted":
        return "the best program so far, which has not been checked on held-out examples."
    if report.baseline_score is None:
        return "your program is unchanged. The budget was too small for the holdout test."
    held_out = f"on {report.held_out_examples} held-out examples"
    before = format_score(report.baseline_score)
    if report.challenger_score is None or report.interval is None:
        return f"your program is unchanged, as no candidate beat it. It scores {before} {held_out}."
    difference = round(report.challenger_score - report.baseline_score, 12)  # equal means can differ in the last bit
    mean, low, high = (format_score(value, "+") for value in (difference, *report.interval))
    change = f"{before} to {format_score(report.challenger_score)} {held_out}"
    gain = f"gain {mean}, 80% interval {low} to {high}"
    if report.improved:
        return f"improved from {change} ({gain})."
    return (
        f"your program is unchanged. The best candidate went from {change}, which shows no significant gain ({gain})."
    )


def _describe_routers(report: ReportData) -> list[str]:
    """Describe the calls per input of each router in the returned program."""
    texts = []
    for record in report.predictors:
        name = "" if len(report.predictors) == 1 else f"{record.name}: "
        if report.improved and record.shortlists_labels:
            texts.append(f"{name}each prompt names the labels of the input's nearest examples.")
        if report.improved and record.routing and record.is_routed:
            count = len(record.routing.instructions)
            voted = f"up to {count} instructions vote on each input, at a call each."
            texts.append(
                name + (voted if record.routing.mode == "voted" else f"each input gets one of {count} instructions.")
            )
    return texts


def _describe_cost(report: ReportData) -> str:
    cached = f" (and {report.cached_calls:,} cached)" if report.cached_calls else ""
    about = "about " if any(spend.tokens_estimated for spend in report.spend.values()) else ""
    amounts = f"{report.calls:,} calls{cached}, {about}{report.tokens:,} tokens"
    return f"{amounts}, {format_usd(report.usd)}, {report.seconds:.0f} s."


def _suggest_next_step(report: ReportData) -> str:
    if report.stop_reason == "interrupted":
        return "run it again. With run_dir or DSPy's cache, finished calls are free."
    if report.improved:
        more = " A larger budget may find more." if report.stop_reason == "budget" else ""
        return f"save the program, and open it with dspy_l2i.load.{more}"
    if report.refused_examples > report.held_out_examples / 4:
        return "raise the cap on tokens or dollars, so that no prompt takes a tenth of it."
    if report.stop_reason == "perfect_baseline":
        return "add harder examples, or make the metric stricter."
    if report.stop_reason == "unreached":
        return "add examples that reach those predictors."
    if report.unparsed_replies > (report.calls + report.cached_calls) / 4:
        return "many replies couldn't be parsed. Raise max_tokens or, for a small model, use PlainAdapter()."
    before, best = report.baseline_score, report.challenger_score
    if before is None or (best is not None and best > before):
        budget = " and a larger budget" if before is None or report.stop_reason == "budget" else ""
        return f"give more examples{budget}: a small gain takes more evidence to show."
    if report.stop_reason == "perfect":
        return "give more examples like the hard ones: the search had no mistake left to learn from."
    if report.dropped.get("vetoed") and all(each.origin == "baseline" for each in report.candidates):
        return "check your review function, which vetoed every proposal."
    if report.stop_reason == "budget" and any(each.inherited_rules or each.router_before for each in report.predictors):
        return "keep this program, or give a larger budget: testing its earlier rules takes many of the search's calls."
    return "add a task_description, or use a stronger model to write the instructions."
