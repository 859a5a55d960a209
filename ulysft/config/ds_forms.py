"""Rewrites a DeepSpeed JSON into the one form that the plan and the engine read, and says what that changes."""

import copy
import json
from typing import Any

_ZERO = "zero_optimization"
# An older or shorter name that DeepSpeed takes -> the one that we read.
_RENAMED = {"bfloat16": "bf16"} | {
    f"{_ZERO}.{name}": f"{_ZERO}.stage3_{name}"
    for name in ("prefetch_bucket_size", "max_live_parameters", "param_persistence_threshold")
}
_OFFLOADS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}
# DeepSpeed has removed these features, and refuses their keys even where they turn them off.
_REMOVED = (
    *("amp", "elasticity", "nebula", "eigenvalue", "quantize_training", "curriculum_learning"),
    *("progressive_layer_drop", "sparse_gradients", "graph_harvesting"),
    *(f"{_ZERO}.mics_shard_size", f"{_ZERO}.mics_hierarchical_params_gather"),
)
_LOSS_SCALING = (
    *("loss_scale", "loss_scale_window", "initial_scale_power", "min_loss_scale"),
    *("hysteresis", "consecutive_hysteresis", "auto_cast"),
)
_PRECISIONS = ("communication_data_type", "seq_parallel_communication_data_type", "data_types.grad_accum_dtype")
# How the gradients are summed, which is ours to say -> DeepSpeed's default, which the engine relies on.
_SUMMING = {
    "prescale_gradients": False,
    "gradient_predivide_factor": 1,
    "gradient_allreduce_op": "mean",
    "managed_gradient_accumulation": True,
    f"{_ZERO}.compute_grad_norm": True,
}


def find(values: Any, key: str) -> Any:
    """The literal at a dotted key; None where it is absent or "auto"."""
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return None if values == "auto" else values


def remove(values: dict[str, Any], key: str) -> None:
    section, _, name = key.rpartition(".")
    if isinstance(holder := find(values, section) if section else values, dict):
        holder.pop(name, None)


def equivalent(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """What is malformed or contradicts itself stays as it is, to be refused under the name that it has in the file."""
    values, notes = copy.deepcopy(given), []
    if isinstance(zero := find(values, _ZERO), bool | None):
        zero = values[_ZERO] = {"stage": 1} if zero else {}
    if isinstance(zero, dict):
        _modernize_offload(zero)
        if (stage := find(zero, "stage")) in (None, 0, 1):
            zero["stage"] = 2
            zero.pop("legacy_stage1", None)  # the schema takes it, and the engine then refuses it
            asked = "With no ZeRO stage given, it" if stage is None else f"ZeRO stage {stage}"
            notes.append(f"{asked} runs as stage 2, which makes the same updates in less memory.")
    for old, new in _RENAMED.items():
        holder, old, new = zero if "." in old else values, old.rpartition(".")[2], new.rpartition(".")[2]
        if isinstance(holder, dict) and old in holder and new not in holder:
            holder[new] = holder.pop(old)
    if (enabled := find(values, "bf16.enabled")) in ("true", "false"):  # as DeepSpeed reads them
        values["bf16"]["enabled"] = enabled == "true"
    for key in _REMOVED:
        switch = find(values, f"{key}.enabled") if isinstance(find(values, key), dict) else find(values, key)
        if switch in (None, False, -1):
            remove(values, key)

    scaling = [f"bf16.{name}" for name in _LOSS_SCALING]
    halved = [key for key in _PRECISIONS if str(find(values, key)).lower() in ("bf16", "bfloat16", "fp16", "float16")]
    summing = [key for key, usual in _SUMMING.items() if find(values, key) not in (None, usual)]
    kept = [key for key in ("data_types.keep_in_fp32_modules",) if find(values, key)]
    for keys, why in (
        (scaling, "bf16 needs no loss scaling"),
        (halved, "gradients are summed in fp32, which is more exact"),
        (summing, "a step's gradient is always that of its mean loss, and its norm is logged"),
        (kept, "all weights are in the run's precision"),
    ):
        if found := [f"{key} = {json.dumps(value)}" for key in keys if (value := find(values, key)) is not None]:
            notes.append(f"Ignoring {', '.join(found)}: {why}.")
        for key in keys:
            remove(values, key)
    return values, notes


def _modernize_offload(zero: dict[str, Any]) -> None:
    pinned = zero.pop("cpu_offload_use_pin_memory", None)
    for old, new in _OFFLOADS.items():
        if old not in zero or zero[old] not in (True, False, None, "auto"):
            continue
        wanted = bool(find(zero, old))
        if wanted and new not in zero:
            zero[new] = {"device": "cpu"} | ({} if pinned is None else {"pin_memory": pinned})
        if find(zero, old) is None or wanted == (find(zero, f"{new}.device") == "cpu"):
            del zero[old]
