"""Works out the settings `classify.problem` and `classify.labels` from a model's head, or from the data's labels."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ulysft.errors import UserError, suggest
from ulysft.tasks.base import ScoreHead

# The confusion matrix of each evaluation has the square of this many entries.
MAX_CLASSES = 1000

_MAX_LISTED_LABELS = 10
_REGRESSION = {"problem": "regression"}
# A comma counts too, so that numbers with a decimal comma are refused, and not taken for the names of classes.
_DECIMAL_NUMBER = re.compile(r"[+-]?(\d*[.,]\d+|\d+(?=e[+-]))(e[+-]?\d+)?", re.IGNORECASE)
_UNNAMED_OUTPUT = re.compile(r"LABEL_\d+")  # Transformers gives such names to the outputs of a head that has none.


def from_model(head: ScoreHead, problem: str, labels: Sequence[str]) -> dict[str, Any]:
    """Return the settings that describe a model's head. The user's `problem` and `labels` must agree with it."""
    new_head_hint = "To train a new head, set model.name to a language model."
    if head.problem_type == "multi_label_classification":
        raise UserError("The model gives each text several labels, but ulysft supports only one.", new_head_hint)
    if len(head.labels) == 1:
        if problem == "classification" or labels:
            raise UserError("The settings ask for classes, but the model's head has a single output.", new_head_hint)
        return _REGRESSION
    if problem == "regression" or head.problem_type == "regression":
        raise UserError(f"A regression has one output, but the model's head has {len(head.labels):,}.", new_head_hint)
    names_the_outputs = len(labels) == len(head.labels) and all(map(_UNNAMED_OUTPUT.fullmatch, head.labels))
    if labels and tuple(labels) != head.labels and not names_the_outputs:
        problem = f"classify.labels is {describe(labels)}, but the model's classes are {describe(head.labels)}."
        raise UserError(problem, f"Remove classify.labels. {new_head_hint}")
    return _classes(labels or head.labels)


def from_data(corpus: Any, problem: str, labels: Sequence[str]) -> dict[str, Any]:
    """Return the settings for the labels of a `Corpus`, and refuse any label that does not fit them."""
    if labels:
        hint = "Correct the label. The classes are those of the model's head, or else of classify.labels."
        _require_known(corpus, labels, "classes", hint)
        return _classes(labels)
    if problem == "regression":
        _require_numbers(corpus, "this run is a regression", "Correct the label.")
        return _REGRESSION
    if corpus.stream is not None or corpus.training is None:
        reason = "Streamed data cannot be searched for its labels" if corpus.stream else "There is no training data"
        hint = "List the classes in classify.labels, or set classify.problem=regression."
        raise UserError(f"{reason}, so it is not known what the model predicts.", hint)

    if problem == "auto":
        decimal = next((label for label in corpus.labels("train") if _DECIMAL_NUMBER.fullmatch(label.name)), None)
        if decimal:
            hint = (
                "Write each label as a number with a decimal point. For classes, set classify.problem=classification."
            )
            _require_numbers(corpus, f"labels such as {decimal.name!r} ask for a regression", hint)
            return _REGRESSION
    train_labels = list(islice(corpus.labels("train"), MAX_CLASSES + 1))
    _refuse_two_spellings(train_labels)
    found = [label.name for label in train_labels]
    if len(found) > MAX_CLASSES:
        hint = "Check data.columns.label. To predict the labels as numbers, set classify.problem=regression."
        raise UserError(f"The training data has more than {MAX_CLASSES:,} different labels.", hint)
    if len(found) < 2:
        problem = f"Every training example has the label {describe(found)}, but a classifier needs two or more classes."
        raise UserError(problem, "Add examples of the other classes, or check data.columns.label.")
    found.sort(key=lambda name: (0, int(name), name) if re.fullmatch(r"-?[0-9]{1,18}", name) else (1, 0, name))
    hint = "Correct the label, add training examples that have it, or list all classes in classify.labels."
    _require_known(corpus, found, "labels of the training data", hint)
    return _classes(found)


def describe(labels: Sequence[str]) -> str:
    listed = ", ".join(repr(label[:60]) for label in labels[:_MAX_LISTED_LABELS])
    return listed if len(labels) <= _MAX_LISTED_LABELS else f"{listed} and {len(labels) - _MAX_LISTED_LABELS:,} more"


def _classes(labels: Sequence[str]) -> dict[str, Any]:
    return {"problem": "classification", "labels": list(labels)}


def _refuse_two_spellings(labels: Sequence[Any]) -> None:
    """Refuse labels such as `Spam` and `spam`, which are more likely one class than two."""
    first_spellings: dict[str, Any] = {}
    for label in labels:
        first = first_spellings.setdefault(unicodedata.normalize("NFKC", label.name).casefold().rstrip("."), label)
        if first is not label:
            problem = f"{label.source}: The label {label.name!a} looks like another spelling of {first.name!a}."
            raise UserError(problem, "Spell both alike. If they are two classes, list all classes in classify.labels.")


def _require_known(corpus: Any, labels: Sequence[str], what: str, hint: str) -> None:
    known = set(labels)
    for split in ("train", "eval"):
        for label in corpus.labels(split):
            if label.name in known:
                continue
            problem = f"{label.source}: The label {describe([label.name])} is not among the {what}: {describe(labels)}."
            if all(map(_UNNAMED_OUTPUT.fullmatch, labels)):
                hint = "Name the model's outputs in their order, as in 'classify.labels=[0,1]'."
            raise UserError(problem + suggest(label.name, labels), hint)


def _require_numbers(corpus: Any, reason: str, hint: str) -> None:
    for split in ("train", "eval"):
        for label in corpus.labels(split, only_non_numeric=True):
            raise UserError(f"{label.source}: The label {describe([label.name])} is not a number, but {reason}.", hint)
