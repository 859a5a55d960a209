"""Puts the page together from page.html, page.css, page.js and plotly.js, and writes it."""

import base64
import hashlib
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
from plotly.offline import get_plotlyjs

from ulysft import __version__
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.report.breakdowns import breakdown_charts
from ulysft.report.charts import ChartGroup
from ulysft.report.curves import evaluation_curves, training_curves
from ulysft.report.heat_maps import confusion_matrices, needle_grids
from ulysft.report.runs import ReportedRun, read_runs
from ulysft.report.settings import compare_settings
from ulysft.report.summary import comparison_notices, overview, result_rows
from ulysft.report.worst_examples import worst_examples
from ulysft.runtime import disk

# Every report begins with this, and only a file that does may be replaced.
_BEGINNING = "<!DOCTYPE html><!-- Written by `ulysft report`, which may replace this file. -->"


class Section(NamedTuple):
    anchor: str
    title: str
    introduction: str
    groups: list[ChartGroup]


def write_report(folders: Sequence[Path], output: Path, examples: int) -> None:
    """Write the page about the runs in `folders`, with the given number of worst examples for each evaluation set."""
    _require_replaceable(output)
    page = _render(read_runs(folders), examples)
    target = Path(os.path.realpath(output))  # A symbolic link stays one.
    with disk.writing(output):
        target.parent.mkdir(parents=True, exist_ok=True)
        # Text from JSON or from a file's name need not be valid Unicode.
        disk.write_text(target, page.encode(errors="backslashreplace").decode())


def _require_replaceable(output: Path) -> None:
    if not os.path.exists(output):
        return
    if output.is_dir():
        raise UserError(f"{output} is a folder.", f"Pass a file to --output, such as {output / 'report.html'}.")
    if output.is_file():
        with disk.writing(output), output.open("rb") as file:
            if file.read(len(_BEGINNING)) == _BEGINNING.encode():
                return
    raise UserError(f"{output} already exists, and is not a report.", "Pass a different path to --output.")


def _chart_sections(runs: Sequence[ReportedRun]) -> list[Section]:
    sections = [
        Section("training", "Training", "", training_curves(runs)),
        Section("evaluation", "Evaluation", "", evaluation_curves(runs)),
        Section(
            "needle",
            "Needle retrieval",
            "Each cell is the share of questions that a model answers exactly. Depth 0% is the start of the document.",
            needle_grids(runs),
        ),
        Section(
            "breakdowns",
            "Breakdowns",
            "Dotted lines and pale bars are baselines. A range such as \u2264128 covers 65 to 128 tokens. "
            "Hover over a value to see its sample size.",
            breakdown_charts(runs),
        ),
        Section(
            "confusion",
            "Confusion matrix",
            "A cell's color is its share of the examples in its row.",
            confusion_matrices(runs),
        ),
    ]
    return [section for section in sections if section.groups]


def _render(runs: Sequence[ReportedRun], examples: int) -> str:
    example_lists = [example_list for run in runs for example_list in worst_examples(run, examples)]
    notices = [notice for run in runs for notice in run.notices] + comparison_notices(runs)
    for notice in notices:
        logger.warning(notice)
    runs_with_settings = [run for run in runs if run.settings]
    rows = result_rows(runs)
    scripts = [get_plotlyjs(), _read_asset("page.js")]

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return _BEGINNING + environment.from_string(_read_asset("page.html")).render(
        runs=runs,
        overviews=[overview(run) for run in runs],
        notices=notices,
        result_rows=rows,
        result_metrics=list(dict.fromkeys(title for row in rows for title in row.metrics)),
        sections=_chart_sections(runs),
        example_lists=example_lists,
        runs_with_settings=runs_with_settings,
        setting_rows=compare_settings([run.settings for run in runs_with_settings]),
        version=__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        style=_read_asset("page.css"),
        scripts=scripts,
        content_security_policy=_content_security_policy(scripts),
    )


def _content_security_policy(scripts: Sequence[str]) -> str:
    """Let the browser run only these scripts, and load nothing. Plotly needs inline styles and `data:` images."""
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed_scripts = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src {allowed_scripts}; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )


def _read_asset(name: str) -> str:
    return resources.files("ulysft.report").joinpath(name).read_text(encoding="utf-8")
