"""Wraps DeepSpeed's engine: it loads the model partitioned, and runs the backward pass and the optimizer's update."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ulysft.checkpoint.format import ParamShard
from ulysft.config import Config
from ulysft.distributed.ranks import Ranks
from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.lora.adapter_weights import saved_name
from ulysft.model.projections import full_shape
from ulysft.model.submodules import active_copy
from ulysft.runtime.environment import import_deepspeed
from ulysft.zero.adam import make_adam, reset_adam_state
from ulysft.zero.deferred_update import DeferredUpdate
from ulysft.zero.float32_routers import Float32Routers
from ulysft.zero.optimizer_state import SHARD_KEYS, OptimizerState, expecting_known_layout, unknown_layout_error
from ulysft.zero.partitioned_loading import partitioned_as_loaded
from ulysft.zero.zero3 import free_gather_buffers_early, let_reductions_queue, release_recomputed_weights


class Engine:
    """The model under DeepSpeed ZeRO, with its optimizer if it is trained.

    For each micro-batch, call `begin_micro_batch`, the engine itself and `backward`. Then call `update` if that
    micro-batch is the last of its step, and otherwise `accumulate`.

    DeepSpeed is given no sequence-parallel groups, so it averages the gradients of all ranks. The caller weights the
    loss by the world size to turn that into a sum, which is right for any `sp` and for either ZeRO stage.
    """

    def __init__(
        self,
        config: Config,
        ds_config: dict[str, Any],
        ranks: Ranks,
        make_model: Callable[[], SequenceParallelModel],
        *,
        trains: bool,
    ) -> None:
        """Load the model by calling `make_model`, and hand it to DeepSpeed. All ranks must do this together."""
        deepspeed = import_deepspeed()
        self.stage = config.deepspeed.stage
        self._ranks = ranks
        self._has_updated = False
        self._deferred_update: DeferredUpdate | None = None

        deepspeed.init_distributed(dist_backend=torch.distributed.get_backend(), dist_init_required=False)
        # ZeRO reduces on a copy of the world's process group. If DeepSpeed made that copy, it would have the backend's
        # default timeout and not the run's.
        world_group = ranks.new_world_group()
        deepspeed.utils.groups._WORLD_GROUP = world_group

        ds_config = copy.deepcopy(ds_config)
        with partitioned_as_loaded(ds_config) if self.stage == 3 else contextlib.nullcontext():
            self.model = make_model()
        self._routers = Float32Routers(self.model, trains=trains)
        # The full shape of each trained parameter, by its name in a checkpoint.
        self.shapes = {
            saved_name(name): full_shape(parameter)
            for name, parameter in self.model.model.named_parameters()
            if parameter.requires_grad
        }

        if self.stage == 3:
            # As a leaf, a layer is gathered as one unit, whichever of its submodules this rank's data happens to run.
            layer_classes = {type(layer) for layer in self.model.submodules.layers}
            deepspeed.utils.set_z3_leaf_modules(self.model, list(layer_classes))
            # A module after the layers runs tile by tile too, and ranks differ in their numbers of tiles.
            for name in self.model.model_spec.final_modules:
                module = active_copy(self.model.submodules.decoder.get_submodule(name))
                if list(module.children()):
                    deepspeed.utils.set_z3_leaf_module(module, True)
        self._adam = make_adam(config, self.model) if trains else None
        self._engine = self._initialize_deepspeed(ds_config, trains=trains)
        if self.stage == 3:
            free_gather_buffers_early(self.model)
        if trains:
            self._prepare_training(world_group, overlaps_update=config.deepspeed.overlaps_update)

    def __call__(self, **inputs: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the model's forward pass."""
        return self._engine(**inputs)

    def train(self, mode: bool) -> None:
        """Switch between training and evaluation mode, as `nn.Module.train` does."""
        self._engine.train(mode)

    def begin_micro_batch(self, last: bool) -> None:
        """Begin a micro-batch, and say whether it is the last of its step.

        DeepSpeed would otherwise count micro-batches to find the last, but some steps have fewer than others.
        """
        self._engine.set_gradient_accumulation_boundary(last)

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass. The loss must already be scaled to its share of the whole step's loss."""
        self.finish_deferred_update()
        self._engine.backward(loss, scale_wrt_gas=False)

    def accumulate(self) -> None:
        """End a micro-batch that is not the last of its step. No weights change."""
        self._engine.step()

    def update(self, lr: float) -> float:
        """End a step by updating the weights, and return the gradient's norm before clipping.

        If the gradient is not finite, this returns NaN and changes nothing.
        """
        for group in self._engine.optimizer.param_groups:
            group["lr"] = lr
        with self._deferred_update.deferring() if self._deferred_update else contextlib.nullcontext():
            self._engine.step()
        self._routers.mark_stale()
        if self._engine.optimizer.overflow:
            return math.nan
        if not self._has_updated:
            self.finish_deferred_update()
            self._ranks.run_on_all_ranks(self._require_moments)
            self._has_updated = True
        return float(self._engine.get_global_grad_norm())

    def param_shards(self) -> Iterator[ParamShard]:
        """Yield this rank's shard of each trained parameter, as views of the master weights and Adam's moments."""
        self.finish_deferred_update()
        yield from self._optimizer_state().param_shards()

    def restore(self, step: int, fill: Callable[[ParamShard], None]) -> None:
        """Set the optimizer and the weights to their state after `step`. `fill` writes each shard's saved values."""
        self.finish_deferred_update()
        state = self._optimizer_state()
        reset_adam_state(self._adam, state, step)
        for shard in state.param_shards():
            fill(shard)
        state.copy_masters_to_model()
        self._routers.mark_stale()

    def copy_trained_weights(self) -> list[Tensor]:
        """Return a copy, on the host, of this rank's shards of the trained weights, for `using_weights`."""
        return [shard.tensors["weight"].to("cpu", copy=True) for shard in self.param_shards()]

    @contextlib.contextmanager
    def using_weights(self, weights: list[Tensor]) -> Iterator[None]:
        """Inside this context, the model computes with earlier weights. All ranks enter it, and between two steps."""
        self._swap_trained_weights(weights)
        yield
        self._swap_trained_weights(weights)

    def gathered(self, module: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a module's parameters can be read in full. All ranks enter it."""
        return import_deepspeed().zero.GatheredParameters(list(module.parameters()), enabled=self.stage == 3)

    @torch.no_grad()
    def _swap_trained_weights(self, weights: list[Tensor]) -> None:
        for shard, other in zip(self.param_shards(), weights, strict=True):
            master = shard.tensors["weight"]
            current = master.to("cpu", copy=True)
            master.copy_(other)
            other.copy_(current)
        self._optimizer_state().copy_masters_to_model()
        self._routers.mark_stale()

    def close(self) -> None:
        """Remove DeepSpeed's hooks, which would keep the model alive for the rest of the process."""
        if self._engine is not self.model:
            self._engine.destroy()
        import_deepspeed().utils.groups._WORLD_GROUP = None  # `Ranks` destroys that group together with its others.

    def _initialize_deepspeed(self, ds_config: dict[str, Any], *, trains: bool) -> Any:
        """Return DeepSpeed's engine, or the model itself where ZeRO-2 would have nothing to partition."""
        model = self.model
        # DeepSpeed casts the buffers along with the weights, so they are put back afterwards. In bf16, the rotary
        # frequencies would be off by whole revolutions at position 100,000.
        original_buffers = [
            (module, name, buffer.to(model.device, copy=True))
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        engine: Any = model
        if trains or self.stage == 3:
            engine, *_ = import_deepspeed().initialize(model=model, optimizer=self._adam, config=ds_config)
        else:
            model.to(model.device)
        for module, name, buffer in original_buffers:
            setattr(module, name, buffer)
        return engine

    def _prepare_training(self, world_group: Any, *, overlaps_update: bool) -> None:
        """Adjust ZeRO-3's backward pass, check DeepSpeed's private state, and set up the deferred update."""
        if self.stage == 3:
            release_recomputed_weights(self.model, self.model.submodules.layers)
            let_reductions_queue(self._engine.optimizer, self.model.submodules.layers)
        self._check_private_state(world_group)

        def make_deferred_update() -> DeferredUpdate:
            with expecting_known_layout():
                return DeferredUpdate(self._engine.optimizer, self.model)

        if overlaps_update:
            self._deferred_update = self._ranks.run_on_all_ranks(make_deferred_update)
        self._routers.follow(self._read_master)

    def _read_master(self, parameter: Any, out: Tensor) -> None:
        """Write a parameter's full master weight into `out`. All ranks call this."""
        if self._deferred_update:
            self._deferred_update.update_parameters([parameter])
        self._optimizer_state().write_local_master(parameter, out.zero_())
        torch.distributed.all_reduce(out)

    def _check_private_state(self, world_group: Any) -> None:
        """Rehearse, to no effect, what an update, a save and a resume will do with DeepSpeed's private attributes.

        DeepSpeed promises none of them. A release that has changed one should fail now, and not hours into the run.
        """

        def count_local_masters() -> int:
            with expecting_known_layout():
                zero = self._engine.optimizer
                if zero.dp_process_group is not world_group:
                    raise ValueError("ZeRO has created a separate process group")
                if zero.sequence_parallel_size != 1:
                    raise ValueError("ZeRO scales gradients by sequence_parallel_size")
                _ = zero.overflow, self._engine.get_global_grad_norm()  # `update` will read these.
                return sum(len(shard.tensors["weight"]) for shard in self.param_shards())

        def copy_masters_to_model() -> None:
            with expecting_known_layout():
                self._optimizer_state().copy_masters_to_model()

        local_count = self._ranks.run_on_all_ranks(count_local_masters)
        held_count = sum(self._ranks.gather(local_count))
        trained_count = sum(map(math.prod, self.shapes.values()))
        if held_count != trained_count:
            error = unknown_layout_error(f"the ranks hold {held_count:,} of {trained_count:,} master weights")
            raise self._ranks.shared_failure(error)
        self._ranks.run_on_all_ranks(copy_masters_to_model)

    def _require_moments(self) -> None:
        """Check that Adam's moments can be found, which is possible only after the first update.

        Otherwise checkpoints would be saved without them, and that would show only when one is needed.
        """
        if any(shard.tensors.keys() != SHARD_KEYS for shard in self.param_shards()):
            raise unknown_layout_error("Adam's moments are not in the optimizer's state")

    def _optimizer_state(self) -> OptimizerState:
        return OptimizerState(self._engine.optimizer, self.stage, self.model.model)

    def finish_deferred_update(self) -> None:
        """Complete an offloaded update that would otherwise overlap the next step. All ranks call this."""
        if self._deferred_update:
            self._deferred_update.finish()
