"""DeepSpeed: loading the model partitioned, the update, and reaching this rank's share of the optimizer's state."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ulysft import versions
from ulysft.checkpoint.format import ParamShard
from ulysft.config import Config
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.lora.adapter_weights import saved_name
from ulysft.model.projections import decays
from ulysft.runtime.environment import import_deepspeed
from ulysft.shipped import shipped
from ulysft.zero.deferred_update import DeferredUpdate
from ulysft.zero.partitioned_loading import partitioned_as_loaded
from ulysft.zero.zero3 import free_gather_buffers_early, let_reductions_queue, release_recomputed_weights

_STATE = {"weight", "exp_avg", "exp_avg_sq"}


class Engine:
    """DeepSpeed gets no sequence-parallel groups, so it averages the gradients of all ranks. The loss is weighted by
    the world size to make that a sum, which is right for any `sp` and either ZeRO stage.
    """

    def __init__(
        self,
        config: Config,
        values: dict[str, Any],
        ranks: Ranks,
        make: Callable[[], SequenceParallelModel],
        *,
        trains: bool,
    ) -> None:
        deepspeed = import_deepspeed()
        self.stage = config.deepspeed.stage
        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), dist_init_required=False)
        # ZeRO reduces on a copy of the world's group, which DeepSpeed would make with the backend's own time-out.
        world = deepspeed.utils.groups._WORLD_GROUP = ranks.copy_of_world()
        values = copy.deepcopy(values)
        with partitioned_as_loaded(values) if self.stage == 3 else contextlib.nullcontext():
            self.model = model = make()
        self.shapes = {saved_name(name): _shape(p) for name, p in model.model.named_parameters() if p.requires_grad}

        if self.stage == 3:
            deepspeed.utils.set_z3_leaf_modules(model, list({type(layer) for layer in model.parts.layers}))
        self._adam = _adam(config, model) if trains else None
        # DeepSpeed casts buffers with the weights, and bf16 frequencies are off by whole turns at position 100,000.
        buffers = [(owner, *named) for owner in model.modules() for named in owner.named_buffers(recurse=False)]
        buffers = [(owner, name, buffer.to(model.device, copy=True)) for owner, name, buffer in buffers]
        self._engine: Any = model
        if trains or self.stage == 3:
            self._engine, *_ = deepspeed.initialize(model=model, optimizer=self._adam, config=values)
        else:
            model.to(model.device)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        self._ranks, self._updated = ranks, False
        if self.stage == 3:
            free_gather_buffers_early(model)
        if trains and self.stage == 3:
            release_recomputed_weights(model, model.parts.layers)
            let_reductions_queue(self._engine.optimizer, model.parts.layers)
        self._deferred: DeferredUpdate | None = None
        if trains:
            self._try_private_state(world)
        if trains and config.deepspeed.overlaps_update:
            self._deferred = ranks.run_on_all_ranks(
                _as_user_error()(lambda: DeferredUpdate(self._engine.optimizer, model))
            )

    def __call__(self, **inputs: Any) -> tuple[Tensor, dict[str, Tensor]]:
        return self._engine(**inputs)

    def train(self, mode: bool) -> None:
        self._engine.train(mode)

    def begin(self, last: bool) -> None:
        """Begin a micro-batch. DeepSpeed would count them to find a step's last, and some steps have fewer."""
        self._engine.set_gradient_accumulation_boundary(last)

    def backward(self, loss: Tensor) -> None:
        self._finish_update()
        self._engine.backward(loss, scale_wrt_gas=False)  # the loss is already a share of the whole step's

    def accumulate(self) -> None:
        """End a micro-batch that is not its step's last."""
        self._engine.step()

    def update(self, lr: float) -> float:
        """End a step. Gives the gradient's norm before clipping; if that is not finite, nothing was changed."""
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        with self._deferred.deferring() if self._deferred else contextlib.nullcontext():
            self._engine.step()
        if self._engine.optimizer.overflow:
            return math.nan
        if not self._updated:
            self._finish_update()
            self._ranks.run_on_all_ranks(self._require_moments)
            self._updated = True
        return float(self._engine.get_global_grad_norm())

    def param_shards(self) -> Iterator[ParamShard]:
        self._finish_update()
        zero = self._engine.optimizer
        for name, parameter in self.model.model.named_parameters():
            if not parameter.requires_grad:
                continue
            if self.stage == 3:
                group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
                start = torch.distributed.get_rank() * size
                count = min(size, parameter.ds_numel - start)  # the rest is padding
            elif mapping := parameter._hp_mapping:
                group, start = mapping.param_group_index, mapping.lp_fragment_address.start
                offset, count = mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel
            else:
                continue
            flat = self._masters()[group]
            moments = {kind: state for kind, state in zero.state.get(flat, {}).items() if kind.startswith("exp_avg")}
            if count > 0:
                views = {kind: whole.detach()[offset : offset + count] for kind, whole in moments.items()}
                yield ParamShard(saved_name(name), start, {"weight": flat.detach()[offset : offset + count], **views})

    def restore(self, step: int, fill: Callable[[ParamShard], None]) -> None:
        """Set the state to that after `step`. `fill` writes into each fragment."""
        self._finish_update()
        zero, fused = self._engine.optimizer, isinstance(self._adam, torch.optim.AdamW)
        if not fused:
            _wind_forward(self._adam, step)
        for flat in self._masters():
            count = torch.tensor(float(step), device=flat.device) if fused else step
            moments = {kind: torch.zeros_like(flat) for kind in ("exp_avg", "exp_avg_sq")}
            zero.state[flat] = {"step": count, **moments}
        for fragment in self.param_shards():
            fill(fragment)
        self._take_masters()

    def close(self) -> None:
        """DeepSpeed's hooks would keep the model alive for the rest of the process."""
        if self._engine is not self.model:
            self._engine.destroy()
        import_deepspeed().utils.groups._WORLD_GROUP = None  # it ends with the ranks' other groups

    def _finish_update(self) -> None:
        if self._deferred:
            self._deferred.finish()

    def _try_private_state(self, world: Any) -> None:
        """Do now, to no effect, what an update, a save and a resume will do: DeepSpeed promises none of these names."""
        ranks = self._ranks

        def look() -> int:
            with _as_user_error():
                zero = self._engine.optimizer
                if zero.dp_process_group is not world:
                    raise ValueError("ZeRO has made a process group of its own")
                if zero.sequence_parallel_size != 1:
                    raise ValueError("ZeRO scales gradients by sequence_parallel_size")
                _ = zero.overflow, self._engine.get_global_grad_norm()
                return sum(len(fragment.tensors["weight"]) for fragment in self.param_shards())

        held, trained = sum(ranks.gather(ranks.run_on_all_ranks(look))), sum(map(math.prod, self.shapes.values()))
        if held != trained:
            raise ranks.agreed(_changed(f"the ranks hold {held:,} of {trained:,} master weights"))
        ranks.run_on_all_ranks(_as_user_error()(self._take_masters))

    def _require_moments(self) -> None:
        """They exist only after the first update. A checkpoint without them would fail only when it is needed."""
        if any(fragment.tensors.keys() != _STATE for fragment in self.param_shards()):
            raise _changed("Adam's moments are not in the optimizer's state")

    @torch.no_grad()
    def _take_masters(self) -> None:
        """Set the weights that the model computes with to the optimizer's float32 ones."""
        zero = self._engine.optimizer
        if self.stage == 2:
            zero.update_lp_params()
            return
        zero._partition_all_parameters()
        for group in range(len(self._masters())):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)

    def _masters(self) -> list[Tensor]:
        zero = self._engine.optimizer
        return zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups


def _changed(what: str) -> UserError:
    (wanted,) = (one for one in versions.requirements() if one.name == "deepspeed")
    return UserError(
        f"DeepSpeed {versions.installed('deepspeed')} is not laid out as ulysft expects ({what}), so a run could not "
        "save or resume.",
        f"Install another release of {wanted}, such as the one in {shipped('constraints.txt')}.",
    )


@contextlib.contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _changed(f"{type(error).__name__}: {error}") from None


def _adam(config: Config, model: SequenceParallelModel) -> torch.optim.Optimizer:
    train = config.train
    decayed: dict[float, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decayed.setdefault(train.weight_decay if decays(model, name) else 0.0, []).append(parameter)
    groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in decayed.items()]
    options: dict[str, Any] = {"lr": 0.0, "betas": train.adam_betas, "eps": train.adam_eps}
    if config.deepspeed.uses_cpu_adam:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return DeepSpeedCPUAdam(groups, adamw_mode=True, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


def _wind_forward(adam: Any, steps: int) -> None:
    """cpu_adam keeps its bias corrections as running products, which round otherwise than the powers that it would
    start from. Stepping it on a dummy makes a resumed run equal to the last bit.
    """
    dummy, groups = torch.zeros(1), adam.param_groups
    dummy.grad = torch.zeros(1)
    adam.param_groups = [groups[0] | {"params": [dummy]}]
    for _ in range(steps):
        adam.step()
    adam.param_groups = groups
    del adam.state[dummy]


def _shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
