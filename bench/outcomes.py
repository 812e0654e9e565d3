"""The record of a training run, and the table and plot that compare runs seed by seed."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from catalog import PLAIN, TASKS

from comet.optional import require


@dataclass
class Run:
    task: str
    method: str
    seed: int
    steps: int
    score: float
    ratio: float  # over all the steps, the first included
    seconds: float  # of the processor
    losses: list[float]
    other_scores: dict[str, float] = field(default_factory=dict)


class Comparison(NamedTuple):
    """Over the seeds that have both runs."""

    task: str
    method: str
    other_score: str  # empty for the task's own
    plain: list[float]
    score: float
    differences: list[float]  # points of accuracy, or else percent of the plain run's score
    ratio: float

    @property
    def mean(self) -> float:
        return float(np.mean(self.differences))

    @property
    def deviation(self) -> float:
        return _deviation(self.differences)


def _deviation(values: list[float]) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def _with_spread(values: list[float], form: str) -> str:
    spread = f" ± {_deviation(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    return f"{np.mean(values):{form}}{spread}"


def compare(runs: list[Run]) -> list[Comparison]:
    plain = {(run.task, run.seed): run for run in runs if run.method == PLAIN}
    groups = defaultdict(list)
    for run in runs:
        if run.method != PLAIN and (run.task, run.seed) in plain:
            twin = plain[run.task, run.seed]
            groups[run.task, run.method, ""].append((twin.score, run.score, run.ratio))
            for name, score in run.other_scores.items():
                groups[run.task, run.method, name].append((twin.other_scores[name], score, run.ratio))
    comparisons = []
    for (task, method, other), rows in groups.items():
        before, after, ratios = np.array(rows).T
        differences = 100 * (after / before - 1) if TASKS[task].score == "loss" else after - before
        comparisons.append(
            Comparison(
                task, method, other, before.tolist(), after.mean(), differences.tolist(), ratios.mean()
            )
        )
    return comparisons


def table(runs: list[Run]) -> str:
    rows = [
        ["task", "policy", "seeds", "plain", "compressed", "difference", "its range", "ratio"],
        ["---"] * 8,
    ]
    for each in compare(runs):
        digits, unit = (4, "%") if TASKS[each.task].score == "loss" else (2, "")
        title = ": ".join(filter(None, [TASKS[each.task].title, each.other_score]))
        rows.append(
            [
                *(title, each.method, str(len(each.differences))),
                *(_with_spread(each.plain, f".{digits}f"), f"{each.score:.{digits}f}"),
                _with_spread(each.differences, "+.2f") + unit,
                f"{min(each.differences):+.2f} to {max(each.differences):+.2f}",
                f"{each.ratio:.1f}",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _draw_curves(axes: Any, runs: list[Run]) -> None:
    window = max(runs[0].steps // 50, 1)
    for method, style in zip(dict.fromkeys(run.method for run in runs), ("k-", "C0--"), strict=False):
        mine = [run for run in runs if run.method == method]
        curve = np.convolve(np.mean([run.losses for run in mine], 0), np.ones(window) / window, "valid")
        ratio = np.mean([run.ratio for run in mine])
        label = PLAIN if method == PLAIN else f"{method}, {ratio:.1f}× less memory"
        axes.plot(np.arange(len(curve)) + window, curve, style, label=label)
    axes.set(xlabel="step", ylabel="training loss", title=TASKS[runs[0].task].title)


def _draw_ratios(axes: Any, comparisons: list[Comparison]) -> None:
    def points(group: list[Comparison], style: str, label: str) -> None:
        x, y, error = zip(*((each.ratio, each.mean, each.deviation) for each in group), strict=True)
        axes.errorbar(x, y, error, fmt=style, capsize=3, label=label)

    fixed = [each for each in comparisons if each.method.startswith("fixed")]
    for index, each in enumerate(each for each in comparisons if each not in fixed):
        points([each], f"C{index}o", each.method)
    if fixed:
        points(fixed, "C7s:", "fixed bounds")
    axes.axhline(0, color="black", linewidth=0.8)
    unit = "loss, % above" if TASKS[comparisons[0].task].score == "loss" else "accuracy, points above"
    axes.set(xlabel="ratio", ylabel=f"{unit} plain training", title="Mean and deviation over the seeds")


def plot(runs: list[Run], path: Path) -> None:
    """The first task that has pairs: its training loss, and each policy's score against its ratio."""
    comparisons = compare(runs)
    if not comparisons:
        return
    task = comparisons[0].task
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_curves(left, [run for run in runs if run.task == task])
    _draw_ratios(right, [each for each in comparisons if each.task == task and not each.other_score])
    for axes in (left, right):
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
