"""The charts of metrics over steps, for training and for evaluation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulysft.report.charts import (
    Chart,
    ChartGroup,
    Series,
    Trace,
    finite_or_gap,
    note_on_gaps,
    plain_text,
    series_trace,
    value_axis,
)
from ulysft.report.evaluations import set_title
from ulysft.report.metrics import is_number, loss_first, metric_title
from ulysft.report.runs import ReportedRun, set_names
from ulysft.units import GIB, is_percentage

MAX_POINTS = 1000  # A longer curve is thinned to this many points, and its two ends.
_MAX_POINTS_WITH_MARKERS = 30
_EXTREMES_OPACITY = 0.35
_SPEED_AND_SIZE_METRICS = (
    "tokens_per_second",
    "peak_memory",
    "flops_per_second",
    "seconds",
    "tokens",
    "supervised_tokens",
    "examples",
)
_THINNING_NOTE = (
    f"Curves of more than {MAX_POINTS:,} points are thinned. The pale line keeps the lowest and the highest value of "
    "each interval, so spikes stay visible, and the strong line is each interval's mean."
)

# For each series, the lines that hold its values. Each line has a `step`.
_Lines = Mapping[Series, Sequence[Mapping[str, Any]]]


def training_curves(runs: Sequence[ReportedRun]) -> list[ChartGroup]:
    lines = {_series(run): run.steps for run in runs if run.steps}
    metrics = _metric_names(lines)
    learning = [name for name in metrics if name not in _SPEED_AND_SIZE_METRICS]
    speed_and_size = [name for name in _SPEED_AND_SIZE_METRICS if name in metrics]
    speed_group = _group("Speed, memory and batch size", speed_and_size, lines)
    speed_group.is_collapsed = True
    return [group for group in (_group("", learning, lines), speed_group) if group.charts]


def evaluation_curves(runs: Sequence[ReportedRun]) -> list[ChartGroup]:
    groups = []
    names = set_names(runs)
    for name in names:
        lines: dict[Series, list[dict[str, float]]] = {}
        for run in runs:
            for step, sets in run.evaluations:
                if name in sets:
                    lines.setdefault(_series(run), []).append(sets[name].metrics | {"step": step})
        groups.append(_group(set_title(name) if len(names) > 1 else "", _metric_names(lines), lines))
    return groups


def thin(values: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Divide a long curve into intervals. Return the indexes of the points to keep, and the indexes of each interval.

    The kept points are the two ends, and the lowest and the highest finite value of each interval.
    """
    intervals = np.array_split(np.arange(len(values)), MAX_POINTS // 2)
    is_finite = np.isfinite(values)
    for_minimum, for_maximum = np.where(is_finite, values, np.inf), np.where(is_finite, values, -np.inf)
    kept = [0, len(values) - 1]
    for interval in intervals:
        kept += [interval[for_minimum[interval].argmin()], interval[for_maximum[interval].argmax()]]
    return np.unique(kept), intervals


def _series(run: ReportedRun) -> Series:
    return Series(run.name, run.index, run.color)


def _metric_names(lines: _Lines) -> list[str]:
    names = dict.fromkeys(name for series_lines in lines.values() for line in series_lines for name in line)
    return loss_first(name for name in names if name != "step")


def _group(title: str, metrics: Sequence[str], lines: _Lines) -> ChartGroup:
    charts = [_chart(metric, lines) for metric in metrics]
    is_thinned = any(len(series_lines) > MAX_POINTS for series_lines in lines.values())
    return ChartGroup(
        title,
        [chart for chart in charts if chart.traces],
        legend=list(lines) if len(lines) > 1 else [],
        note=_THINNING_NOTE if is_thinned else "",
    )


def _chart(metric: str, lines: _Lines) -> Chart:
    pale_traces: list[Trace] = []
    traces: list[Trace] = []
    gaps, last_step = 0, 0
    for series, series_lines in lines.items():
        points = [(line["step"], line[metric]) for line in series_lines if is_number(line.get(metric))]
        if not points:
            continue
        steps, values = np.array(points, dtype=float).T
        if metric == "peak_memory":
            values /= GIB
        gaps += int(np.count_nonzero(~np.isfinite(values)))
        last_step = max(last_step, steps[-1])
        if len(points) <= MAX_POINTS:
            traces.append(_line(series, metric, steps, values, "step %{x:,}"))
            continue
        kept, intervals = thin(values)
        extremes = _line(series, metric, steps[kept], values[kept], "step %{x:,}")
        pale_traces.append(extremes | {"opacity": _EXTREMES_OPACITY, "line": {"color": series.color, "width": 1}})
        middle_steps = steps[[interval[len(interval) // 2] for interval in intervals]]
        means = np.array([_finite_mean(values[interval]) for interval in intervals])
        traces.append(_line(series, metric, middle_steps, means, "mean around step %{x:,}"))
    step_axis: dict[str, Any] = {"title": {"text": "step"}, "showgrid": False}
    if last_step <= 6:  # Plotly would put ticks between the steps.
        step_axis["dtick"] = 1
    layout: dict[str, Any] = {"xaxis": step_axis, "yaxis": value_axis(metric)}
    traces = pale_traces + traces  # Later traces are drawn on top.
    offers_log_scale = not is_percentage(metric) and _is_positive(traces)
    distinct_values = {value for trace in traces for value in trace["y"] if value is not None}
    if offers_log_scale and len(distinct_values) == 1:  # On Plotly's range of 1 to each side, it would look like zero.
        layout["yaxis"]["range"] = [0, 1.25 * distinct_values.pop()]
        offers_log_scale = False
    return Chart(metric_title(metric), traces, layout, note_on_gaps(gaps), offers_log_scale=offers_log_scale)


def _line(series: Series, metric: str, steps: np.ndarray, values: np.ndarray, step_template: str) -> Trace:
    value_format = ".1%" if is_percentage(metric) else ",.5~g"
    return series_trace(
        series,
        type="scatter",
        mode="lines+markers" if len(steps) <= _MAX_POINTS_WITH_MARKERS else "lines",
        x=[int(step) for step in steps],
        y=[finite_or_gap(float(f"{value:.7g}")) for value in values],  # More digits would only enlarge the page.
        name=plain_text(series.label),
        hovertemplate=f"%{{fullData.name}}<br>{step_template}: %{{y:{value_format}}}<extra></extra>",
    )


def _finite_mean(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return finite.mean() if len(finite) else math.nan


def _is_positive(traces: Sequence[Trace]) -> bool:
    return all(value is None or value > 0 for trace in traces for value in trace["y"])
