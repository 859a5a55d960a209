"""The result file of `ulysft needle`, and the table that the command prints from it."""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from ulysft.config import Config
from ulysft.needle.grid import Grid
from ulysft.needle.scoring import Answer
from ulysft.redaction import public_url
from ulysft.runtime import disk
from ulysft.training import result_files
from ulysft.training.metrics.text import align_columns

FORMAT = 1
_SUBFOLDER = "needle"
_TITLES = {
    "single": "One key (single)",
    "multi": "Many keys with distractors (multi)",
    "chain": "A chain of references (chain)",
}


def choose_file(config: Config, output: Path | None) -> Path:
    """Return `output`, or a new file in `output_dir/needle` that is named after the model."""
    default_paths = (path.with_suffix(".json") for path in result_files.default_paths(config, _SUBFOLDER))
    path = output or next(path for path in default_paths if not path.exists())
    return result_files.choose_results_file(config, path, _SUBFOLDER)


def write_file(path: Path, summary: dict[str, Any]) -> None:
    with disk.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_text(path, json.dumps(summary, indent=1) + "\n")


def summarize(grid: Grid, model_name: str, answers: Sequence[Answer], path: Path) -> dict[str, Any]:
    """Return the content of the result file, for the lengths that have been measured so far."""

    def cell_of(answer: Answer) -> tuple[int, int, float]:
        return grid.kinds.index(answer.document.kind), answer.document.length, answer.question.depth

    answers = sorted(answers, key=lambda answer: (cell_of(answer), answer.document.repeat))
    cells = []
    for _, group in groupby(answers, cell_of):
        cell_answers = list(group)
        accuracy = fmean(answer.correct for answer in cell_answers)
        cells.append(_cell_keys(cell_answers[0]) | {"accuracy": accuracy, "questions": len(cell_answers)})
    return {
        "format": FORMAT,
        "model": model_name,
        "settings": grid._asdict() | {"haystack": grid.haystack and public_url(grid.haystack)},
        "complete": {cell["length"] for cell in cells} == set(grid.lengths),
        "accuracy": fmean(answer.correct for answer in answers),
        "cells": cells,
        "answers": [_describe_answer(answer) for answer in answers],
        "results": str(path),
    }


def _cell_keys(answer: Answer) -> dict[str, Any]:
    return {"kind": answer.document.kind, "length": answer.document.length, "depth": answer.question.depth}


def _describe_answer(answer: Answer) -> dict[str, Any]:
    document, question = answer.document, answer.question
    return _cell_keys(answer) | {
        "repeat": document.repeat,
        "tokens": len(document.shared_ids) + len(question.branch_ids) + len(question.value_ids),
        "actual_depth": round(question.actual_depth, 4),
        "question": question.needle.question,
        "expected": question.needle.value,
        "predicted": answer.predicted,
        "correct": answer.correct,
    }


def format_tables(summary: dict[str, Any]) -> str:
    """Return a table for each kind of needle, with a column for each length and a row for each depth."""
    lengths, depths = summary["settings"]["lengths"], summary["settings"]["depths"]
    accuracies = {(cell["kind"], cell["length"], cell["depth"]): cell["accuracy"] for cell in summary["cells"]}
    lines = []
    for kind in summary["settings"]["kinds"]:
        rows = [["depth \\ tokens", *(f"{length:,}" for length in lengths)]]
        for depth in depths:
            rows.append([f"{100 * depth:.3g}%", *(f"{accuracies[kind, length, depth]:.0%}" for length in lengths)])
        means = [fmean(accuracies[kind, length, depth] for depth in depths) for length in lengths]
        rows.append(["all", *(f"{mean:.0%}" for mean in means)])
        lines += [f"{_TITLES[kind]}: {fmean(means):.1%} of the answers are right", ""]
        lines += align_columns(rows)
        lines.append("")
    return "\n".join([*lines, f"The cells and every answer are in {summary['results']}."])
