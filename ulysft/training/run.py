"""A run's model under DeepSpeed, with its ranks and its data. `trainer.py` takes the steps and writes the files."""

import contextlib
import math
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor

from ulysft.batch import MicroBatch
from ulysft.config import Config
from ulysft.data.row_stream import RowStream
from ulysft.distributed.ranks import Ranks
from ulysft.errors import Failure, UserError, suggest
from ulysft.log import ANY_RANK, logger
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.hf.loading import load_model
from ulysft.model.lora.adapter_weights import saved_name
from ulysft.planning.advice import out_of_memory
from ulysft.runtime import no_gpu
from ulysft.runtime.environment import import_deepspeed, prepare_environment
from ulysft.tasks.base import Result
from ulysft.topology import Launch
from ulysft.training.setup import DeviceSetup, RunSpec
from ulysft.units import parse_duration
from ulysft.versions import require_supported
from ulysft.zero.engine import Engine


def join_ranks(config: Config) -> Ranks:
    """Set this process up for training, and connect it to the other ranks."""
    require_supported()
    prepare_environment()
    _warn_of_idle_gpus()  # This comes first, because the ranks will not meet if only some nodes have lost their GPUs.
    ranks = Ranks.start(parse_duration(config.train.timeout, "train.timeout"))
    import_deepspeed()  # This imports it quietly, before Transformers or PEFT does.
    return ranks


def _warn_of_idle_gpus() -> None:
    if Launch.from_environment().local_rank or torch.cuda.is_available():
        return
    diagnosis = no_gpu.explain_no_gpu(torch.version.cuda, torch.version.hip)
    if diagnosis.has_gpus:
        headline = f"{socket.gethostname()} has GPUs, but this run is on its CPU, which is hundreds of times slower."
        banner = "\n".join(["=" * 100, f"WARNING: {headline}", diagnosis.cause, diagnosis.hint, "=" * 100])
        logger.warning(banner, extra=ANY_RANK | {"prefix": ""})


class StoppedWhileWaiting(Failure):
    """All ranks raise this if the run is asked to stop while it waits for rollouts. `problem` is the reason to stop."""


class Rollouts(Protocol):
    """Samples the data of a task that trains on the model's own answers. All ranks call each method."""

    def micro_batches(self) -> Iterator[MicroBatch]:
        """Yield the micro-batches of the remaining steps. A step is sampled when its first one is asked for."""

    def check_step(self, metrics: dict[str, float]) -> None:
        """Raise `UserError`, before the update, if the task's metrics show that the rollouts are of another policy."""

    def end_step(self) -> dict[str, Any]:
        """Publish the weights that the latest step has made, and return the metrics of that step's rollouts."""

    def evaluate(self) -> list[Result]:
        """Sample and score answers to the evaluation prompts, and return a result for each."""

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        """Reduce the results of `evaluate` to metrics, including a `loss`."""


class Run:
    """Each rank creates a `Run`, which checks and plans the run. `load_model`, or `with`, then loads the weights."""

    engine: Engine
    export_weights: Callable[[Path], None]  # A trainer sets this. It exports the current weights to a new folder.
    save_checkpoint: Callable[[], object]  # A trainer sets this too. All ranks may call it between two steps.

    def __init__(self, config: Config, ranks: Ranks | None = None, spec: RunSpec | None = None) -> None:
        self._cleanup = contextlib.ExitStack()
        self.ranks = ranks or self._cleanup.enter_context(join_ranks(config))
        self.spec = spec or RunSpec.resolve(config, self.ranks)
        self.setup = DeviceSetup.prepare(self.spec, self.ranks)
        self.config = self.setup.memory_model.config  # In these settings, ds_config names the JSON that was chosen.
        self.plan = self.spec.plan
        self.ds_config = self.config.deepspeed.resolve(
            self.plan,
            clip=self.config.train.max_grad_norm,
            hidden_size=self.setup.memory_model.model_spec.hidden_size,
            layer_size=self.setup.param_counts.layer_elements(self.setup.dtype),
            bf16=self.setup.dtype == torch.bfloat16,
        )
        self.step = 0  # The last step that is done.
        self.position: dict[str, Any] | None = None  # Where the data continues after that step.
        # `Task.before_training` may add functions here, which complete each micro-batch in place as it is read.
        self.batch_hooks: list[Callable[[MicroBatch], None]] = []
        self.rollouts: Rollouts | None = None  # `Task.before_training` sets this, if the task samples its own data.
        self._is_loaded = False

    def __enter__(self) -> Self:
        self.load_model()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    def close(self) -> None:
        self._cleanup.close()

    def on_close(self, callback: Callable[[], object]) -> None:
        self._cleanup.callback(callback)

    def load_model(self) -> None:
        """Load the weights and start DeepSpeed, unless that is done already."""
        if self._is_loaded:
            return
        setup, spec, ranks = self.setup, self.spec, self.ranks
        sp_group = SequenceParallelGroup(spec.topology.sp, spec.topology.sp_rank, ranks.new_sp_group(spec.topology.sp))

        def make_model() -> SequenceParallelModel:
            placement = setup.memory_model.expert_placement(setup.memory, ranks.launch.rank)
            load = partial(load_model, self.config, spec.pretrained, setup.dtype, packed_experts=placement)
            model = ranks.run_on_all_ranks(load, limited=True)
            model_spec = setup.memory_model.model_spec
            return SequenceParallelModel(
                model, model_spec, spec.task, setup.kernels, sp_group, setup.memory, ranks.device
            )

        if setup.memory.fuse:
            logger.info(
                "Loading the model and compiling its fused operations. "
                "The first compilation on a node takes up to a minute."
            )
        with self.explaining_out_of_memory():
            self.engine = Engine(self.config, self.ds_config, ranks, make_model, trains=spec.trains)
            self._cleanup.callback(self.engine.close)
            if spec.trains:  # Pinning host memory is slow, so it is done once, for the longest micro-batch.
                most_local_tokens = math.ceil(spec.corpus.seq_len * self.plan.micro_batch_size / spec.topology.sp)
                ranks.run_on_all_ranks(lambda: self.engine.model.reset_offloader(most_local_tokens), limited=True)
        self._is_loaded = True

    def micro_batches(self, split: Literal["train", "eval"]) -> Iterator[MicroBatch]:
        """Iterate over this rank's slices of the remaining training steps, or of the evaluation data."""
        if self.rollouts is not None and split == "train":
            return self.rollouts.micro_batches()
        stream = RowStream(
            self.config,
            rank=self.ranks.launch.rank,
            split=split,
            position=self.position if split == "train" else None,
            corpus=self.spec.corpus,
            plan=self.plan,
        )
        batches = stream.micro_batches(empty=False)

        def read_next() -> MicroBatch | None:
            batch = next(batches, None)
            if batch is not None:
                for hook in self.batch_hooks:
                    hook(batch)
            return batch

        # Reading may meet a bad record or the end of a stream. All ranks learn of that before any of them computes.
        return iter(lambda: self.ranks.run_on_all_ranks(read_next), None)

    def gather_parameter(self, name: str, kind: str = "weight") -> Tensor:
        """Assemble a trained parameter, or its `exp_avg` or `exp_avg_sq`, on the host. All ranks call this.

        An element that no rank holds would be NaN.
        """
        shapes, name = self.engine.shapes, saved_name(name)
        if name not in shapes:
            hint = "Pass the name of a parameter in `model.named_parameters()` that requires a gradient."
            raise UserError(f"{name} is not a trained parameter.{suggest(name, shapes)}", hint)
        local_shards = [
            (shard.start, shard.tensors[kind].cpu().numpy())
            for shard in self.engine.param_shards()
            if shard.name == name
        ]
        parameter = torch.full(shapes[name], math.nan)
        for shards_of_rank in self.ranks.gather(local_shards):
            for start, values in shards_of_rank:
                parameter.view(-1)[start : start + len(values)] = torch.from_numpy(values)
        return parameter

    @contextlib.contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Turn an out-of-memory error of the GPU or the host into a message that says which settings to change."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            on_gpu = isinstance(error, torch.OutOfMemoryError)
            # PyTorch's CPU allocator raises a plain RuntimeError, which only its text tells from others.
            on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
            if not (on_gpu or on_host):
                raise
            raise out_of_memory(self.setup.memory_model, self.setup.memory, on_gpu=on_gpu) from None
