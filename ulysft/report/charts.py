"""Builds the page's charts, as the traces and layouts that plotly.js takes. page.js adds the style that they share.

Plotly reads a subset of HTML in every label, and `%{...}` in its templates. So users' text reaches a chart only through
`plain_text`, and never as part of a template. Categories are plotted at numbered positions, so that Plotly cannot take
one for a date or a number, or merge two that are shortened alike.
"""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ulysft.report.metrics import format_value, metric_title, shorten
from ulysft.units import is_percentage

Trace = dict[str, Any]

_HEIGHT = 230  # In pixels, as are all sizes here.
_MAX_TICK_CHARACTERS = 22
_MAX_TOOLTIP_CHARACTERS = 80
_BASELINE_OPACITY = 0.45
_MIN_CATEGORIES_FOR_LINES = 3
_MAX_LABELED_COLUMNS = 12  # A heat map with more columns has no room for numbers in its cells.


class Series(NamedTuple):
    """One entry of a legend: a run, or one evaluation of a run."""

    label: str
    run_index: int
    color: str
    is_baseline: bool = False


class Point(NamedTuple):
    """A series' value in one category, with what it was measured on, such as "12 examples"."""

    value: float
    sample: str


class HeatMapCell(NamedTuple):
    share: float  # From 0 to 1. It decides the color.
    label: str
    tooltip: Sequence[str]


class Axis(NamedTuple):
    title: str
    labels: Sequence[str]


@dataclass
class Chart:
    title: str
    traces: list[Trace]
    layout: dict[str, Any]
    note: str = ""
    height: int = _HEIGHT
    offers_log_scale: bool = False
    run_color: str | None = None  # Only a chart of a single run has one.


@dataclass
class ChartGroup:
    """Charts that stand side by side under one heading and one legend."""

    title: str
    charts: list[Chart]
    legend: list[Series] = field(default_factory=list)
    note: str = ""
    is_collapsed: bool = False


def plain_text(text: str, max_characters: int = _MAX_TOOLTIP_CHARACTERS) -> str:
    """Return what makes Plotly show a text as it is. Plotly would show an escaped quote as `&quot;`."""
    valid_unicode = shorten(text, max_characters).encode(errors="backslashreplace").decode()
    return html.escape(valid_unicode, quote=False)


def finite_or_gap(value: float) -> float | None:
    """JSON has no NaN and no infinity. Plotly leaves a gap for null."""
    return value if math.isfinite(value) else None


def value_axis(metric: str) -> dict[str, Any]:
    """Write small values with an exponent, as in 2e-5, and large ones with a prefix, as in 30k."""
    if is_percentage(metric):
        # Plotly would surround a single value with a range of 100% on each side.
        return {"tickformat": "~%", "autorangeoptions": {"clipmin": -0.05, "clipmax": 1.05}}
    return {"exponentformat": "SI" if metric.endswith(("tokens", "per_second")) else "e"}


def series_trace(series: Series, **attributes: Any) -> Trace:
    """Return a trace in the color of its run. By its `legendgroup`, page.js hides the traces of a run."""
    return {
        "legendgroup": str(series.run_index),
        "marker": {"color": series.color, "size": 6},
        "line": {"color": series.color, "width": 2, "dash": "dot" if series.is_baseline else "solid"},
        "opacity": _BASELINE_OPACITY if series.is_baseline else 1,
    } | attributes


def category_chart(
    metric: str, categories: Axis, points: dict[Series, list[Point | None]], *, is_ordered: bool
) -> Chart:
    """Chart a metric by category. Ordered categories run along the x axis, and the others get horizontal bars."""
    positions = list(range(len(categories.labels)))
    traces = []
    for series, series_points in points.items():
        values = [point and finite_or_gap(point.value) for point in series_points]
        tooltips = [
            point and _tooltip([series.label, label, f"{format_value(metric, point.value)} on {point.sample}"])
            for label, point in zip(categories.labels, series_points, strict=True)
        ]
        trace = series_trace(series, hovertext=tooltips, hoverinfo="text")
        if is_ordered and len(positions) >= _MIN_CATEGORIES_FOR_LINES:
            trace |= {"type": "scatter", "mode": "lines+markers", "x": positions, "y": values, "cliponaxis": False}
        else:
            trace |= {"type": "bar", "marker": {"color": series.color}}
            trace |= {"x": positions, "y": values} if is_ordered else {"x": values, "y": positions, "orientation": "h"}
        traces.append(trace)

    values_axis = value_axis(metric) | {"rangemode": "tozero"}
    categories_axis = _category_axis(categories)
    all_points = [point for series_points in points.values() for point in series_points if point]
    note = note_on_gaps(sum(not math.isfinite(point.value) for point in all_points))
    if is_ordered:
        return Chart(metric_title(metric), traces, {"xaxis": categories_axis, "yaxis": values_axis}, note)
    layout = {"xaxis": values_axis, "yaxis": categories_axis | {"autorange": "reversed"}}
    height = 50 + len(positions) * (14 + 10 * len(points))
    return Chart(metric_title(metric), traces, layout, note, height)


def heat_map(
    title: str, columns: Axis, rows: Axis, cells: Sequence[Sequence[HeatMapCell | None]], colors: Sequence[str]
) -> Chart:
    """Chart a grid whose first row is at the top. `colors` are spread evenly over the shares from 0 to 1."""
    trace = {
        "type": "heatmap",
        "z": [[cell and cell.share for cell in row] for row in cells],
        "hovertext": [[cell and _tooltip(cell.tooltip) for cell in row] for row in cells],
        "hoverinfo": "text",
        "hoverongaps": False,
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[index / (len(colors) - 1), color] for index, color in enumerate(colors)],
        "colorbar": {"tickformat": ".0%", "tickvals": [0, 0.5, 1], "thickness": 8, "outlinewidth": 0},
        "xgap": 2,
        "ygap": 2,
    }
    if len(columns.labels) <= _MAX_LABELED_COLUMNS:
        labels = [[plain_text(cell.label) if cell else "" for cell in row] for row in cells]
        trace |= {"text": labels, "texttemplate": "%{text}", "textfont": {"size": 11}}
    layout = {"xaxis": _category_axis(columns), "yaxis": _category_axis(rows) | {"autorange": "reversed"}}
    return Chart(title, [trace], layout, height=max(_HEIGHT, 90 + 18 * len(rows.labels)))


def note_on_gaps(count: int) -> str:
    if count == 0:
        return ""
    return f"{count:,} {'value is' if count == 1 else 'values are'} NaN or infinite, and not drawn."


def _category_axis(axis: Axis) -> dict[str, Any]:
    return {
        "title": {"text": plain_text(axis.title)},
        "type": "linear",
        "tickvals": list(range(len(axis.labels))),
        "ticktext": [plain_text(label, _MAX_TICK_CHARACTERS) for label in axis.labels],
        "showgrid": False,
    }


def _tooltip(lines: Sequence[str]) -> str:
    return "<br>".join(map(plain_text, lines))
