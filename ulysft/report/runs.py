"""Reads what a report shows from the folders of runs.

A file that is damaged costs only its own part of the page, and the run gets a notice that says so.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ulysft.checkpoint.metrics_file import METRICS_FILE, Metrics, is_evaluation
from ulysft.checkpoint.records import ExportRecord, RunRecord, read_record
from ulysft.errors import UserError, suggest_path
from ulysft.pretrained.adapter import EXPORT_RECORD_FILE
from ulysft.report.evaluations import Evaluation, SetName, parse_evaluation
from ulysft.report.json_lines import read_json_lines
from ulysft.report.needle_files import NeedleResults, read_needle_results
from ulysft.report.settings import read_settings
from ulysft.runtime.checksummed_json import Damaged

_Record = TypeVar("_Record", RunRecord, ExportRecord)

_RUN_RECORD_FILE = "run.json"
_COLORS = ("#2563eb", "#ea580c", "#0d9488", "#9333ea", "#db2777", "#65a30d", "#a16207", "#475569")
_GOLDEN_ANGLE = 137.5  # Hues that are this far apart stay distinct for the longest.


@dataclass(frozen=True)
class ReportedRun:
    """One run, as its folder was when the report read it."""

    folder: Path
    name: str  # No other run of the report has this name.
    index: int  # Its place among the runs of the report.
    settings: dict[str, Any]
    record: RunRecord | None
    final_export: ExportRecord | None
    steps: list[Metrics]
    evaluations: list[Evaluation]
    last_logged: datetime | None
    needle_results: list[NeedleResults]
    notices: list[str]  # What the reader must know about this run's files.

    @property
    def color(self) -> str:
        if self.index < len(_COLORS):
            return _COLORS[self.index]
        return f"hsl({self.index * _GOLDEN_ANGLE % 360:.0f}, 65%, 45%)"

    @property
    def last_step(self) -> int:
        return self.steps[-1]["step"] if self.steps else 0

    @property
    def evaluation_data_since(self) -> int:
        """The first step that was evaluated on today's evaluation data."""
        data = self.record.evaluation if self.record else None
        return max(entry.since for entry in (data, *data.sets.values())) if data else 0

    @property
    def comparable_evaluations(self) -> list[Evaluation]:
        """The latest evaluation, and the earlier ones that are known to have used the same data."""
        since = self.evaluation_data_since
        return [evaluation for evaluation in self.evaluations if evaluation.step >= since] or self.evaluations[-1:]

    @property
    def baseline_and_latest(self) -> list[Evaluation]:
        """The evaluation at step 0 and the latest one, as far as they exist and can be compared."""
        comparable = self.comparable_evaluations
        return [evaluation for evaluation in comparable[:-1] if evaluation.step == 0] + comparable[-1:]


def read_runs(folders: Sequence[Path]) -> list[ReportedRun]:
    """Read each folder. One that is given twice is read once."""
    distinct_folders = list({os.path.realpath(folder): folder for folder in folders}.values())
    try:
        for folder in distinct_folders:
            _require_run(folder)
        names = _distinct_names(distinct_folders)
        return [_read_run(folder, names[index], index) for index, folder in enumerate(distinct_folders)]
    except OSError as error:
        problem = f"Cannot read {error.filename}: {error.strerror}."
        raise UserError(problem, "Make it readable, and run the command again.") from None


def set_names(runs: Sequence[ReportedRun]) -> list[SetName]:
    """Return the evaluation sets of all runs. The pooled data comes first."""
    return list(dict.fromkeys(name for run in runs for evaluation in run.evaluations for name in evaluation.sets))


def _is_run(folder: Path) -> bool:
    has_training_files = (folder / METRICS_FILE).is_file() or (folder / _RUN_RECORD_FILE).is_file()
    return has_training_files or any(folder.glob("needle/*.json"))


def _require_run(folder: Path) -> None:
    hint = "Pass the output_dir of `ulysft train` or of `ulysft needle`."
    if not folder.exists():
        raise UserError(f"{folder} does not exist.{suggest_path(folder)}", hint)
    if _is_run(folder):
        return
    enclosing_run = next(filter(_is_run, folder.parents), None)
    if enclosing_run:
        hint = f"Pass the run's own folder, {enclosing_run}."
    elif folder.is_dir() and any(folder.glob(f"*/{METRICS_FILE}")):
        hint = f"To compare the runs in it, pass {folder}/*/."
    raise UserError(f"{folder} is not the folder of a run: it has no {METRICS_FILE} and no needle results.", hint)


def _distinct_names(folders: Sequence[Path]) -> list[str]:
    """Name each folder by the shortest ending of its path that no other folder has."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    names = []
    for parts in paths:
        length = 1
        while any(other != parts and other[-length:] == parts[-length:] for other in paths):
            length += 1
        names.append(str(Path(*parts[-length:])))
    return names


def _read_run(folder: Path, name: str, index: int) -> ReportedRun:
    notices: list[str] = []
    # The export is read before the metrics, so that a run that finishes meanwhile cannot lack its last steps.
    final_export = _read_record(folder / "final" / EXPORT_RECORD_FILE, ExportRecord, notices)
    metrics_path = folder / METRICS_FILE
    has_metrics = metrics_path.is_file()
    lines = list(read_json_lines(metrics_path, "step", notices)) if has_metrics else []
    lines.sort(key=lambda line: line["step"])
    evaluations = []
    for line in filter(is_evaluation, lines):
        try:
            evaluations.append(parse_evaluation(line))
        except ValidationError:
            notices.append(f"The report leaves out the damaged evaluation of step {line['step']:,} in {metrics_path}.")
    settings = read_settings(folder, notices)
    run = ReportedRun(
        folder=folder,
        name=name,
        index=index,
        settings=settings,
        record=_read_record(folder / _RUN_RECORD_FILE, RunRecord, notices),
        final_export=final_export,
        steps=[line for line in lines if not is_evaluation(line)],
        evaluations=evaluations,
        last_logged=datetime.fromtimestamp(metrics_path.stat().st_mtime, UTC) if has_metrics else None,
        needle_results=read_needle_results(folder, settings.get("model.name"), notices),
        notices=notices,
    )
    if evaluations and evaluations[0].step < run.evaluation_data_since:
        notices.append(
            f"The evaluation data of {name} changed after step {run.evaluation_data_since - 1:,}. The curves show all "
            "evaluations, but the earlier ones count neither as the baseline nor as the best."
        )
    return run


def _read_record(path: Path, kind: type[_Record], notices: list[str]) -> _Record | None:
    try:
        return read_record(path, kind)
    except FileNotFoundError:
        return None
    except Damaged:
        notices.append(f"{path} is damaged, so the run's progress may be shown incompletely.")
        return None
