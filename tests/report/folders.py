"""Writes made-up folders of runs, in the formats that a run writes, and runs the command on them."""

import json

import pytest
import yaml

from tests.support.records import run_record
from tests.support.tiny import write_jsonl
from ulysft.checkpoint.records import ExportRecord, record_text
from ulysft.cli import main


def step_line(step, **changes):
    return {"step": step, "loss": 2 / step, "grad_norm": 1.0, "lr": 1e-4, "tokens": 100, "seconds": 2.0} | changes


def set_results(loss, **changes):
    metrics = {"loss": loss, "token_accuracy": 1 / (1 + loss)}
    return {
        "examples": 4,
        **metrics,
        "by_length": [{"up_to": 2**power, "examples": 2, **metrics} for power in (10, 15)],
        "by_position": [{"up_to": 2**power, "tokens": 9, **metrics} for power in (8, 9, 10)],
        "by_group": {"domain": [{"value": value, "examples": 2, **metrics} for value in ("law", None)]},
    } | changes


def evaluation_line(step, pooled, **sets):
    values = pooled | ({"sets": list(sets)} if sets else {})
    for name, results in sets.items():
        values |= {f"{name}_{key}": value for key, value in results.items()}
    return {"step": step} | {f"eval_{key}": value for key, value in values.items()}


def result(line, **changes):
    return {"source": f"data.jsonl:{line}", "tokens": 50, "part": 0} | changes


def write_run(folder, lines, *, planned_steps=10, settings=None, results=None, **record):
    """`results` become the file of the last evaluation among `lines`."""
    folder.mkdir(parents=True)
    write_jsonl(folder / "metrics.jsonl", lines)
    values = run_record(**record)
    schedule = values.identity.schedule.model_copy(update={"max_steps": planned_steps})
    values = values.model_copy(update={"identity": values.identity.model_copy(update={"schedule": schedule})})
    (folder / "run.json").write_text(record_text(values))
    settings = {"output_dir": str(folder), "task": "sft", "model": {"name": "org/base"}} | (settings or {})
    (folder / "config.resolved.yaml").write_text(yaml.safe_dump(settings))
    evaluated_steps = [line["step"] for line in lines if "eval_loss" in line]
    if evaluated_steps:
        (folder / "eval").mkdir()
        write_jsonl(folder / "eval" / f"step-{evaluated_steps[-1]}.jsonl", results or [result(1, loss=1.0)])
    return folder


def write_final(folder, step, last=True):
    (folder / "final").mkdir(exist_ok=True)
    (folder / "final" / "ulysft.json").write_text(record_text(ExportRecord(ulysft="0", step=step, base="b", last=last)))


def write_needle(folder, name, model, accuracy, kinds=("single",)):
    """`accuracy` is a function of the length and the depth."""
    cells = [
        {"kind": kind, "length": length, "depth": depth, "accuracy": accuracy(length, depth), "questions": 4}
        for kind in kinds
        for length in (32768, 4096)
        for depth in (0, 0.5, 1)
    ]
    (folder / "needle").mkdir(parents=True, exist_ok=True)
    (folder / "needle" / f"{name}.json").write_text(json.dumps({"format": 1, "model": model, "cells": cells}))


def exit_status(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["report", *map(str, arguments)])
    return ended.value.code


def report(output, *arguments):
    assert exit_status(*arguments, "--output", output) == 0
    return output
