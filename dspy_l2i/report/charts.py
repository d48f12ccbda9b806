"""The page's charts, as SVG data URIs.

They hold numbers and fixed labels only. Users' text stays in the HTML, where no `$` starts a formula and no glyph is
missing. pyplot isn't used, so no window opens and the user's backend stays as it is.
"""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from dspy_l2i.report.schema import PredictorRecord, ReportData

BLUE, GREEN, ORANGE, GREY = "#0b62a8", "#12805c", "#d97706", "#6b7280"
PREDICTOR_COLOURS = (BLUE, ORANGE, "#8e44ad", "#c2185b", "#0097a7", "#795548")
WIDTH = 10.0  # inches
_default_style = style.context(["default", {"svg.hashsalt": "l2i"}])  # not the user's theme; the same bytes every time


@_default_style
def plot_scores(report: ReportData) -> str:
    """Plot the best score against calls and against tokens, with the two holdout scores."""
    figure = _create_figure(2.9)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, unit in zip(panels, ("calls", "tokens"), strict=True):
        for index, record in enumerate(report.predictors):
            label = "best in the search" if len(report.predictors) == 1 else f"best, step {index + 1}"
            step_points = [point for point in report.milestones if point.predictor == record.name]
            for cluster in dict.fromkeys(point.kind for point in step_points):
                points = [point for point in step_points if point.kind == cluster]
                axes.plot(
                    [getattr(point, unit) for point in points],
                    [point.score for point in points],
                    "o-",
                    drawstyle="steps-post",
                    markersize=4,
                    color=PREDICTOR_COLOURS[index % len(PREDICTOR_COLOURS)],
                    label=None if cluster else label,
                )
        if report.baseline_score is not None:
            axes.axhline(report.baseline_score, color=GREY, linestyle=":", label="your program, held out")
        if report.challenger_score is not None:
            axes.axhline(report.challenger_score, color=GREEN, linestyle="--", label="best found, held out")
        axes.set_xlim(0, axes.get_xlim()[1])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        _style_axes(axes, unit)
    panels[0].set_ylabel("score")
    _add_legend(figure, panels[0])
    return _to_data_uri(figure)


@_default_style
def plot_learning_curve(record: PredictorRecord) -> str:
    figure = _create_figure(2.6)
    scores, epsilon_axes = figure.subplots(1, 2, width_ratios=(2, 1))
    rounds = [entry["round"] for entry in record.learning]
    for axes, key, colour, label in (
        (scores, "best_score", GREEN, "best of the round"),
        (scores, "mean_score", BLUE, "mean of the round"),
        (epsilon_axes, "epsilon", GREY, None),
    ):
        axes.plot(rounds, [entry[key] for entry in record.learning], "o-", markersize=4, color=colour, label=label)
        _style_axes(axes, "round")
    scores.set_ylabel("score")
    epsilon_axes.set_ylabel("perturbation ε")
    epsilon_axes.set_ylim(0, 1.1 * epsilon_axes.get_ylim()[1])
    _add_legend(figure, scores)
    return _to_data_uri(figure)


@_default_style
def plot_heat_map(scores: Sequence[Sequence[float | None]], routes: Sequence[int] = ()) -> str:
    """Plot instructions by examples. With `routes`, the examples of each route are grouped and outlined."""
    grid = np.full((len(scores), max(map(len, scores))), np.nan)
    for row, known in zip(grid, scores, strict=True):
        row[: len(known)] = np.array(known, dtype=float)
    height, width = grid.shape
    if routes:
        grid = grid[:, np.argsort(routes, kind="stable")]
    figure = _create_figure(1.0 + 0.3 * max(height, 3))
    axes = figure.subplots()
    observed = grid[~np.isnan(grid)]
    low, high = observed.min(initial=0), observed.max(initial=1)
    colours = colormaps["Blues"].with_extremes(bad="#d4d4d8")
    image = axes.imshow(grid, colours, vmin=low, vmax=high, aspect="auto", interpolation="none")
    image.set_extent((0, width, height + 0.5, 0.5))
    axes.hlines(np.arange(1, height) + 0.5, 0, width, color="white", linewidth=2)
    counts = np.bincount(np.array(routes, dtype=int), minlength=height)
    outline: dict[str, Any] = {"fill": False, "edgecolor": ORANGE, "linewidth": 2.5, "zorder": 3, "clip_on": False}
    for route in np.flatnonzero(counts):
        axes.barh(route + 1, counts[route], height=0.94, left=counts[:route].sum(), **outline)
    axes.set(xlim=(0, width), ylim=(height + 0.5, 0.5), yticks=range(1, height + 1), ylabel="instruction")
    axes.set_xlabel("examples, grouped by route" if routes else "examples, in the order evaluated")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    figure.colorbar(image, label="score", pad=0.015, aspect=10)
    return _to_data_uri(figure)


def _create_figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def _style_axes(axes: Axes, unit: str) -> None:
    axes.set_xlabel(unit)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")


def _add_legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper left", ncols=4, frameon=False)


def _to_data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
