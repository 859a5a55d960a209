"""Resolves `ds_config=auto` to the fastest shipped DeepSpeed JSON with which a run fits."""

import math
from typing import NamedTuple

from ulysft.config.deepspeed.json_file import AUTO, DeepSpeedJson
from ulysft.planning.advice import Change, apply_changes
from ulysft.planning.duration import NOTICEABLE_SPEED_UP, step_duration
from ulysft.planning.footprint import USABLE_GPU_SHARE
from ulysft.planning.gpu_specs import Rates
from ulysft.planning.memory import MemoryModel
from ulysft.planning.work import Work

# Another JSON is worth a mention from this speed-up on.
_MENTIONED_SPEED_UP = 1.25
# The estimate leaves out Python's overhead, which dominates a very short step. So it must save this much time as well.
_MENTIONED_SECONDS = 1.0
# The parts of a footprint that remain when there is no backward pass.
_EVALUATION_PARTS = (
    "weights",
    "packed experts",
    "float32 routers",
    "4-bit scales",
    "working activations",
    "CUDA context",
)


class FasterJson(NamedTuple):
    name: str
    speed_up: float


def choose_ds_config(model: MemoryModel, work: Work | None, rates: Rates | None) -> MemoryModel:
    """Return the model with a JSON in place of `auto`. Of two that are about as fast, the earlier is chosen.

    Without `work` and `rates`, the result is the first that fits. If none fits, it is the one that comes closest.
    """
    options = model.ds_config_options()
    if len(options) == 1:
        return options[0]
    best, best_seconds = None, math.inf
    if work is not None and rates is not None:
        for option in options:
            seconds = _step_seconds_if_fits(option, work, rates)
            if seconds * NOTICEABLE_SPEED_UP < best_seconds:
                best, best_seconds = option, seconds
    return best or model.with_ds_config(model.footprint().ds_config)


def choose_for_evaluation(model: MemoryModel) -> MemoryModel:
    """Resolve `auto` for a run that only evaluates. Its weights stay on the GPUs if they leave room to work in."""
    options = model.ds_config_options()
    if len(options) == 1:
        return options[0]
    on_gpus = apply_changes(model, [Change("ds_config", "zero3_no_offload"), Change("memory.keep_activations", False)])
    parts = on_gpus.footprint().device
    # ZeRO's buffers hold no gradients here, only the unit that runs and the next one.
    largest_unit = (
        max(model.param_counts.layer_elements(model.dtype), model.param_counts.embedding) * model.dtype.itemsize
    )
    needed = 2 * largest_unit + sum(parts.get(part, 0) for part in _EVALUATION_PARTS)
    fits = needed <= USABLE_GPU_SHARE * (model.hardware.device_memory or 0)
    return model.with_ds_config("zero3_no_offload" if fits else "zero3_ulysses")


def much_faster_json(model: MemoryModel, work: Work, rates: Rates) -> FasterJson | None:
    """For a run that names its JSON, return the one that `auto` would choose, if that would be much faster."""
    auto_choice = choose_ds_config(model.with_ds_config(AUTO), work, rates)
    auto_seconds = _step_seconds_if_fits(auto_choice, work, rates)
    seconds = step_duration(model, model.footprint().memory, work, rates).step
    if seconds < max(auto_seconds * _MENTIONED_SPEED_UP, auto_seconds + _MENTIONED_SECONDS):
        return None
    return FasterJson(auto_choice.config.ds_config, seconds / auto_seconds)


def advice_to_switch_json(faster: FasterJson, current: DeepSpeedJson) -> str:
    """Say how to switch. A JSON may hold settings such as the learning rate, which must not be lost on the way."""
    held_settings = ", ".join(dict.fromkeys(f"train.{key}" for _, key, _ in current.literals()))
    first_step = f"first move {held_settings} from {current.name} to your settings, and then " if held_settings else ""
    return (
        f"The run also fits with ds_config={faster.name}, which is estimated to be {faster.speed_up:.1f} times as fast "
        f"as {current.name}. To use the fastest DeepSpeed config that fits, {first_step}leave ds_config unset."
    )


def _step_seconds_if_fits(model: MemoryModel, work: Work, rates: Rates) -> float:
    """Return the estimated time of a step, or infinity if the run does not fit."""
    footprint = model.footprint_if_fits()
    return step_duration(model, footprint.memory, work, rates).step if footprint else math.inf
