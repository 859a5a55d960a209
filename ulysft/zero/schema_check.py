"""Has DeepSpeed validate its JSON config before the ranks start, and works out which key it objects to."""

import copy
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

from pydantic import ValidationError

from ulysft.config import Config
from ulysft.config.deepspeed.normalization import get_literal, remove_key
from ulysft.errors import UserError
from ulysft.runtime.environment import import_deepspeed, no_warnings
from ulysft.shipped import shipped
from ulysft.steps import plan_steps

# The settings have validated these keys already. So much depends on them that removing one would change any error.
_VALIDATED_KEYS = ("stage", "train_micro_batch_size_per_gpu")


class _Rejection(NamedTuple):
    """Why DeepSpeed rejects a config."""

    location: Any  # The path that pydantic reports, or None if the error did not come from pydantic.
    reason: str


def check_schema(config: Config) -> None:
    """Raise a `UserError` if DeepSpeed would reject the run's JSON config. It names the key wherever it can."""
    ds_json = config.deepspeed
    # Placeholders fill in the values that depend on the data and the model, which are not known yet.
    step_plan = plan_steps(rows=1, world_size=1)
    values = ds_json.resolve(step_plan, clip=1, hidden_size=8, layer_size=8, bf16=config.train.precision != "fp32")
    # DeepSpeed would compare these with the number of ranks of this process.
    del values["train_batch_size"], values["sequence_parallel_size"]
    rejection = _validate(values)
    if rejection is None:
        return

    # Few of DeepSpeed's errors name their key. The culprit is the innermost key without which this error is gone.
    suspects = _keys_innermost_first(ds_json.values)
    key = next((key for key in suspects if _validate(_without_key(values, key)) != rejection), None)
    if key is None:
        problem = f"{ds_json.path}: DeepSpeed refuses this config: {rejection.reason}."
        raise UserError(problem, f"Start from one of the DeepSpeed configs in {shipped('ds_configs')}.")
    correct_name = _correct_spelling(values, key)
    hint = f"Did you mean {correct_name}?" if correct_name else "Correct that key, or remove it."
    raise UserError(f"{ds_json.path}: DeepSpeed refuses {ds_json.as_written(key)}: {rejection.reason}.", hint)


def _validate(values: dict[str, Any]) -> _Rejection | None:
    """Return why DeepSpeed rejects these values, or None if it accepts them."""
    config_class = import_deepspeed().DeepSpeedConfig
    try:
        with no_warnings():
            config_class(copy.deepcopy(values))
    except ValidationError as failure:
        error = failure.errors()[0]
        reason = "there is no such key" if error["type"] == "extra_forbidden" else error["msg"].rstrip(".")
        return _Rejection(error["loc"], reason)
    except Exception as error:  # DeepSpeed's older sections assert, or just fail on what they are given.
        return _Rejection(None, " ".join(str(error).split()).rstrip("."))
    return None


def _keys_innermost_first(section: dict[str, Any]) -> Iterator[str]:
    """Yield the dotted keys of a config, each section after the keys inside it."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from (f"{name}.{inner_key}" for inner_key in _keys_innermost_first(value))
        if name not in _VALIDATED_KEYS:
            yield name


def _correct_spelling(values: dict[str, Any], key: str) -> str | None:
    """Return a similar name for a key with which DeepSpeed accepts the config, if there is one."""
    for name in get_close_matches(key.rpartition(".")[2], _known_key_names(), cutoff=0.75):
        if _validate(_with_key_renamed(values, key, name)) is None:
            return name
    return None


def _without_key(values: dict[str, Any], key: str) -> dict[str, Any]:
    changed = copy.deepcopy(values)
    remove_key(changed, key)
    return changed


def _with_key_renamed(values: dict[str, Any], key: str, new_name: str) -> dict[str, Any]:
    changed = _without_key(values, key)
    section_key = key.rpartition(".")[0]
    section = get_literal(changed, section_key) if section_key else changed
    section[new_name] = get_literal(values, key)
    return changed


def _known_key_names() -> set[str]:
    """Return the names of the keys in all of DeepSpeed's pydantic sections."""
    sections = import_deepspeed().runtime.config_utils.DeepSpeedConfigModel.__subclasses__()
    return {field.alias or name for section in sections for name, field in section.model_fields.items()}
