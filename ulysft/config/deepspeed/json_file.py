"""The DeepSpeed JSON. It decides the ZeRO stage and what is offloaded, and the settings decide the rest."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from ulysft.config.deepspeed.keys import ALLOWED_VALUES, LR_SCHEDULES, SECTIONS, TRAIN_SETTINGS
from ulysft.config.deepspeed.normalization import get_literal, normalize
from ulysft.config.text_file import read_settings_file
from ulysft.errors import UserError, suggest, suggest_path
from ulysft.shipped import shipped
from ulysft.steps import BatchSizeError, GradAccumError, StepPlan

# The value of `ds_config` that leaves the choice to the plan.
AUTO = "auto"
# This JSON stands in for `auto` until the plan has chosen.
_DEFAULT_NAME = "zero3_ulysses"
# These are listed by name, because people keep their own files in the same folder.
_SHIPPED_NAMES = ("zero2", "zero3_no_offload", "zero3_ulysses")

_BATCH_SETTINGS = ("micro_batch_size", "grad_accum", "global_batch_size")
_TOP_LEVEL_KEYS = {"zero_optimization", "bf16", "bfloat16", "fp16", *(key.partition(".")[0] for key in TRAIN_SETTINGS)}
_NEVER = 2**62  # A number of steps that no run reaches.


class JsonLiteral(NamedTuple):
    """A value in the JSON, other than "auto", that stands for one of our settings."""

    json_key: str
    setting: str  # The key under `train`.
    value: Any  # The value as that setting takes it.


@dataclass(frozen=True)
class DeepSpeedJson:
    """A DeepSpeed JSON that has been read, normalized and checked."""

    name: str  # The value of the `ds_config` setting.
    path: Path
    values: dict[str, Any]  # The content after `normalize`.
    notes: list[str]  # These tell the user where the run departs from the file.
    uses_bfloat16_key: bool  # The file has no `bf16` section, so any that is in `values` was called `bfloat16`.

    @classmethod
    def read(cls, name: str) -> "DeepSpeedJson":
        """Read the JSON that `name` stands for: a path, the name of a shipped JSON, or `auto`."""
        path = _find_file(name)
        original = _read_file(path)
        _refuse_misspelt_top_level_keys(original, path)
        values, notes = normalize(original)
        ds_json = cls(name, path, values, [f"{path}: {note}" for note in notes], "bf16" not in original)
        ds_json._refuse_unsupported_values()
        return ds_json

    @property
    def is_shipped(self) -> bool:
        """Whether this is one of the JSONs that come with ulysft, which DeepSpeed is known to accept."""
        return self.path.resolve().parent == shipped("ds_configs").resolve() and self.path.stem in _SHIPPED_NAMES

    @property
    def stage(self) -> int:
        """The ZeRO stage, which is 2 or 3."""
        return self.get("zero_optimization.stage")

    @property
    def offloads_optimizer(self) -> bool:
        return self.get("zero_optimization.offload_optimizer.device") == "cpu"

    @property
    def offloads_parameters(self) -> bool:
        return self.stage == 3 and self.get("zero_optimization.offload_param.device") == "cpu"

    @property
    def overlaps_update(self) -> bool:
        """Whether the update runs beside the next forward pass, which it can when it touches only host memory."""
        return self.offloads_optimizer and self.offloads_parameters

    @property
    def uses_cpu_adam(self) -> bool:
        """Whether the optimizer is DeepSpeed's CPU Adam, and not PyTorch's AdamW."""
        return self.offloads_optimizer and not self.get("optimizer.params.torch_adam")

    def get(self, key: str) -> Any:
        """Return the literal value at a dotted key, or None if it is absent or "auto"."""
        return get_literal(self.values, key)

    def as_written(self, key: str) -> str:
        """Return a dotted key as the user's file spells it, for a message."""
        return re.sub(r"^bf16\b", "bfloat16", key) if self.uses_bfloat16_key else key

    def literals(self) -> Iterator[JsonLiteral]:
        """Yield each value of the JSON that stands for a setting under `train`."""
        for json_key, setting in TRAIN_SETTINGS.items():
            if (value := self.get(json_key)) is not None:
                yield JsonLiteral(json_key, setting, value)
        if (bf16 := self.get("bf16.enabled")) is not None:
            yield JsonLiteral("bf16.enabled", "precision", "bf16" if bf16 else "fp32")
        if scheduler := self.get("scheduler.type"):
            yield JsonLiteral("scheduler.type", "lr_schedule", LR_SCHEDULES[scheduler])
            if "warmup_type" not in (self.get("scheduler.params") or {}):
                yield JsonLiteral("scheduler.type", "warmup_curve", "log")  # This is DeepSpeed's default.

    def hint_for_batch_sizes(self, error: BatchSizeError) -> str:
        """Return the error's hint, and add which batch sizes come from this JSON, where they have other names."""
        hint = error.hint
        if isinstance(error, GradAccumError) and self.get("gradient_accumulation_steps") is not None:
            hint = 'Set gradient_accumulation_steps to "auto", so that it is derived from the global batch size.'
        equivalences = [
            f"{json_key} sets train.{setting}" for json_key, setting, _ in self.literals() if setting in _BATCH_SETTINGS
        ]
        if not equivalences:
            return hint
        return f'{hint} In {self.path}, {" and ".join(equivalences)}. Write "auto" there to leave a value unset.'

    def resolve(self, plan: StepPlan, *, clip: float, hidden_size: int, layer_size: int, bf16: bool) -> dict[str, Any]:
        """Return the JSON that DeepSpeed is given and the run saves, with every "auto" filled in or removed.

        ulysft builds the optimizer, the learning rate schedule and the process groups itself, so the sections that
        would have DeepSpeed build them are left out. `clip` is the largest gradient norm. `layer_size` is the number
        of parameters in a layer: each layer is one ZeRO-3 unit, so all of the next one is fetched while one runs.
        """
        values = copy.deepcopy(self.values)
        for section in ("optimizer", "scheduler", "data_parallel_size", "compile"):
            values.pop(section, None)

        zero = values["zero_optimization"]
        auto_sizes = {
            "reduce_bucket_size": hidden_size**2,
            "allgather_bucket_size": hidden_size**2,
            "stage3_prefetch_bucket_size": layer_size,
            "stage3_max_live_parameters": 2 * layer_size,
            "stage3_param_persistence_threshold": 10 * hidden_size,
        }
        for key, size in auto_sizes.items():
            if zero.get(key) == "auto":
                zero[key] = size
        # This would replace torch's `linear` for the whole process, to free weights that our layers never hold on to.
        zero["memory_efficient_linear"] = False

        values.update(
            train_micro_batch_size_per_gpu=plan.micro_batch_size,
            gradient_accumulation_steps=plan.grad_accum,
            train_batch_size=plan.micro_batch_size * plan.grad_accum * plan.data_parallel,
            sequence_parallel_size=plan.sequence_parallel,  # DeepSpeed uses this only to check the batch sizes.
            gradient_clipping=clip,
            # Without the overflow check, ZeRO-2 would apply a gradient that is not finite.
            bf16=(self.get("bf16") or {}) | {"enabled": bf16, "check_grad_overflow": True},
            fp16={"enabled": False},
            # DeepSpeed would keep the same modules in float32 as Transformers does, but only without offload. The
            # results would then depend on what is offloaded.
            data_types=(self.get("data_types") or {}) | {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
            communication_data_type="fp32",
            seq_parallel_communication_data_type="fp32",
            zero_allow_untested_optimizer=True,
            zero_force_ds_cpu_optimizer=False,
            steps_per_print=_NEVER,
        )
        return _without_auto(values)

    def _refuse_unsupported_values(self) -> None:
        """Refuse, by name, whatever the JSON asks for that ulysft would not do."""
        for section in SECTIONS:
            if not isinstance(self.get(section), dict | None):
                problem = f"{self.path}: {self.as_written(section)} is not a section."
                raise UserError(problem, "Write its value as a JSON object, {...}, or remove the key.")
        for key, allowed in ALLOWED_VALUES.items():
            if self.get(key) not in (None, *allowed):
                raise self._unsupported_value_error(key, allowed)
        if "optimizer" in self.values and str(self.get("optimizer.type")).lower() not in ("adamw", "adam"):
            raise self._unsupported_value_error("optimizer.type", ["AdamW"])
        if "scheduler" in self.values and str(self.get("scheduler.type")) not in LR_SCHEDULES:
            raise self._unsupported_value_error("scheduler.type", LR_SCHEDULES)
        # DeepSpeed never sees these two sections, so a key that we do not read would have no effect.
        for section in ("optimizer.params", "scheduler.params"):
            for name in self.get(section) or {}:
                key = f"{section}.{name}"
                if key not in TRAIN_SETTINGS and key not in ALLOWED_VALUES:
                    raise UserError(f"{self.path}: ulysft does not support {key}.", "Remove that key.")

    def _unsupported_value_error(self, key: str, allowed: Iterable[Any]) -> UserError:
        problem = f"{self.path}: ulysft does not support {self.as_written(key)} = {json.dumps(self.get(key))}."
        return UserError(problem, f"Set it to {' or '.join(map(json.dumps, allowed))}.")


def _shipped_file(stem: str) -> Path:
    return shipped("ds_configs", f"{stem}.json")


def _find_file(name: str) -> Path:
    """Return the file for a value of `ds_config`. A file that exists at that path overrides a shipped one."""
    if name == AUTO:
        return _shipped_file(_DEFAULT_NAME)
    if Path(name).is_file():
        return Path(name)
    stem = name.removeprefix("ds_configs/").removesuffix(".json")
    known_stems = [file.stem for file in sorted(shipped("ds_configs").glob("*.json"))]
    if stem not in known_stems:
        hint = f"Set ds_config to the path of a DeepSpeed JSON, to auto, or to one of {', '.join(known_stems)}."
        suggestion = suggest_path(name) if name.endswith(".json") else ""
        problem = f"ds_config={name} is neither a file nor a bundled JSON.{suggestion or suggest(stem, known_stems)}"
        raise UserError(problem, hint)
    return _shipped_file(stem)


def _read_file(path: Path) -> dict[str, Any]:
    """Parse the file, and refuse one that does not look like a DeepSpeed JSON."""
    try:
        values = json.loads(read_settings_file(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno} is not valid JSON: {error.msg}.", "Fix the JSON on that line."
        ) from None
    except RecursionError:
        values = None
    # A file for stage 0 may have no ZeRO section, so any known key will do. A model's config.json has none of them.
    if not isinstance(values, dict) or _TOP_LEVEL_KEYS.isdisjoint(values):
        problem = f'{path} is not a DeepSpeed JSON: it has no "zero_optimization" section.'
        raise UserError(problem, f"Start from a copy of {_shipped_file(_DEFAULT_NAME)}.")
    return values


def _refuse_misspelt_top_level_keys(values: dict[str, Any], path: Path) -> None:
    """Refuse a top-level key that is nearly a known one. DeepSpeed would ignore it silently."""
    misspelt_zero_keys = get_close_matches("zero_optimization", values, cutoff=0.85)
    if "zero_optimization" not in values and misspelt_zero_keys:
        raise UserError(f"{path}: DeepSpeed has no section {misspelt_zero_keys[0]}.", "Did you mean zero_optimization?")
    for key in values:
        if key in _TOP_LEVEL_KEYS:
            continue
        if matches := get_close_matches(key, _TOP_LEVEL_KEYS, cutoff=0.9):
            raise UserError(f"{path}: DeepSpeed would ignore the unknown key {key}.", f"Did you mean {matches[0]}?")


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Drop each "auto" that we have no value for, so that DeepSpeed's default applies."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value != "auto"
    }
