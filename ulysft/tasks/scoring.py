"""The tasks under which `ulysft score` runs a model. They need no labels, and their losses are never used."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ulysft.batch import MicroBatch
from ulysft.tasks.base import Head, Result, TargetOutputs, Task, count_by_example, last_targets, sum_by_example
from ulysft.tasks.classify import Classification, Regression

# Data that is scored often has these fields from an earlier stage, which the model is not meant to see.
_FIELDS_OF_EARLIER_STAGES = ("group", "reward", "advantage", "logprobs", "score", "label")


@dataclass(frozen=True)
class Scoring(Task):
    """Reads the records as `training_task` does, so that the model gets the tokens that it was trained on."""

    training_task: Task
    keeps_records: bool = False

    learns_to_stop = False
    # The key of a record's result by which `--best` compares records, if any can.
    ranking_key: ClassVar[str | None] = None

    @property
    def ignored_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        own_fields = (*self.training_task.ignored_fields, *(column.name for column in self.training_task.columns))
        return (*_FIELDS_OF_EARLIER_STAGES, *own_fields)

    @abstractmethod
    def record_result(self, results: Sequence[Result]) -> Result:
        """Return the scores of a record, given the `results` of all of its examples in their order."""


class LogProbabilities(Scoring):
    """A language model's log-probability of the supervised tokens."""

    learns_from_bad_answers = True  # An answer that is empty, or labeled as bad, has a probability too.

    @property
    def record_formats(self) -> str:  # type: ignore[override]
        return "answers" if self.training_task.samples_rollouts else self.training_task.record_formats

    @property
    def paired(self) -> bool:  # type: ignore[override]
        return self.training_task.paired

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        return head.cross_entropy()

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        sums = zip(batch["examples"], sum_by_example(batch, outputs["losses"]), count_by_example(batch), strict=True)
        for example, loss, tokens in sums:
            yield example._asdict() | {"log_prob": -loss, "supervised_tokens": tokens}

    def record_result(self, results: Sequence[Result]) -> Result:
        log_probs = [result["log_prob"] for result in results]
        if self.paired:
            return _chosen_and_rejected("log_prob", log_probs)
        total = {
            "log_prob": sum(log_probs),
            "supervised_tokens": sum(result["supervised_tokens"] for result in results),
        }
        return total | {"log_probs": log_probs} if len(results) > 1 else total


class HeadOutputs(Scoring):
    """The output of a score head at each example's last token."""

    head = "score"

    @property
    def adds_eos(self) -> bool:  # type: ignore[override]
        return self.training_task.adds_eos

    def head_config(self) -> dict[str, Any]:
        return self.training_task.head_config()

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        return head.share(head.gather(head.logits()).sum())

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        for example, target in zip(batch["examples"], last_targets(batch), strict=True):
            yield example._asdict() | {"logits": outputs["logits"][target]}


class Rewards(HeadOutputs):
    record_formats = "scored answers"
    ranking_key = "score"

    def record_result(self, results: Sequence[Result]) -> Result:
        scores = [result["logits"][0] for result in results]
        return {"score": scores[0]} if len(scores) == 1 else _chosen_and_rejected("score", scores)


class Predictions(HeadOutputs):
    training_task: Classification | Regression
    record_formats = "texts"

    @property
    def ranking_key(self) -> str | None:  # type: ignore[override]
        return "label" if isinstance(self.training_task, Regression) else None

    def record_result(self, results: Sequence[Result]) -> Result:
        return self.training_task.predict(results[0]["logits"])


def scoring_task(training_task: Task, *, keeps_records: bool) -> Scoring:
    """Return the task that scores records with a model of the task `training_task`."""
    if isinstance(training_task, Classification | Regression):
        return Predictions(training_task, keeps_records)
    return (
        Rewards(training_task, keeps_records)
        if training_task.has_score_head
        else LogProbabilities(training_task, keeps_records)
    )


def _chosen_and_rejected(name: str, values: list[float]) -> Result:
    chosen, *rejected = values
    return {f"chosen_{name}": chosen, f"rejected_{name}": rejected[0] if len(rejected) == 1 else rejected}
