"""The keys with which datasets say whether a turn is to be learned, such as `weight: 0` or `train: false`."""

from typing import Any

from ulysft.data.field_usage import FieldUsage, parse_flag
from ulysft.data.sources.records import BadRecord, quote

_FLAGS_THAT_INCLUDE = (
    "weight",
    "loss",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "train",
    "training",
    "trainable",
    "learn",
)
# Each flag, with the value that means "learn this". A key called `mask` is used both ways, so it is not among them.
LOSS_FLAGS = dict.fromkeys(_FLAGS_THAT_INCLUDE, 1) | {"masked": 0}


def says_to_learn(key: str, value: Any) -> bool:
    """Return whether this is a flag that says to learn the turn in full, such as `train: true`."""
    return key in LOSS_FLAGS and parse_flag(value) == LOSS_FLAGS[key]


def says_not_to_learn(key: str, value: Any) -> bool:
    """Return whether this is a flag that says not to learn the turn, such as `weight: 0`."""
    return key in LOSS_FLAGS and parse_flag(value) == 1 - LOSS_FLAGS[key]


def refuse_unsupported_flag(key: str, value: Any, path: str, usage: FieldUsage) -> None:
    """Raise BadRecord if this key of an assistant's turn restricts what is learned in a way that cannot be followed."""
    name = f"{path}.{key}"
    if key == "label" and parse_flag(value) == 0 and not usage.allows_bad_answers:
        raise bad_answer_error(name, value, usage)
    if key in ("train_detail", "training_detail"):
        raise partly_learned_error(name, usage)
    if key == "mask" or (key in LOSS_FLAGS and parse_flag(value) is None):
        problem = f"A turn's {key} is {quote(value)}, which does not say clearly whether to train on the turn."
        raise usage.field_error("unclear flag", problem, name, "Replace it with train: true or train: false")


def partly_learned_error(name: str, usage: FieldUsage) -> BadRecord:
    problem = (
        f"The field {quote(name)} excludes a part of a turn from the loss, but ulysft trains on all of a turn or on "
        "none of it."
    )
    return usage.field_error(
        "unclear flag", problem, name, "Add train: false to the turn, or write the record as input_ids and labels"
    )


def bad_answer_error(name: str, value: Any, usage: FieldUsage) -> BadRecord:
    problem = (
        f"The field {quote(name)} is {quote(value)}, which marks the answer as bad, but the model would be trained to "
        "write it."
    )
    return usage.field_error("false label", problem, name)
