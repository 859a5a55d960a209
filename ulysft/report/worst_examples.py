"""Finds the examples on which a run's latest evaluation did worst.

Results differ between tasks, and a custom task may add any key. So this goes by the keys that a result has.
"""

import math
import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from ulysft.checkpoint.evaluation_files import files_written_by_run
from ulysft.errors import UserError
from ulysft.redaction import redact
from ulysft.report.evaluations import SetName, set_title
from ulysft.report.json_lines import read_json_lines
from ulysft.report.metrics import IS_LOWER_BETTER, format_value, is_number, metric_name, shorten
from ulysft.report.runs import ReportedRun
from ulysft.report.settings import as_text
from ulysft.tasks.base import Result

_MAX_TEXT_CHARACTERS = 600
_CHARACTERS_BEFORE_MISTAKE = 100
_MAX_FACT_CHARACTERS = 160
_MAX_COMPLETIONS = 4
_MAX_PROBABILITIES = 3
_ANSWER_KEYS = (("expected", "predicted"), ("expected_label", "predicted_label"))
# These are shown in a place of their own, and not among an example's facts.
_OTHER_KEYS = {"source", "id", "set", "groups", "completions", *(key for pair in _ANSWER_KEYS for key in pair)}


class Span(NamedTuple):
    text: str
    is_marked: bool = False


class Example(NamedTuple):
    id: str | None
    source: str
    facts: list[tuple[str, str]]
    texts: dict[str, list[Span]]  # By their headings.


class WorstExamples(NamedTuple):
    """The worst examples of one run on one evaluation set."""

    run: ReportedRun
    title: str
    description: str
    examples: list[Example]
    has_predicted_text: bool


def worst_examples(run: ReportedRun, count: int) -> list[WorstExamples]:
    """Return the `count` worst examples of each set in the run's latest evaluation, the worst set first."""
    if not run.evaluations or count == 0:
        return []
    step = run.evaluations[-1].step
    try:
        path = _results_file(run.folder, step)
        worst_by_set = _worst_of_each_set(read_json_lines(path, "tokens", run.notices), count)
    except FileNotFoundError as error:
        run.notices.append(f"{error.filename} is missing, so the report has no examples of this run.")
        return []
    except OSError as error:
        problem = f"Cannot read {error.filename}: {error.strerror}."
        raise UserError(problem, "Make it readable, or pass --examples 0 to leave the examples out.") from None

    lists = []
    for name, results in sorted(worst_by_set.items(), key=lambda item: _badness(item[1][0]), reverse=True):
        is_unnamed_rest = name is None and len(worst_by_set) > 1
        title = "Data without a set name" if is_unnamed_rest else set_title(name)
        description = f"step {step:,}, {_describe_order(results[0])}"
        examples = [_describe(result) for result in results]
        lists.append(WorstExamples(run, title, description, examples, has_predicted_text="predicted" in results[0]))
    return lists


def _results_file(folder: Path, step: int) -> Path:
    """Return the results of a step. The run gave them a numbered name if a file of the user's had the usual one."""
    numbered = files_written_by_run(folder, f"step-{step}-*.jsonl")
    return max(numbered, key=lambda path: path.stat().st_mtime, default=folder / "eval" / f"step-{step}.jsonl")


def _worst_of_each_set(results: Iterable[Result], count: int) -> dict[SetName, list[Result]]:
    """Hold only a few results at a time, since each may have the text of a whole document."""
    worst_by_set: dict[SetName, list[Result]] = {}
    for result in results:
        name = result.get("set")
        worst = worst_by_set.setdefault(None if name is None else as_text(name), [])
        worst.append(result)
        if len(worst) > 2 * count:
            worst[:] = sorted(worst, key=_badness, reverse=True)[:count]
    return {name: sorted(worst, key=_badness, reverse=True)[:count] for name, worst in worst_by_set.items()}


def _ranking_metrics(result: Result) -> list[str]:
    """Return the result's metrics whose direction is known. The loss comes first, and the others break ties."""
    return [metric for metric in IS_LOWER_BETTER if is_number(result.get(metric))]


def _badness(result: Result) -> list[float]:
    values = [result[metric] if IS_LOWER_BETTER[metric] else -result[metric] for metric in _ranking_metrics(result)]
    return [math.inf if math.isnan(value) else value for value in values]


def _describe_order(result: Result) -> str:
    metrics = _ranking_metrics(result)
    if not metrics:
        return "in the order of the file, because the results have no loss"
    return f"{'highest' if IS_LOWER_BETTER[metrics[0]] else 'lowest'} {metric_name(metrics[0])} first"


def _describe(result: Result) -> Example:
    keys = dict.fromkeys([*_ranking_metrics(result), *result])
    facts = [(metric_name(key), _format_fact(key, result[key])) for key in keys if key not in _OTHER_KEYS]
    if isinstance(result.get("groups"), dict):
        facts += [(field, as_text(value)) for field, value in result["groups"].items() if value is not None]
    return Example(
        id=shorten(as_text(result["id"]), _MAX_FACT_CHARACTERS) if "id" in result else None,
        source=shorten(redact(as_text(result.get("source", ""))), _MAX_FACT_CHARACTERS),
        facts=[(name, shorten(text, _MAX_FACT_CHARACTERS)) for name, text in facts],
        texts=_texts(result),
    )


def _format_fact(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if is_number(value):
        return format_value(key, value)
    if isinstance(value, list) and all(map(is_number, value)):
        return ", ".join(f"{number:.4g}" for number in value)
    if key == "probabilities" and isinstance(value, dict) and all(map(is_number, value.values())):
        likeliest = sorted(value, key=value.__getitem__, reverse=True)[:_MAX_PROBABILITIES]
        return ", ".join(f"{label} {value[label]:.1%}" for label in likeliest)
    return as_text(value)


def _texts(result: Result) -> dict[str, list[Span]]:
    texts = {}
    for keys in _ANSWER_KEYS:
        if all(key in result for key in keys):
            expected, predicted = (_format_fact(key, result[key]) for key in keys)
            texts["Expected"], texts["Predicted"] = compare_texts(expected, predicted)
    completions = result.get("completions")
    if isinstance(completions, list):
        for number, completion in enumerate(completions[:_MAX_COMPLETIONS], 1):
            text = shorten(as_text(completion), _MAX_TEXT_CHARACTERS)
            texts[f"Completion {number} of {len(completions)}"] = [Span(text)]
    return texts


def compare_texts(expected: str, predicted: str) -> tuple[list[Span], list[Span]]:
    """Mark the words in which two texts differ. Of long texts, return the part around the first difference."""
    start = 0
    if max(len(expected), len(predicted)) > _MAX_TEXT_CHARACTERS and expected != predicted:
        pairs = enumerate(zip_longest(expected, predicted))
        first_difference = next(index for index, (left, right) in pairs if left != right)
        start = max(0, first_difference - _CHARACTERS_BEFORE_MISTAKE)
    end = start + _MAX_TEXT_CHARACTERS
    expected_words, predicted_words = (re.findall(r"\w+|\W", text[start:end]) for text in (expected, predicted))
    expected_spans, predicted_spans = [], []
    matcher = SequenceMatcher(None, expected_words, predicted_words, autojunk=False)
    for operation, expected_start, expected_end, predicted_start, predicted_end in matcher.get_opcodes():
        expected_spans.append(Span("".join(expected_words[expected_start:expected_end]), operation != "equal"))
        predicted_spans.append(Span("".join(predicted_words[predicted_start:predicted_end]), operation != "equal"))

    def with_ellipses(spans: Sequence[Span], text: str) -> list[Span]:
        before = "… " if start else ""
        after = f" … ({len(text) - end:,} more characters)" if len(text) > end else ""
        return [span for span in (Span(before), *spans, Span(after)) if span.text]

    return with_ellipses(expected_spans, expected), with_ellipses(predicted_spans, predicted)
