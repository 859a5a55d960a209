"""Normalizes a DeepSpeed JSON to the one form that the plan and the engine read, and says what that changes."""

import copy
import json
from collections.abc import Sequence
from typing import Any

_ZERO = "zero_optimization"
# DeepSpeed takes these keys with or without the prefix `stage3_`. We read them with it.
_STAGE3_KEYS = ("prefetch_bucket_size", "max_live_parameters", "param_persistence_threshold")
# Maps each of the old offload booleans to the section that has replaced it.
_OFFLOAD_SECTIONS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}
# DeepSpeed has removed these features, and refuses their keys even where they turn the feature off.
_REMOVED_FEATURES = (
    *("amp", "elasticity", "nebula", "eigenvalue", "quantize_training", "curriculum_learning"),
    *("progressive_layer_drop", "sparse_gradients", "graph_harvesting"),
    *(f"{_ZERO}.mics_shard_size", f"{_ZERO}.mics_hierarchical_params_gather"),
)
_LOSS_SCALING_KEYS = (
    *("bf16.loss_scale", "bf16.loss_scale_window", "bf16.initial_scale_power", "bf16.min_loss_scale"),
    *("bf16.hysteresis", "bf16.consecutive_hysteresis", "bf16.auto_cast"),
)
_GRADIENT_DTYPE_KEYS = (
    "communication_data_type",
    "seq_parallel_communication_data_type",
    "data_types.grad_accum_dtype",
)
_HALF_DTYPES = ("bf16", "bfloat16", "fp16", "float16")
# These keys say how gradients are reduced. Our engine relies on DeepSpeed's defaults, which are given here.
_REDUCTION_DEFAULTS = {
    "prescale_gradients": False,
    "gradient_predivide_factor": 1,
    "gradient_allreduce_op": "mean",
    "managed_gradient_accumulation": True,
    f"{_ZERO}.compute_grad_norm": True,
}
_FP32_MODULES_KEY = "data_types.keep_in_fp32_modules"


def get_literal(values: Any, key: str) -> Any:
    """Return the literal value at a dotted key, or None if it is absent or "auto"."""
    value = values
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return None if value == "auto" else value


def remove_key(values: dict[str, Any], key: str) -> None:
    """Delete a dotted key, if it is there."""
    section_key, _, name = key.rpartition(".")
    section = get_literal(values, section_key) if section_key else values
    if isinstance(section, dict):
        section.pop(name, None)


def normalize(original: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return a normalized copy of the JSON, and notes for the user on where the run departs from the file.

    What is malformed or contradicts itself is left as it is, so that it is refused under its name in the file.
    """
    values = copy.deepcopy(original)
    notes = _normalize_zero_section(values)
    _rename(values, "bfloat16", "bf16")
    bf16_enabled = get_literal(values, "bf16.enabled")
    if bf16_enabled in ("true", "false"):  # DeepSpeed reads these strings as booleans.
        values["bf16"]["enabled"] = bf16_enabled == "true"
    _remove_disabled_features(values)
    notes += _remove_ignored_keys(values)
    return values, notes


def _normalize_zero_section(values: dict[str, Any]) -> list[str]:
    """Give the ZeRO section its modern keys and a stage of at least 2. Returns the notes for the user."""
    zero = get_literal(values, _ZERO)
    if isinstance(zero, bool | None):  # In DeepSpeed's oldest form, `true` stands for stage 1.
        zero = {"stage": 1} if zero else {}
        values[_ZERO] = zero
    if not isinstance(zero, dict):
        return []
    _modernize_offload(zero)
    notes = _raise_stage(zero)
    for name in _STAGE3_KEYS:
        _rename(zero, name, f"stage3_{name}")
    return notes


def _raise_stage(zero: dict[str, Any]) -> list[str]:
    """Replace stage 0 or 1, or a missing stage, with stage 2. Returns a note if it did so."""
    stage = get_literal(zero, "stage")
    if stage not in (None, 0, 1):
        return []
    zero["stage"] = 2
    zero.pop("legacy_stage1", None)  # DeepSpeed's schema accepts this key, but its engine then refuses it.
    subject = "A JSON with no ZeRO stage" if stage is None else f"ZeRO stage {stage}"
    return [f"{subject} runs as stage 2, which computes the same updates in less memory."]


def _modernize_offload(zero: dict[str, Any]) -> None:
    """Replace booleans such as `cpu_offload` with their sections. One that contradicts its section stays."""
    pin_memory = zero.pop("cpu_offload_use_pin_memory", None)
    for old_key, section in _OFFLOAD_SECTIONS.items():
        if old_key not in zero or zero[old_key] not in (True, False, None, "auto"):
            continue
        wants_offload = get_literal(zero, old_key)
        if wants_offload and section not in zero:
            zero[section] = {"device": "cpu"}
            if pin_memory is not None:
                zero[section]["pin_memory"] = pin_memory
        section_offloads = get_literal(zero, f"{section}.device") == "cpu"
        if wants_offload is None or wants_offload == section_offloads:
            del zero[old_key]


def _rename(section: dict[str, Any], old_key: str, new_key: str) -> None:
    if old_key in section and new_key not in section:
        section[new_key] = section.pop(old_key)


def _remove_disabled_features(values: dict[str, Any]) -> None:
    for key in _REMOVED_FEATURES:
        has_section = isinstance(get_literal(values, key), dict)
        enabled = get_literal(values, f"{key}.enabled" if has_section else key)
        if enabled in (None, False, -1):  # -1 is how `mics_shard_size` is turned off.
            remove_key(values, key)


def _remove_ignored_keys(values: dict[str, Any]) -> list[str]:
    """Remove the keys about precision and gradient reduction, which ulysft decides. Returns a note for each reason."""
    half_dtypes = [key for key in _GRADIENT_DTYPE_KEYS if str(get_literal(values, key)).lower() in _HALF_DTYPES]
    reductions = [
        key for key, default in _REDUCTION_DEFAULTS.items() if get_literal(values, key) not in (None, default)
    ]
    fp32_modules = [_FP32_MODULES_KEY] if get_literal(values, _FP32_MODULES_KEY) else []
    notes = []

    def ignore(keys: Sequence[str], reason: str) -> None:
        literals = [
            f"{key} = {json.dumps(get_literal(values, key))}" for key in keys if get_literal(values, key) is not None
        ]
        if literals:
            notes.append(f"Ignoring {', '.join(literals)}: {reason}.")
        for key in keys:
            remove_key(values, key)

    ignore(_LOSS_SCALING_KEYS, "bf16 needs no loss scaling")
    ignore(half_dtypes, "gradients are always summed in fp32, which is more precise")
    ignore(reductions, "ulysft always computes the gradient of the step's mean loss, and logs its norm")
    ignore(fp32_modules, "all weights are in the run's precision")
    return notes
