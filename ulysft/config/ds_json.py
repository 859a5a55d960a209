"""The DeepSpeed JSON: it owns the ZeRO stage and offload, and takes the rest from the settings."""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ulysft.config.ds_forms import equivalent, find
from ulysft.config.reading import read_settings_file
from ulysft.errors import UserError, suggest
from ulysft.shipped import shipped
from ulysft.steps import BatchSizeError, GradAccumError, StepPlan

# The JSON's key -> the key under `train` that means the same.
_SHARED = {
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "train_batch_size": "global_batch_size",
    "sequence_parallel_size": "sequence_parallel",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "lr",
    "optimizer.params.betas": "adam_betas",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
    "scheduler.params.warmup_type": "warmup_curve",
    "scheduler.params.cos_min_ratio": "min_lr_ratio",
}
_BATCH_SETTINGS = ("micro_batch_size", "grad_accum", "global_batch_size")
# The value of `ds_config` that leaves the choice to the plan. Until it has chosen, zero3_ulysses stands in.
AUTO = "auto"
_SHIPPED = ("zero2", "zero3_no_offload", "zero3_ulysses")  # people keep their own beside them
_SECTIONS = (
    *("zero_optimization", "bf16", "fp16", "data_types"),
    *("optimizer", "scheduler", "optimizer.params", "scheduler.params"),
)
_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# Keys that we can honour at these values only. Other values would change the arithmetic or the layout.
_FIXED: dict[str, tuple[Any, ...]] = {
    "fp16.enabled": (False,),
    "amp.enabled": (False,),
    "torch_autocast.enabled": (False,),
    "compile.deepcompile": (False,),
    "tensor_parallel.autotp_size": (0, 1),
    "elasticity.enabled": (False,),
    "communication_data_type": ("fp32",),
    "seq_parallel_communication_data_type": ("fp32",),
    "data_types.grad_accum_dtype": ("fp32", "float32"),
    "zero_optimization.stage": (2, 3),
    "zero_optimization.zero_quantized_weights": (False,),
    "zero_optimization.zero_quantized_nontrainable_weights": (False,),
    "zero_optimization.zero_quantized_gradients": (False,),
    "zero_optimization.mics_shard_size": (-1,),
    "zero_optimization.zenflow": (None,),
    "zero_optimization.offload_optimizer.device": ("cpu", "none"),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "zero_optimization.offload_param.device": ("cpu", "none"),
    "optimizer.params.adam_w_mode": (True,),
    "optimizer.params.torch_adam": (True, False),
    "bf16.enabled": (True, False),
    "optimizer.params.amsgrad": (False,),
    "optimizer.params.bias_correction": (True,),
    "scheduler.params.warmup_min_lr": (0,),
    "scheduler.params.warmup_min_ratio": (0,),
    "scheduler.params.last_batch_iteration": (-1,),
}


@dataclass(frozen=True)
class DeepSpeedJson:
    name: str  # as `ds_config` gives it
    path: Path
    values: dict[str, Any]  # in the form that `ds_forms` gives
    notes: list[str]  # on what runs otherwise than the file says
    old_bf16: bool  # the file calls that section bfloat16

    @classmethod
    def read(cls, name: str) -> "DeepSpeedJson":
        """`name` is a path, the name of a shipped config, or `auto`."""
        known = {file.stem: file for file in sorted(shipped("ds_configs").glob("*.json"))}
        path = known["zero3_ulysses"] if name == AUTO else Path(name)
        if not path.is_file():
            stem = name.removeprefix("ds_configs/").removesuffix(".json")
            if stem not in known:
                hint = f"Give a path, auto, or one of {', '.join(known)}."
                raise UserError(f"ds_config {name} is not a file.{suggest(stem, known)}", hint)
            path = known[stem]
        try:
            values = json.loads(read_settings_file(path))
        except json.JSONDecodeError as error:
            raise UserError(f"{path}:{error.lineno} is not valid JSON: {error.msg}.", "Fix that line.") from None
        except RecursionError:
            values = None
        # A file may leave ZeRO out, as it does for stage 0. But a model's config.json is not to pass for that.
        sections = {"zero_optimization", "bf16", "bfloat16", "fp16", *(key.partition(".")[0] for key in _SHARED)}
        if not isinstance(values, dict) or not sections & values.keys():
            raise UserError(f'{path} has no "zero_optimization" section.', f"Start from {known['zero3_ulysses']}.")
        if "zero_optimization" not in values and (near := get_close_matches("zero_optimization", values, cutoff=0.85)):
            raise UserError(f"{path}: DeepSpeed has no section {near[0]}.", "Did you mean zero_optimization?")
        modern, notes = equivalent(values)
        for key in values.keys() - sections:  # DeepSpeed's schema passes over a top-level key that it does not know
            if near := get_close_matches(key, sections, cutoff=0.9):
                raise UserError(f"{path}: DeepSpeed would ignore {key}.", f"Did you mean {near[0]}?")
        result = cls(name, path, modern, [f"{path}: {note}" for note in notes], "bf16" not in values)
        result._refuse_what_we_cannot_honour()
        return result

    @property
    def is_shipped(self) -> bool:
        return self.path.resolve().parent == shipped("ds_configs").resolve() and self.path.stem in _SHIPPED

    @property
    def stage(self) -> int:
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
        return self.offloads_optimizer and not self.get("optimizer.params.torch_adam")

    def get(self, key: str) -> Any:
        """The literal at a dotted key; None where it is absent or "auto"."""
        return find(self.values, key)

    def as_written(self, key: str) -> str:
        return re.sub(r"^bf16\b", "bfloat16", key) if self.old_bf16 else key

    def hint_for_batch_sizes(self, error: BatchSizeError) -> str:
        """Return the error's hint, and add which batch sizes come from this JSON, where they have other names."""
        hint = error.hint
        if isinstance(error, GradAccumError) and self.get("gradient_accumulation_steps") is not None:
            hint = 'Make gradient_accumulation_steps "auto", and it is derived.'
        equivalences = [
            f"{json_key} is train.{setting}" for json_key, setting, _ in self.literals() if setting in _BATCH_SETTINGS
        ]
        if not equivalences:
            return hint
        return f'{hint} In {self.path}, {" and ".join(equivalences)}; "auto" there unsets it.'

    def resolve(self, plan: StepPlan, *, clip: float, hidden_size: int, layer_size: int, bf16: bool) -> dict[str, Any]:
        """The JSON as DeepSpeed gets it, and as the run saves it. The optimizer, the rates and the ranks' groups are
        ours, so what would have DeepSpeed make them is left out.

        `layer_size` is a layer's parameters. It is one ZeRO-3 unit, so all of the next is fetched while one runs.
        """
        values = copy.deepcopy(self.values)
        for section in ("optimizer", "scheduler", "data_parallel_size", "compile"):
            values.pop(section, None)
        sizes = {
            "reduce_bucket_size": hidden_size**2,
            "allgather_bucket_size": hidden_size**2,
            "stage3_prefetch_bucket_size": layer_size,
            "stage3_max_live_parameters": 2 * layer_size,
            "stage3_param_persistence_threshold": 10 * hidden_size,
        }
        zero = values["zero_optimization"]
        zero.update({key: size for key, size in sizes.items() if zero.get(key) == "auto"})
        # This would replace torch's `linear` for the whole process, to free weights that our layers never hold on to.
        zero["memory_efficient_linear"] = False
        values.update(
            train_micro_batch_size_per_gpu=plan.micro_batch_size,
            gradient_accumulation_steps=plan.grad_accum,
            train_batch_size=plan.micro_batch_size * plan.grad_accum * plan.data_parallel,
            sequence_parallel_size=plan.sequence_parallel,  # DeepSpeed only checks the batch sizes with it
            gradient_clipping=clip,
            # Without the check, ZeRO-2 would apply a gradient that is not finite.
            bf16=(self.get("bf16") or {}) | {"enabled": bf16, "check_grad_overflow": True},
            fp16={"enabled": False},
            # DeepSpeed would keep in float32 what Transformers does, but only without offload: the layout would matter.
            data_types=(self.get("data_types") or {}) | {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
            communication_data_type="fp32",
            seq_parallel_communication_data_type="fp32",
            zero_allow_untested_optimizer=True,
            zero_force_ds_cpu_optimizer=False,
            steps_per_print=2**62,
        )
        return _without_auto(values)

    def literals(self) -> Iterator[tuple[str, str, Any]]:
        """Each value that stands for a setting: the JSON's key, the key under `train`, and the setting's value."""
        yield from (
            (theirs, ours, self.get(theirs)) for theirs, ours in _SHARED.items() if self.get(theirs) is not None
        )
        if (bf16 := self.get("bf16.enabled")) is not None:
            yield "bf16.enabled", "precision", "bf16" if bf16 else "fp32"
        if scheduler := self.get("scheduler.type"):
            yield "scheduler.type", "lr_schedule", _SCHEDULERS[scheduler]
            if "warmup_type" not in (self.get("scheduler.params") or {}):
                yield "scheduler.type", "warmup_curve", "log"  # DeepSpeed's default

    def _refuse_what_we_cannot_honour(self) -> None:
        def refuse(key: str, allowed: Any) -> UserError:
            hint = f"Use {' or '.join(map(json.dumps, allowed))}."
            found = f"{self.as_written(key)} = {json.dumps(self.get(key))}"
            return UserError(f"{self.path}: ulysft cannot honour {found}.", hint)

        for section in _SECTIONS:
            if not isinstance(self.get(section), dict | None):
                problem = f"{self.path}: {self.as_written(section)} is not a section."
                raise UserError(problem, "Write it as {...}, or remove it.")
        for key, allowed in _FIXED.items():
            if self.get(key) not in (None, *allowed):
                raise refuse(key, allowed)
        if "optimizer" in self.values and str(self.get("optimizer.type")).lower() not in ("adamw", "adam"):
            raise refuse("optimizer.type", ["AdamW"])
        if "scheduler" in self.values and str(self.get("scheduler.type")) not in _SCHEDULERS:
            raise refuse("scheduler.type", _SCHEDULERS)
        for section in ("optimizer.params", "scheduler.params"):
            for name in self.get(section) or {}:
                if f"{section}.{name}" not in _SHARED | _FIXED:
                    raise UserError(f"{self.path}: ulysft cannot honour {section}.{name}.", "Remove it.")


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """An "auto" that we have no value for falls back to DeepSpeed's default."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value != "auto"
    }
