"""Makes the AdamW optimizer that ZeRO wraps, and prepares its state for a resume."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.config import Config
from ulysft.mixers.registry import untrained_modules
from ulysft.model.projections import full_shape, gets_weight_decay
from ulysft.zero.optimizer_state import MOMENT_KEYS, OptimizerState

_ALIGNED_ELEMENTS = 8  # These are 16 bytes in bf16.


def make_adam(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    """Return DeepSpeed's CPU Adam or PyTorch's fused AdamW, with one parameter group for each weight decay."""
    train = config.train
    parameters_by_decay: dict[float, list[Tensor]] = defaultdict(list)
    without_gradient = {parameter for module in untrained_modules(model) for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = gets_weight_decay(model, name) and parameter not in without_gradient
            weight_decay = train.weight_decay if decays else 0.0
            parameters_by_decay[weight_decay].append(parameter)
    groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in parameters_by_decay.items()]
    # The overlapped update needs the order of the layers. It computes with copies, so alignment does not matter there.
    if not config.deepspeed.overlaps_update:
        _put_unaligned_sizes_last(groups)
    # `Engine.update` sets the learning rate for each step.
    options: dict[str, Any] = {"lr": 0.0, "betas": train.adam_betas, "eps": train.adam_eps}
    if config.deepspeed.uses_cpu_adam:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return DeepSpeedCPUAdam(groups, adamw_mode=True, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


def _put_unaligned_sizes_last(groups: list[dict[str, Any]]) -> None:
    """Sort the parameters so that every matrix starts at an aligned address in ZeRO's flat buffers.

    ZeRO lays them end to end, and may compute with views of that buffer. After a parameter of three elements, the
    grouped matrix product of experts would refuse its weights.
    """
    groups.sort(key=lambda group: group["weight_decay"] == 0)
    for group in groups:
        group["params"].sort(key=lambda parameter: math.prod(full_shape(parameter)) % _ALIGNED_ELEMENTS != 0)


def reset_adam_state(adam: Any, state: OptimizerState, step: int) -> None:
    """Make Adam count `step` updates as done, and give it moments of zero, for a checkpoint to fill in."""
    is_cpu_adam = not isinstance(adam, torch.optim.AdamW)
    if is_cpu_adam:
        _replay_bias_corrections(adam, step)
    for master in state.flat_masters():
        # PyTorch's fused kernel reads the step from a tensor on the device.
        step_count = step if is_cpu_adam else torch.tensor(float(step), device=master.device)
        moments = {key: torch.zeros_like(master) for key in MOMENT_KEYS}
        state.zero.state[master] = {"step": step_count, **moments}


def _replay_bias_corrections(cpu_adam: Any, steps: int) -> None:
    """Step CPU Adam on a dummy parameter, so that a resumed run equals an uninterrupted one to the last bit.

    It keeps its bias corrections as running products. After a jump in the step it would compute them as powers, which
    round differently.
    """
    dummy = torch.zeros(1)
    dummy.grad = torch.zeros(1)
    real_groups = cpu_adam.param_groups
    cpu_adam.param_groups = [real_groups[0] | {"params": [dummy]}]
    for _ in range(steps):
        cpu_adam.step()
    cpu_adam.param_groups = real_groups
    del cpu_adam.state[dummy]
