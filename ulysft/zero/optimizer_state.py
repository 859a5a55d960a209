"""Finds this rank's shards of the float32 master weights and Adam's moments inside a ZeRO optimizer.

This relies on private attributes of DeepSpeed, so `Engine` rehearses it at the start of a run.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft import versions
from ulysft.checkpoint.format import ParamShard
from ulysft.errors import UserError
from ulysft.model.lora.adapter_weights import saved_name
from ulysft.shipped import shipped

MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
# These are the tensors of a `ParamShard` once there has been an update.
SHARD_KEYS = {"weight", *MOMENT_KEYS}


class _ShardLocation(NamedTuple):
    """Where this rank's shard of one parameter lies."""

    group: int  # The index of the flat master tensor that holds it.
    offset: int  # Its start in that tensor.
    numel: int  # Its number of elements, which is not positive if this rank has only padding.
    start: int  # Its start in the full, flattened parameter.


@dataclass(frozen=True)
class OptimizerState:
    """A view of a ZeRO optimizer's state that is the same for stages 2 and 3.

    ZeRO lays this rank's shards of many parameters end to end, in one flat master tensor for each of its groups. Adam
    sees only those flat tensors, and keeps its moments in the same layout.
    """

    zero: Any  # DeepSpeed's ZeRO optimizer.
    stage: int
    model: nn.Module  # The Transformers or PEFT model, which gives the parameters their names.

    def flat_masters(self) -> list[Tensor]:
        """Return this rank's flat float32 master weights, one tensor for each of ZeRO's groups."""
        if self.stage == 3:
            return self.zero.fp32_partitioned_groups_flat
        return self.zero.single_partition_of_fp32_groups

    def param_shards(self) -> Iterator[ParamShard]:
        """Yield this rank's shard of each trained parameter, as views. The moments exist only after an update."""
        for name, parameter in self.model.named_parameters():
            location = self._locate(parameter) if parameter.requires_grad else None
            if location is None:
                continue
            master = self.flat_masters()[location.group]
            adam_state = self.zero.state.get(master, {})
            flat_tensors = {"weight": master} | {key: adam_state[key] for key in adam_state if key in MOMENT_KEYS}
            if location.numel > 0:
                elements = slice(location.offset, location.offset + location.numel)
                views = {key: flat.detach()[elements] for key, flat in flat_tensors.items()}
                yield ParamShard(saved_name(name), location.start, views)

    def write_local_master(self, parameter: Any, full: Tensor) -> None:
        """Copy this rank's shard of a parameter's master weight to its place in a tensor of the full shape."""
        location = self._locate(parameter)
        if location is not None and location.numel > 0:
            shard = self.flat_masters()[location.group].detach().narrow(0, location.offset, location.numel)
            full.view(-1).narrow(0, location.start, location.numel).copy_(shard, non_blocking=True)

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        """Set the weights that the model computes with to the master weights, as an update does at its end."""
        zero = self.zero
        if self.stage == 2:
            zero.update_lp_params()
            return
        zero._partition_all_parameters()
        for group in range(len(self.flat_masters())):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        # ZeRO-3 keeps small parameters gathered at all times.
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)

    def _locate(self, parameter: Any) -> _ShardLocation | None:
        """Find this rank's shard of a trained parameter. Under ZeRO-2, most parameters lie wholly on other ranks."""
        if self.stage == 3:
            group, offset, padded_count = self.zero.grad_position[self.zero.get_param_id(parameter)]
            start = torch.distributed.get_rank() * padded_count
            return _ShardLocation(group, offset, min(padded_count, parameter.ds_numel - start), start)
        # In DeepSpeed's names, `hp` is the high-precision master, and `lp` is the model's parameter.
        mapping = parameter._hp_mapping
        if not mapping:
            return None
        in_master = mapping.hp_fragment_address
        start = mapping.lp_fragment_address.start
        return _ShardLocation(mapping.param_group_index, in_master.start, in_master.numel, start)


def unknown_layout_error(detail: str) -> UserError:
    """Return the error for a release of DeepSpeed whose private state is not what this package expects."""
    (requirement,) = (requirement for requirement in versions.requirements() if requirement.name == "deepspeed")
    return UserError(
        f"The internals of DeepSpeed {versions.installed_version('deepspeed')} are not what ulysft expects ({detail}), "
        "so the run would not be able to save or resume.",
        f"Install a different release of {requirement}, such as the one in {shipped('constraints.txt')}.",
    )


@contextlib.contextmanager
def expecting_known_layout() -> Iterator[None]:
    """Turn the exceptions that a changed private attribute of DeepSpeed would cause into `unknown_layout_error`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise unknown_layout_error(f"{type(error).__name__}: {error}") from None
