"""Classification and regression: a linear head reads each example at its last token, and predicts its label."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import StatisticsError, correlation, fmean
from typing import Any, ClassVar

from ulysft.batch import MicroBatch, StepInfo
from ulysft.errors import UserError
from ulysft.tasks import labels as label_settings
from ulysft.tasks.base import (
    LABEL,
    LABEL_NUMBER,
    Head,
    Result,
    ScoreHead,
    TargetOutputs,
    Task,
    hash_label,
    last_targets,
)
from ulysft.units import format_count


@dataclass(frozen=True)
class Classify(Task):
    """The task while its labels are not known. `Classification` or `Regression` replaces it once they are.

    Its loss is that of a classifier, so that a run can be planned without its data.
    """

    problem: str = "auto"
    labels: tuple[str, ...] = ()  # The classes, in the order of the head's outputs. Empty while they are not known.
    # A stream cannot be searched for its labels in advance, so each record is checked as it is read.
    checks_each_record: bool = False

    title = "classification"
    record_formats = "texts"
    columns = (LABEL, LABEL_NUMBER)
    head = "score"
    adds_eos = False  # The text-classification pipeline of Transformers adds none.
    learns_to_stop = False
    settings_section = "classify"
    eval_metrics: ClassVar = {"accuracy": "max", "macro_f1": "max", "mean_absolute_error": "min", "correlation": "max"}

    @classmethod
    def from_config(cls, config: Any) -> "Classify":
        settings = config.classify
        labels = tuple(settings.labels or ())
        task_class = Regression if settings.problem == "regression" else Classification if labels else Classify
        return task_class(settings.problem, labels, config.data.streaming)

    def check_settings(self, config: Any) -> None:
        if self.problem == "regression" and self.labels:
            problem = "classify.labels lists classes, but classify.problem is regression."
            raise UserError(problem, "Remove one of the two settings.")

    def settings_for_identity(self, config: Any) -> dict[str, dict[str, Any]]:
        """Also record which fields held the labels, so that `ulysft score` can keep them out of the model's input."""
        columns_of_sources = (config.data.for_source(source).columns for source in config.data.sources("train"))
        label_fields = sorted({columns.get(LABEL.name, LABEL.name) for columns in columns_of_sources})
        return {"classify": super().settings_for_identity(config)["classify"] | {"label_fields": label_fields}}

    def settings_from_model(self, head: ScoreHead | None) -> dict[str, dict[str, Any]]:
        return {"classify": label_settings.from_model(head, self.problem, self.labels)} if head and head.labels else {}

    def settings_from_data(self, corpus: Any) -> dict[str, dict[str, Any]]:
        return {"classify": label_settings.from_data(corpus, self.problem, self.labels)}

    def cache_key_settings(self) -> list[Any]:
        return [self.problem, self.labels] if self.checks_each_record else []

    def head_config(self) -> dict[str, Any]:
        labels = self.labels or ("0", "1")
        return {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
            "problem_type": "single_label_classification",
        }

    def denominator(self, step: StepInfo) -> int:
        return step.examples

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        log_probs = head.by_example_token(head.gather(head.logits())).log_softmax(-1)
        hashes = head.columns[LABEL.name]
        class_hashes = hashes.new_tensor([hash_label(label) for label in self.head_config()["label2id"]])
        return head.share(-log_probs.where(hashes[:, None] == class_hashes, 0).sum())

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f": {tokens:,} tokens"

    def mock_record(self, ids: Any, answer_tokens: int) -> dict[str, Any]:
        number = int(ids[0]) % 2
        return {"input_ids": ids, "label": self.labels[number] if self.labels else number}


class Classification(Classify):
    """The cross-entropy of each example's class."""

    eval_metrics: ClassVar = {"accuracy": "max", "macro_f1": "max"}
    step_metrics = ("accuracy",)

    @cached_property
    def _label_by_hash(self) -> dict[float, str]:
        return {hash_label(label): label for label in self.labels}

    def check_record(self, values: Mapping[str, Any]) -> None:
        if self.checks_each_record and values[LABEL.name] not in self._label_by_hash:
            problem = f"The record's label is not one of the classes {label_settings.describe(self.labels)}."
            raise UserError(problem, "Correct the label, or add it to classify.labels.")

    def predict(self, logits: Sequence[float]) -> Result:
        """Return the most likely `label`, and the `probabilities` of all."""
        probabilities = dict(zip(self.labels, map(math.exp, _log_softmax(logits)), strict=True))
        return {"label": max(self.labels, key=probabilities.__getitem__), "probabilities": probabilities}

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        hashes = batch["columns"][LABEL.name].tolist()
        for example, target, label_hash in zip(batch["examples"], last_targets(batch), hashes, strict=True):
            logits, expected = outputs["logits"][target], self._label_by_hash[label_hash]
            prediction = self.predict(logits)
            yield example._asdict() | {
                "loss": -_log_softmax(logits)[self.labels.index(expected)],
                "expected_label": expected,
                "predicted_label": prediction["label"],
                "correct": prediction["label"] == expected,
                "probabilities": prediction["probabilities"],
            }

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        # A class's F1 is twice its correct predictions, over how often it is expected plus how often it is predicted.
        mentions = dict.fromkeys(self.labels, 0)
        hits = dict.fromkeys(self.labels, 0)
        for result in results:
            mentions[result["expected_label"]] += 1
            mentions[result["predicted_label"]] += 1
            hits[result["expected_label"]] += result["correct"]
        return {
            "loss": fmean(result["loss"] for result in results),
            "accuracy": fmean(result["correct"] for result in results),
            "macro_f1": fmean(2 * hits[label] / count for label, count in mentions.items() if count),
        }

    def tabulate(self, results: Sequence[Result]) -> dict[str, Any]:
        indexes = {label: index for index, label in enumerate(self.labels)}
        counts = [[0] * len(self.labels) for _ in self.labels]
        for result in results:
            counts[indexes[result["expected_label"]]][indexes[result["predicted_label"]]] += 1
        return {"confusion_matrix": {"labels": list(self.labels), "counts": counts}}

    def inspected_values(self, columns: Mapping[str, list[float]]) -> dict[str, str | float | list[float]]:
        return {"label": self._label_by_hash[columns[LABEL.name][0]]}

    def describe_settings(self) -> list[str]:
        classes = format_count(len(self.labels), "class", "classes")
        return [f"Labels: {classes}: {label_settings.describe(self.labels)}"]


class Regression(Classify):
    """The squared error of each example's number."""

    title = "regression"
    eval_metrics: ClassVar = {"mean_absolute_error": "min", "correlation": "max"}

    def check_record(self, values: Mapping[str, Any]) -> None:
        if self.checks_each_record and math.isnan(values[LABEL_NUMBER.name]):
            raise UserError("The record's label is not a number, but this run is a regression.", "Correct the label.")

    def head_config(self) -> dict[str, Any]:
        return {"num_labels": 1, "problem_type": "regression"}

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        predictions = head.by_example_token(head.gather(head.logits()))[:, 0]
        return head.share((predictions - head.columns[LABEL_NUMBER.name]).square().sum())

    def predict(self, logits: Sequence[float]) -> Result:
        return {"label": logits[0]}

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        numbers = batch["columns"][LABEL_NUMBER.name].tolist()
        for example, target, expected in zip(batch["examples"], last_targets(batch), numbers, strict=True):
            (predicted,) = outputs["logits"][target]
            loss = (predicted - expected) * (predicted - expected)
            yield example._asdict() | {"loss": loss, "expected_label": expected, "predicted_label": predicted}

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        expected = [result["expected_label"] for result in results]
        predicted = [result["predicted_label"] for result in results]
        metrics = {
            "loss": fmean(result["loss"] for result in results),
            "mean_absolute_error": fmean(
                abs(first - second) for first, second in zip(expected, predicted, strict=True)
            ),
            "correlation": 0.0,
        }
        with suppress(StatisticsError):  # It is not defined for a single example, or if either side is constant.
            metrics["correlation"] = correlation(expected, predicted)
        return metrics

    def inspected_values(self, columns: Mapping[str, list[float]]) -> dict[str, str | float | list[float]]:
        return {"label": columns[LABEL_NUMBER.name][0]}

    def describe_settings(self) -> list[str]:
        return ["Labels: numbers, so this is a regression with the mean squared error as its loss"]


def _log_softmax(logits: Sequence[float]) -> list[float]:
    highest = max(logits)
    log_sum = highest + math.log(sum(math.exp(logit - highest) for logit in logits))
    return [logit - log_sum for logit in logits]
