"""The top of the page: what each run is, how far it has come, and its evaluation metrics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ulysft.report.evaluations import SetName, set_title
from ulysft.report.metrics import IS_LOWER_BETTER, format_value, is_number, metric_title
from ulysft.report.runs import ReportedRun, set_names
from ulysft.report.settings import as_text
from ulysft.units import format_count, format_duration, is_percentage


class RunOverview(NamedTuple):
    run: ReportedRun
    status: str
    is_finished: bool
    facts: dict[str, str]


class MetricSummary(NamedTuple):
    latest: str
    baseline: str | None
    change: str | None  # From the baseline to the latest value.
    verdict: str  # "better", "worse", or empty if there is no change or the metric's direction is unknown.
    best: str | None


class ResultRow(NamedTuple):
    run: ReportedRun
    set_title: str
    description: str
    metrics: dict[str, MetricSummary]  # By the metric's title.


def overview(run: ReportedRun) -> RunOverview:
    facts = {}
    if model := run.settings.get("model.name") or (run.record and run.record.base):
        facts["Model"] = as_text(model)
    if task := run.settings.get("task") or (run.record and run.record.identity.data.get("task")):
        facts["Task"] = as_text(task)
    if run.record is None and run.last_logged is None:
        return RunOverview(run, "Needle results only", False, facts)

    planned_steps = run.record.identity.schedule.max_steps if run.record else None
    if run.record:
        rank = run.record.identity.lora.r
        facts["Tuning"] = f"LoRA, rank {rank}" if rank else "Full"
    facts["Steps"] = f"{run.last_step:,}" + (f" of {planned_steps:,}" if planned_steps else "")
    if run.steps:
        facts["Tokens"] = f"{_total(run, 'tokens'):,.0f}"
        facts["Time in steps"] = format_duration(_total(run, "seconds"))

    # Only early exports do not say whether the run ended with them.
    export = run.final_export
    if export and export.last is not False and export.step >= run.last_step:
        is_early = planned_steps is not None and export.step < planned_steps
        return RunOverview(run, "Finished early" if is_early else "Finished", True, facts)
    if run.last_logged:
        facts["Last logged"] = f"{run.last_logged:%Y-%m-%d %H:%M} UTC"
    # Only the run's lock could tell whether it is still running, and to try the lock could make a starting job fail.
    status = "All steps done" if run.last_step == planned_steps else "In progress or stopped"
    return RunOverview(run, status, False, facts)


def result_rows(runs: Sequence[ReportedRun]) -> list[ResultRow]:
    """Return a row for each set of each run's latest evaluation. The rows of one set are together."""
    rows = []
    for name in set_names(runs):
        for run in runs:
            if not run.evaluations or name not in run.evaluations[-1].sets:
                continue
            step, sets = run.evaluations[-1]
            description = f"step {step:,}" if step else "baseline"
            if examples := sets[name].examples:
                description += f", {format_count(examples, 'example')}"
            metrics = {metric_title(metric): _summarize(run, name, metric) for metric in sets[name].metrics}
            rows.append(ResultRow(run, set_title(name), description, metrics))
    return rows


def comparison_notices(runs: Sequence[ReportedRun]) -> list[str]:
    """Warn if the runs' evaluation metrics, which the page puts side by side, were not measured on the same data."""
    digests = {run.record.evaluation.data for run in runs if run.evaluations and run.record and run.record.evaluation}
    if len(digests) <= 1:
        return []
    return ["These runs differ in their evaluation data or its tokens, so their evaluations may not be comparable."]


def _total(run: ReportedRun, metric: str) -> float:
    values = (line.get(metric) for line in run.steps)
    return sum(value for value in values if value and is_number(value) and math.isfinite(value))


def _summarize(run: ReportedRun, set_name: SetName, metric: str) -> MetricSummary:
    values = {
        step: sets[set_name].metrics[metric]
        for step, sets in run.comparable_evaluations
        if set_name in sets and metric in sets[set_name].metrics
    }
    latest = values[run.evaluations[-1].step]
    is_lower_better = IS_LOWER_BETTER.get(metric)

    # As for train.keep_best, the baseline cannot be the best, and in a tie the earlier step is.
    best = None
    trained_steps = [step for step, value in values.items() if step > 0 and math.isfinite(value)]
    if trained_steps and is_lower_better is not None:
        best_step = (min if is_lower_better else max)(trained_steps, key=values.__getitem__)
        best = f"{format_value(metric, values[best_step])} at step {best_step:,}"

    baseline = change = None
    verdict = ""
    if 0 in values and len(values) > 1:
        baseline = format_value(metric, values[0])
        difference = latest - values[0]
        if math.isfinite(difference) and difference != 0:
            size = abs(difference)
            amount = f"{100 * size:.1f} points" if is_percentage(metric) else format_value(metric, size)
            change = f"{'▲' if difference > 0 else '▼'} {amount}"
            if is_lower_better is not None:
                verdict = "better" if (difference < 0) == is_lower_better else "worse"
    return MetricSummary(format_value(metric, latest), baseline, change, verdict, best)
