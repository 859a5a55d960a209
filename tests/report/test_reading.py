"""What a report makes of a run's files. No browser is needed for this."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.report.folders import (
    evaluation_line,
    result,
    set_results,
    step_line,
    write_final,
    write_needle,
    write_run,
)
from tests.support.tiny import write_jsonl
from ulysft.checkpoint.evaluation_files import write_step_results
from ulysft.report import breakdowns, curves, heat_maps
from ulysft.report.evaluations import parse_evaluation
from ulysft.report.runs import read_runs
from ulysft.report.settings import compare_settings
from ulysft.report.summary import comparison_notices, overview, result_rows
from ulysft.report.worst_examples import compare_texts, worst_examples

RELEASES = Path(__file__).parents[1] / "release"


def read(folder):
    (run,) = read_runs([folder])
    return run


def evaluated(folder, losses, **changes):
    lines = [evaluation_line(step, set_results(loss)) for step, loss in losses.items()]
    return read(write_run(folder, lines, **changes))


def test_sets_whose_names_are_prefixes_of_other_keys_keep_their_own_metrics():
    sets = {"long": set_results(2.0), "long_2": set_results(3.0), "token": set_results(4.0)}
    evaluation = parse_evaluation(evaluation_line(5, set_results(1.0), **sets))
    assert {name: results.metrics for name, results in evaluation.sets.items()} == {
        name: {"loss": loss, "token_accuracy": 1 / (1 + loss)}
        for name, loss in [(None, 1.0), ("long", 2.0), ("long_2", 3.0), ("token", 4.0)]
    }
    assert evaluation.sets["long_2"].by_position[0].metrics["loss"] == 3.0


def test_the_summary_compares_the_latest_with_the_baseline_and_finds_the_best_after_it(tmp_path):
    (row,) = result_rows([evaluated(tmp_path / "run", {0: 0.25, 2: math.nan, 4: 1.0, 6: 1.0, 8: 3.0})])
    assert row.metrics["Loss"] == ("3.0000", "0.2500", "▲ 2.7500", "worse", "1.0000 at step 4")
    assert row.metrics["Token accuracy"] == ("25.0%", "80.0%", "▼ 55.0 points", "worse", "50.0% at step 4")


def test_a_custom_metric_is_neither_better_nor_worse(tmp_path):
    lines = [evaluation_line(step, set_results(1.0, mine=value)) for step, value in [(0, 1.0), (1, 3.0)]]
    (row,) = result_rows([read(write_run(tmp_path / "run", lines))])
    assert row.metrics["Mine"] == ("3.0000", "1.0000", "▲ 2.0000", "", None)


def test_evaluations_of_earlier_data_are_neither_the_baseline_nor_the_best(tmp_path):
    run = evaluated(tmp_path / "run", {0: 5.0, 2: 0.1, 4: 2.0, 6: 3.0}, evaluation={"data": "new", "since": 3})
    assert result_rows([run])[0].metrics["Loss"] == ("3.0000", None, None, "", "2.0000 at step 4")
    assert [evaluation.step for evaluation in run.baseline_and_latest] == [6]
    assert "changed after step 2" in run.notices[0]


def test_runs_that_were_evaluated_on_different_data_get_a_notice(tmp_path):
    a, b, c = (
        evaluated(tmp_path / name, {1: 1.0}, evaluation={"data": data, "since": 0})
        for name, data in zip("abc", "xxy", strict=True)
    )
    assert comparison_notices([a, b]) == [] and len(comparison_notices([a, b, c])) == 1


@pytest.mark.parametrize(
    ("steps_done", "export", "status"),
    [
        (0, None, "In progress or stopped"),
        (4, None, "In progress or stopped"),
        (10, None, "All steps done"),
        (10, (10, True), "Finished"),
        (4, (4, True), "Finished early"),
        (4, (4, False), "In progress or stopped"),  # The run is being extended.
        (6, (4, None), "In progress or stopped"),
    ],
)
def test_the_status(tmp_path, steps_done, export, status):
    folder = write_run(tmp_path / "run", [step_line(step + 1) for step in range(steps_done)])
    if export:
        write_final(folder, *export)
    summary = overview(read(folder))
    assert (summary.status, summary.facts["Steps"]) == (status, f"{steps_done} of 10")


def test_a_half_written_last_line_is_normal_but_a_damaged_line_gets_a_notice(tmp_path):
    folder = write_run(tmp_path / "run", [step_line(1), step_line(2)])
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 3, "lo')
    assert (read(folder).last_step, read(folder).notices) == (2, [])
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(b'\xff\n[1]\n{"step": 4, "loss": 1}\n{"step": 4, "eval_loss": 1, "eval_by_length": 7}\n')
    run = read(folder)
    assert ([line["step"] for line in run.steps], run.evaluations) == ([1, 2, 4], [])
    assert "2 damaged lines" in run.notices[0] and "line 3" in run.notices[0] and "step 4" in run.notices[1]


@pytest.mark.parametrize("name", ["run.json", "config.resolved.yaml", "needle/final.json", "final/ulysft.json"])
def test_a_damaged_file_costs_only_its_own_part(tmp_path, name):
    folder = write_run(tmp_path / "run", [step_line(1)])
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text('{"format": [')
    run = read(folder)
    assert run.last_step == 1 and [str(folder / name) in notice for notice in run.notices] == [True]


def test_runs_with_the_same_folder_name_are_told_apart_and_a_repeated_one_is_read_once(tmp_path):
    folders = [write_run(tmp_path / path, []) for path in ("a/x/run", "b/x/run", "b/y/run", "b/other")]
    runs = read_runs([*folders, tmp_path / "a/../b/other"])
    assert [run.name for run in runs] == ["a/x/run", "b/x/run", "y/run", "other"]


def test_each_of_many_runs_has_its_own_color(tmp_path):
    assert len({run.color for run in read_runs([write_run(tmp_path / str(n), []) for n in range(20)])}) == 20


def test_the_settings_that_differ(tmp_path):
    settings = [{"train": {"lr": 0.1, "seed": 0, "new": None}}, {"train": {"lr": 0.2, "seed": 0}}]
    runs = read_runs([write_run(tmp_path / str(n), [], settings=values) for n, values in enumerate(settings)])
    differing = {row.key: row.values for row in compare_settings([run.settings for run in runs]) if row.differs}
    assert differing == {"train.lr": ["0.1", "0.2"], "train.new": ["null", None]}


@pytest.mark.parametrize("metrics_file", sorted(RELEASES.rglob("metrics.jsonl")), ids=lambda path: path.parent.name)
def test_the_runs_of_earlier_releases_are_read(metrics_file):
    lines = [json.loads(line) for line in metrics_file.read_text().splitlines()]
    run = read(metrics_file.parent)
    assert run.notices == [] and {"Model", "Task"} <= overview(run).facts.keys()
    assert curves.training_curves([run])[0].charts[0].traces[0]["y"] == pytest.approx(
        [line["loss"] for line in lines if "loss" in line]
    )
    assert [sets[None].metrics["loss"] for _, sets in run.evaluations] == [
        line["eval_loss"] for line in lines if "eval_loss" in line
    ]


def test_thinning_keeps_both_ends_and_every_spike_even_beside_a_nan():
    values = np.random.default_rng(0).normal(size=100_003)
    spikes = {1: 50, 777: -50, 41_234: 60, 100_001: 70}
    values[list(spikes)] = list(spikes.values())
    values[41_233] = np.nan
    kept, intervals = curves.thin(values)
    assert len(kept) <= curves.MAX_POINTS + 2 and {0, *spikes, 100_002} <= set(kept)
    assert np.array_equal(np.concatenate(intervals), np.arange(len(values)))


def test_buckets_that_only_one_run_has_stay_in_their_place(tmp_path):
    def run(name, losses):
        by_length = [{"up_to": limit, "examples": 1, "loss": loss} for limit, loss in losses.items()]
        return write_run(tmp_path / name, [evaluation_line(1, set_results(1.0, by_length=by_length))])

    runs = read_runs([run("a", {4096: 1.0, 2**20: 2.0}), run("b", {512: 3.0, 4096: math.nan})])
    (chart,) = breakdowns.breakdown_charts(runs)[0].charts
    assert chart.layout["xaxis"]["ticktext"] == ["≤512", "≤4Ki", "≤1Mi"]
    assert [trace["y"] for trace in chart.traces] == [[None, 1.0, 2.0], [3.0, None, None]]
    assert chart.note.startswith("1 value is NaN")


def test_of_very_many_groups_and_labels_the_important_ones_are_shown(tmp_path):
    groups = [{"value": str(size), "examples": size, "loss": 1.0} for size in range(1, 301)]
    counts = np.eye(300, dtype=int)
    counts[250, 280] = 3
    matrix = {"labels": [str(label) for label in range(300)], "counts": counts.tolist()}
    results = set_results(1.0, by_group={"id": groups}, confusion_matrix=matrix)
    runs = [read(write_run(tmp_path / "run", [evaluation_line(1, results)]))]

    by_id = breakdowns.breakdown_charts(runs)[-1]
    assert by_id.charts[0].layout["yaxis"]["ticktext"] == [str(size) for size in range(281, 301)]
    assert "20 largest of 300" in by_id.note
    (chart,) = heat_maps.confusion_matrices(runs)[0].charts
    assert chart.layout["yaxis"]["ticktext"][-2:] == ["250", "280"] and "20 of 300" in chart.note
    assert [row[-2:] for row in chart.traces[0]["z"][-2:]] == [[0.25, 0.75], [0, 1]]


def test_needle_grids_stand_side_by_side_with_the_starting_model_first(tmp_path):
    folder = write_run(tmp_path / "run", [])
    for name, model in [("final", "f"), ("checkpoint-step-12", "c"), ("checkpoint-step-8", "c"), ("z", "org/base")]:
        write_needle(folder, name, model, lambda length, depth: depth if length == 4096 else 0, ("single", "chain"))
    (folder / "needle" / "later.json").write_text('{"format": 2}')
    (folder / "needle" / "stopped.json").write_text('{"format": 1, "model": "m", "cells": [], "complete": false}')
    run = read(folder)
    single, chain = heat_maps.needle_grids([run])
    titles = ["z", "checkpoint-step-8", "checkpoint-step-12", "final"]
    assert [chart.title for chart in single.charts] == [chart.title for chart in chain.charts] == titles
    assert single.charts[0].traces[0]["z"] == [[0, 0], [0.5, 0], [1, 0]]
    assert single.charts[0].note == "org/base answers 25.0% of 24 questions."
    newer_format, incomplete = run.notices
    assert "Upgrade ulysft" in newer_format and "stopped.json lacks some lengths" in incomplete


def worst_lines(run, count):
    lists = worst_examples(run, count)
    return {worst.title: [int(example.source.split(":")[1]) for example in worst.examples] for worst in lists}


@pytest.mark.parametrize(
    ("key", "lines", "order"),
    [
        ("loss", [3, 2, 4], "highest loss"),
        ("cross_entropy", [3, 2, 4], "highest cross-entropy"),
        ("clip_fraction", [3, 2, 4], "highest clip fraction"),
        ("reward", [3, 8, 1], "lowest reward"),
        ("mine", [1, 2, 3], "order of the file"),
    ],
)
def test_examples_are_ranked_by_the_metric_that_the_results_have(tmp_path, key, lines, order):
    values = [0.1, 0.9, math.nan, 0.8, 0.2, 0.3, 0.4, 0.0]
    run = evaluated(tmp_path / "run", {1: 1.0}, results=[result(n, **{key: x}) for n, x in enumerate(values, 1)])
    assert worst_lines(run, 3) == {"All evaluation data": lines}
    assert order in worst_examples(run, 3)[0].description


def test_each_set_has_its_own_worst_examples(tmp_path):
    results = [result(1, loss=9, set="long"), result(2, loss=8, set="long"), result(3, loss=1, set="short")]
    run = evaluated(tmp_path / "run", {1: 1.0}, results=[*results, result(4, loss=0)])
    assert worst_lines(run, 1) == {"Set “long”": [1], "Set “short”": [3], "Data without a set name": [4]}


def test_the_examples_come_from_the_file_of_the_run_and_not_from_a_users_file_of_its_usual_name(tmp_path):
    run = evaluated(tmp_path / "run", {1: 1.0})
    write_jsonl(run.folder / "eval" / "step-1.jsonl", [result(99, loss=1.0)])
    write_step_results(run.folder, 1, [result(7, loss=1.0)])
    assert worst_lines(run, 5) == {"All evaluation data": [7]}
    shutil.rmtree(run.folder / "eval")
    assert worst_lines(run, 5) == {} and "step-1.jsonl is missing" in run.notices[0]


def test_long_texts_are_shown_around_their_first_difference():
    expected, predicted = compare_texts(*("same " * 50_000 + word + " tail" * 50_000 for word in ("right", "wrong")))
    assert [span.text for span in (*expected, *predicted) if span.is_marked] == ["right", "wrong"]
    shown = "".join(span.text for span in expected)
    assert len(shown) < 700 and shown.startswith("… same") and shown.endswith("more characters)")
