"""Turns an evaluation's flat line of metrics.jsonl into one `SetResults` for each evaluation set."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter, model_validator

from ulysft.report.metrics import is_number, loss_first

# The name of an evaluation set. None stands for all evaluation data together.
SetName = str | None


class _WithMetrics(BaseModel):
    """The keys that are not declared as fields are the task's metrics."""

    model_config = ConfigDict(extra="allow")

    @property
    def metrics(self) -> dict[str, float]:
        values = self.model_extra or {}
        return {name: values[name] for name in loss_first(values) if is_number(values[name])}


class LengthBucket(_WithMetrics):
    up_to: int
    size: int = Field(alias="examples")


class PositionBucket(_WithMetrics):
    up_to: int
    size: int = Field(alias="tokens")


class Group(_WithMetrics):
    value: str | None  # None stands for the records that lack the field.
    size: int = Field(alias="examples")


class ConfusionMatrix(BaseModel):
    labels: Annotated[list[str], Field(min_length=1)]
    counts: list[list[NonNegativeInt]]  # A row for each expected label.

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if {len(self.counts), *map(len, self.counts)} != {len(self.labels)}:
            raise ValueError("The matrix must have a row and a column for each label.")
        return self


class SetResults(_WithMetrics):
    """The results of one evaluation on one set. Runs of earlier releases have only `by_length`."""

    examples: int | None = None
    by_length: list[LengthBucket] = []
    by_position: list[PositionBucket] = []
    by_group: dict[str, list[Group]] = {}
    confusion_matrix: ConfusionMatrix | None = None


class Evaluation(NamedTuple):
    step: int
    sets: dict[SetName, SetResults]


_SET_NAMES = TypeAdapter(list[str])


def parse_evaluation(line: dict[str, Any]) -> Evaluation:
    """Parse an evaluation's line. Raises pydantic's `ValidationError` if the line is not as a run writes it."""
    values = {key.removeprefix("eval_"): value for key, value in line.items() if key.startswith("eval_")}
    set_names = _SET_NAMES.validate_python(values.pop("sets", []))
    # A prefix alone does not tell whose key it is: a set may be called `token`, or `long` beside `long_2`. But each key
    # of a set repeats a pooled key.
    keys_of_sets = {f"{name}_{key}" for name in set_names for key in values}
    pooled = {key: value for key, value in values.items() if key not in keys_of_sets}
    sets: dict[SetName, SetResults] = {None: SetResults.model_validate(pooled)}
    for name in set_names:
        values_of_set = {key: values[f"{name}_{key}"] for key in pooled if f"{name}_{key}" in values}
        sets[name] = SetResults.model_validate(values_of_set)
    return Evaluation(line["step"], sets)


def set_title(name: SetName) -> str:
    return "All evaluation data" if name is None else f"Set “{name}”"
