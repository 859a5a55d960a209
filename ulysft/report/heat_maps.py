"""The confusion matrices and the grids of `ulysft needle`."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from ulysft.report.breakdowns import compared_results
from ulysft.report.charts import Axis, Chart, ChartGroup, HeatMapCell, Series, heat_map
from ulysft.report.evaluations import ConfusionMatrix, set_title
from ulysft.report.metrics import format_tokens
from ulysft.report.needle_files import NeedleCell
from ulysft.report.runs import ReportedRun, set_names
from ulysft.units import format_count

MAX_LABELS = 20

_CONFUSION_COLORS = ("#f1f5f9", "#1e40af")
_NEEDLE_COLORS = ("#d9534f", "#f8e7a8", "#178a7a")  # The two ends also differ for red-green color blindness.
_NEEDLE_KIND_TITLES = {"single": "One key", "multi": "Many keys with distractors", "chain": "A chain of references"}


def confusion_matrices(runs: Sequence[ReportedRun]) -> list[ChartGroup]:
    groups = []
    names = set_names(runs)
    for name in names:
        charts = [
            _confusion_matrix(series, results.confusion_matrix)
            for series, results in compared_results(runs, name).items()
            if results.confusion_matrix
        ]
        if charts:
            groups.append(ChartGroup(set_title(name) if len(names) > 1 else "", charts, is_collapsed=name is not None))
    return groups


def needle_grids(runs: Sequence[ReportedRun]) -> list[ChartGroup]:
    """Return a group for each kind of needle, in which the grids of all measured models stand side by side."""
    charts_by_kind: dict[str, list[Chart]] = {}
    for run in runs:
        for results in run.needle_results:
            title = f"{run.name}, {results.name}" if len(runs) > 1 else results.name
            for kind in dict.fromkeys(cell.kind for cell in results.cells):
                chart = _needle_grid(title, results.model, [cell for cell in results.cells if cell.kind == kind])
                chart.run_color = run.color
                charts_by_kind.setdefault(kind, []).append(chart)
    return [ChartGroup(_NEEDLE_KIND_TITLES.get(kind, kind), charts) for kind, charts in charts_by_kind.items()]


def _confusion_matrix(series: Series, matrix: ConfusionMatrix) -> Chart:
    counts = np.array(matrix.counts)
    examples_of_label = counts.sum(axis=1)
    mistakes = examples_of_label + counts.sum(axis=0) - 2 * counts.diagonal()
    shown = sorted(np.argsort(-mistakes, kind="stable")[:MAX_LABELS])

    def cell(expected: int, predicted: int) -> HeatMapCell:
        count, total = int(counts[expected, predicted]), int(examples_of_label[expected])
        labels = [f"expected {matrix.labels[expected]}", f"predicted {matrix.labels[predicted]}"]
        sample = f"{count:,} of {format_count(total, 'example')}"
        return HeatMapCell(count / max(1, total), f"{count:,}", [*labels, sample])

    labels = [matrix.labels[index] for index in shown]
    cells = [[cell(expected, predicted) for predicted in shown] for expected in shown]
    chart = heat_map(series.label, Axis("predicted", labels), Axis("expected", labels), cells, _CONFUSION_COLORS)
    chart.run_color = series.color
    chart.height += 60  # Long labels are slanted, and need the room.
    if len(shown) < len(matrix.labels):
        chart.note = f"These are the {len(shown)} of {len(matrix.labels):,} labels that are confused most often."
    return chart


def _needle_grid(title: str, model: str, cells: Sequence[NeedleCell]) -> Chart:
    lengths = sorted({cell.length for cell in cells})
    depths = sorted({cell.depth for cell in cells})
    cell_at = {(cell.depth, cell.length): _needle_cell(cell) for cell in cells}
    chart = heat_map(
        title,
        Axis("length in tokens", [format_tokens(length) for length in lengths]),
        Axis("depth", [_format_depth(depth) for depth in depths]),
        [[cell_at.get((depth, length)) for length in lengths] for depth in depths],
        _NEEDLE_COLORS,
    )
    questions = [cell.questions for cell in cells]
    accuracy = fmean([cell.accuracy for cell in cells], weights=questions)
    chart.note = f"{model} answers {accuracy:.1%} of {format_count(sum(questions), 'question')}."
    return chart


def _needle_cell(cell: NeedleCell) -> HeatMapCell:
    place = f"{cell.length:,} tokens, depth {_format_depth(cell.depth)}"
    result = f"{cell.accuracy:.0%} of {format_count(cell.questions, 'question')}"
    return HeatMapCell(cell.accuracy, f"{cell.accuracy:.0%}", [place, result])


def _format_depth(depth: float) -> str:
    return f"{round(100 * depth, 1):g}%"
