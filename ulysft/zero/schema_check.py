"""Has DeepSpeed judge the JSON now, as it will once the ranks have started."""

import copy
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from ulysft.config import Config
from ulysft.config.ds_forms import find, remove
from ulysft.errors import UserError
from ulysft.runtime.environment import import_deepspeed, no_warnings
from ulysft.steps import plan_steps


def check_schema(config: Config) -> None:
    source, bf16 = config.deepspeed, config.train.precision != "fp32"
    values = source.resolve(plan_steps(rows=1, world_size=1), clip=1, hidden_size=8, layer_size=8, bf16=bf16)
    del values["train_batch_size"], values["sequence_parallel_size"]  # they would have to suit this process's ranks
    if not (objection := _objection(values)):
        return
    # Few of DeepSpeed's errors name their key. It is the innermost one without which the error is gone.
    key = next((key for key in _keys(source.values) if _objection(_moved(values, key)) != objection), None)
    if key is None:
        raise UserError(f"{source.path}: DeepSpeed refuses it: {objection[1]}.", "Start from a shipped config.")
    near = get_close_matches(key.rpartition(".")[2], _known_names(), cutoff=0.75)
    name = next((name for name in near if _objection(_moved(values, key, name)) is None), None)
    hint = f"Did you mean {name}?" if name else "Correct it, or remove it."
    raise UserError(f"{source.path}: DeepSpeed refuses {source.as_written(key)}: {objection[1]}.", hint)


def _objection(values: dict[str, Any]) -> tuple[Any, str] | None:
    """Where, if DeepSpeed says so, and what."""
    schema = import_deepspeed().DeepSpeedConfig
    try:
        with no_warnings():
            schema(copy.deepcopy(values))
    except ValidationError as failure:
        error = failure.errors()[0]
        return error["loc"], "it has no such key" if error["type"] == "extra_forbidden" else error["msg"].rstrip(".")
    except Exception as error:  # its older sections assert, or fail on whatever they are given
        return None, " ".join(str(error).split()).rstrip(".")
    return None


def _keys(section: dict[str, Any]) -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _keys(value))
        if name not in ("stage", "train_micro_batch_size_per_gpu"):  # we have judged them, and much depends on them
            yield name


def _moved(values: dict[str, Any], key: str, name: str | None = None) -> dict[str, Any]:
    """A copy in which `key` has another name, or is gone."""
    changed, section = copy.deepcopy(values), key.rpartition(".")[0]
    remove(changed, key)
    if name:
        (find(changed, section) if section else changed)[name] = find(values, key)
    return changed


def _known_names() -> set[str]:
    sections = import_deepspeed().runtime.config_utils.DeepSpeedConfigModel.__subclasses__()
    return {field.alias or name for section in sections for name, field in section.model_fields.items()}
