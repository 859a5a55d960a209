"""The charts of the baseline and the latest evaluation by length, by position and by group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ulysft.report.charts import Axis, ChartGroup, Point, Series, category_chart
from ulysft.report.evaluations import Group, LengthBucket, PositionBucket, SetName, SetResults, set_title
from ulysft.report.metrics import format_tokens
from ulysft.report.runs import ReportedRun, set_names
from ulysft.units import format_count

MAX_GROUPS = 20

_Bucket = LengthBucket | PositionBucket | Group


def compared_results(runs: Sequence[ReportedRun], set_name: SetName) -> dict[Series, SetResults]:
    """Return the results on one set of each run's baseline and latest evaluation."""
    results = {}
    for run in runs:
        for step, sets in run.baseline_and_latest:
            if set_name in sets:
                when = f"step {step:,}" if step else "baseline"
                label = f"{run.name}, {when}" if len(runs) > 1 else when
                results[Series(label, run.index, run.color, is_baseline=step == 0)] = sets[set_name]
    return results


def breakdown_charts(runs: Sequence[ReportedRun]) -> list[ChartGroup]:
    """Return the groups of the pooled data, and then those of each named set, which begin collapsed."""
    groups = []
    for set_name in set_names(runs):
        for group in _breakdowns_of_set(compared_results(runs, set_name)):
            if set_name is not None:
                group.title = f"{set_title(set_name)}: {group.title[0].lower()}{group.title[1:]}"
                group.is_collapsed = True
            groups.append(group)
    return [group for group in groups if group.charts]


def _breakdowns_of_set(results: Mapping[Series, SetResults]) -> list[ChartGroup]:
    by_length = {series: result.by_length for series, result in results.items()}
    by_position = {series: result.by_position for series, result in results.items()}
    fields = dict.fromkeys(field for result in results.values() for field in result.by_group)
    return [
        _by_tokens("By length", "length in tokens", "example", by_length),
        _by_tokens("By position", "position in the example", "token", by_position),
        *(_by_field(field, results) for field in fields),
    ]


def _by_tokens(
    title: str, axis_title: str, unit: str, buckets: Mapping[Series, Sequence[LengthBucket | PositionBucket]]
) -> ChartGroup:
    by_limit = {series: {bucket.up_to: bucket for bucket in buckets[series]} for series in buckets}
    limits = sorted({limit for series_buckets in by_limit.values() for limit in series_buckets})
    axis = Axis(axis_title, [f"≤{format_tokens(limit)}" for limit in limits])
    return _group(title, axis, limits, by_limit, unit, is_ordered=True)


def _by_field(field: str, results: Mapping[Series, SetResults]) -> ChartGroup:
    by_value = {
        series: {group.value: group for group in result.by_group.get(field, [])} for series, result in results.items()
    }
    sizes: Counter[str | None] = Counter()
    for groups in by_value.values():
        sizes.update({value: group.size for value, group in groups.items()})
    largest = dict(sizes.most_common(MAX_GROUPS))
    values = [value for value in sizes if value in largest]
    axis = Axis("", ["(missing)" if value is None else value or "(empty)" for value in values])
    group = _group(f"By {field}", axis, values, by_value, "example", is_ordered=False)
    if len(sizes) > MAX_GROUPS:
        group.note = f"These are the {MAX_GROUPS} largest of {len(sizes):,} groups. metrics.jsonl has all of them."
    return group


def _group(
    title: str,
    axis: Axis,
    keys: Sequence[Any],
    buckets: Mapping[Series, Mapping[Any, _Bucket]],
    unit: str,
    *,
    is_ordered: bool,
) -> ChartGroup:
    """Make a chart for each metric. `keys` has the key in `buckets` of each of the axis' labels."""
    shown = {series: [buckets[series].get(key) for key in keys] for series in buckets if buckets[series]}
    metrics = dict.fromkeys(name for row in shown.values() for bucket in row if bucket for name in bucket.metrics)
    charts = []
    for metric in metrics:
        points = {series: [_point(bucket, metric, unit) for bucket in row] for series, row in shown.items()}
        points = {series: row for series, row in points.items() if any(row)}
        charts.append(category_chart(metric, axis, points, is_ordered=is_ordered))
    return ChartGroup(title, charts, legend=list(shown))


def _point(bucket: _Bucket | None, metric: str, unit: str) -> Point | None:
    if bucket is None or metric not in bucket.metrics:
        return None
    return Point(bucket.metrics[metric], format_count(bucket.size, unit))
