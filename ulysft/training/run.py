"""A model under ZeRO, and its steps. This writes nothing: `loop` adds the files, the checkpoints and the stopping."""

import contextlib
import math
import socket
import time
from collections.abc import Iterator
from itertools import count
from typing import Any, Literal, Self

import torch

from ulysft.batch import MicroBatch, StepInfo
from ulysft.checkpoint.log_probs import LogProbs
from ulysft.config import Config
from ulysft.data.row_stream import RowStream
from ulysft.distributed.ranks import Ranks
from ulysft.errors import Failure, UserError
from ulysft.log import ANY_RANK, logger
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.hf.loading import load_model
from ulysft.planning.advice import out_of_memory
from ulysft.runtime import host, no_gpu
from ulysft.runtime.environment import import_deepspeed, prepare_environment
from ulysft.topology import Launch
from ulysft.training.setup import DeviceSetup, RunSpec
from ulysft.units import parse_duration
from ulysft.versions import require_supported
from ulysft.zero.engine import Engine


def join_ranks(config: Config) -> Ranks:
    require_supported()
    prepare_environment()
    _warn_of_idle_gpus()  # before the ranks meet: they will not, if only some nodes have lost theirs
    ranks = Ranks.start(parse_duration(config.train.timeout, "train.timeout"))
    import_deepspeed()  # quietly, before Transformers or PEFT does
    return ranks


def _warn_of_idle_gpus() -> None:
    if Launch.from_environment().local_rank or torch.cuda.is_available():
        return
    found = no_gpu.explain_no_gpu(torch.version.cuda, torch.version.hip)
    if found.present:
        head = f"{socket.gethostname()} has GPUs, but this run is on its CPU, which is hundreds of times slower."
        banner = "\n".join(["=" * 100, f"WARNING: {head}", found.cause, found.hint, "=" * 100])
        logger.warning(banner, extra=ANY_RANK | {"prefix": ""})


class Run:
    """`with Run(config) as run: for record in run.steps(): ...`, on every rank.

    Making one checks and counts; entering it loads the model.
    """

    def __init__(self, config: Config, ranks: Ranks | None = None, spec: RunSpec | None = None) -> None:
        self._exit = contextlib.ExitStack()
        self.ranks = ranks or self._exit.enter_context(join_ranks(config))
        self.spec = spec or RunSpec.count(config, self.ranks)
        self.setup = DeviceSetup.check(self.spec, self.ranks)
        self.config = config = self.setup.estimate.config
        self.plan = self.spec.plan
        self.ds_config = config.deepspeed.resolve(
            self.plan,
            clip=config.train.max_grad_norm,
            hidden_size=self.setup.estimate.model_spec.hidden,
            layer_size=self.setup.sizes.layer_elements(self.setup.dtype),
            bf16=self.setup.dtype == torch.bfloat16,
        )
        self.step = 0  # the last one that is done
        self.position: dict[str, Any] | None = None
        self.reference: LogProbs | None = None  # `reference.py` sets it, for a task that has one

    def __enter__(self) -> Self:
        self.load()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    def close(self) -> None:
        self._exit.close()

    def load(self) -> None:
        setup, ranks, model_spec = self.setup, self.ranks, self.setup.estimate.model_spec
        topology = self.spec.topology
        peers = SequenceParallelGroup(topology.sp, topology.sp_rank, ranks.subgroup(topology.sp))

        def make() -> SequenceParallelModel:
            model = ranks.run_on_all_ranks(
                lambda: load_model(self.config, self.spec.pretrained, setup.dtype), limited=True
            )
            return SequenceParallelModel(
                model, model_spec, self.spec.task, setup.kernels, peers, setup.memory, ranks.device
            )

        if setup.memory.fuse:
            logger.info(
                "Loading the model and compiling its fused operations; a node's first time takes up to a minute."
            )
        with self.explaining_memory():
            self.engine = Engine(self.config, self.ds_config, ranks, make, trains=self.spec.trains)
            self._exit.callback(self.engine.close)
            if self.spec.trains:  # pinning takes long, so it is done once, for the longest micro-batch
                width = -(-self.spec.corpus.seq_len * self.plan.micro_batch_size // peers.size)
                ranks.run_on_all_ranks(lambda: self.engine.model.reserve(width), limited=True)

    def rows(self, split: Literal["train", "eval"]) -> Iterator[MicroBatch]:
        position = self.position if split == "train" else None
        rank, corpus = self.ranks.launch.rank, self.spec.corpus
        stream = RowStream(self.config, rank=rank, split=split, position=position, corpus=corpus, plan=self.plan)
        batches = stream.micro_batches(empty=False)

        def read() -> MicroBatch | None:
            batch = next(batches, None)
            if batch is not None and self.reference is not None:
                if (found := self.reference.find(batch["digests"].numpy())) is None:
                    problem = f"An example beside {batch['examples'][0].source} was not there for the reference model."
                    raise UserError(problem, "Undo what has changed in the data, or set another output_dir.")
                batch["reference"] = torch.from_numpy(found)
            return batch

        # Reading may meet a bad record, a stream's end, or a store that takes an hour to repair. All ranks learn of
        # that before any computes.
        return iter(lambda: self.ranks.run_on_all_ranks(read), None)

    def steps(self) -> Iterator[dict[str, Any]]:
        """Take the steps that are left, giving each one's line of metrics.jsonl."""
        engine, ranks, batches = self.engine, self.ranks, self.rows("train")
        world = ranks.launch.world_size
        while True:
            started, loss = time.perf_counter(), torch.zeros((), dtype=torch.float64, device=ranks.device)
            self._reset_peak()
            batch = next(batches, None)
            if batch is None:
                return
            step = batch["step"]
            weight, done = world / max(1, self.spec.task.denominator(step)), []
            with self.explaining_memory():
                for index in count():
                    engine.begin(last=batch["ends_step"])
                    seed = hash((self.config.train.seed, step.number, index, ranks.launch.rank))
                    share, figures = engine(batch=batch, scale=weight, seed=seed)
                    done.append((len(batch["targets"]), batch if figures else None, figures))
                    engine.backward(share)
                    loss += share.detach()
                    if batch["ends_step"]:
                        break
                    engine.accumulate()
                    batch = next(batches)
                mean = self._finite("loss", sum(ranks.gather(loss.item())) / world, step)
                lr = self.spec.schedule.rate(step.number)
                grad_norm = self._finite("gradient", engine.update(lr), step)
            self.step, self.position = step.number, step.position
            peak = max(ranks.gather(self._peak()))
            targets, logged = self._figures(done)
            seconds = time.perf_counter() - started
            yield {
                "step": step.number,
                "loss": mean,
                **logged,
                "grad_norm": grad_norm,
                "lr": lr,
                "examples": step.examples,
                "tokens": step.tokens,
                "supervised_tokens": step.supervised_tokens,
                "seconds": seconds,
                "peak_memory": peak,
                "tokens_per_second": step.tokens / seconds,
                "flops_per_second": self._useful_flops(step, targets) / seconds,
                **engine.model.load.take(),
            }

    @contextlib.contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            on_device = isinstance(error, torch.OutOfMemoryError)
            if not on_device and not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
                raise
            raise out_of_memory(self.setup.estimate, self.setup.memory, on_gpu=on_device) from None

    def _finite(self, what: str, value: float, step: StepInfo) -> float:
        if math.isfinite(value):
            return value
        problem = f"The {what} of step {step.number} is not finite, so the run stopped before that update."
        hint = "Lower train.lr, try train.precision=fp32, and check that the model's own weights are finite."
        raise self.ranks.agreed(Failure(problem, hint))

    def _figures(self, done: list[tuple[int, Any, dict[str, torch.Tensor]]]) -> tuple[int, dict[str, float]]:
        """From each micro-batch's targets, itself and its figures: the step's targets, and what the task logs."""
        task, own = self.spec.task, [] if self.spec.topology.sp_rank else done
        results = [
            result
            for _, batch, some in own
            if some
            for result in task.results(batch, {name: one.tolist() for name, one in some.items()})
        ]
        counts, found = zip(*self.ranks.gather((sum(targets for targets, *_ in own), results)), strict=True)
        figures = task.summarize([result for some in found for result in some]) if task.step_metrics else {}
        return sum(counts), {name: figures[name] for name in task.step_metrics}

    def _useful_flops(self, step: StepInfo, targets: int) -> float:
        """Matrix products that the loss needs, forward and backward: causal attention, and nothing recomputed."""
        model, sizes = self.engine.model, self.setup.sizes
        model_spec, head = model.model_spec, model.model_spec.hidden * model.model_spec.vocabulary
        total = model.parts.has_logits * (4.0 + 2 * sizes.embedding_trained) * head * targets
        for index, (kind, layer) in enumerate(zip(model_spec.layers, sizes.layers, strict=True)):
            pruned = index == len(model_spec.layers) - 1 and model.mixers[kind.mixer].prunes
            queries = targets / max(1, step.tokens) if pruned else 1
            at_keys = min(1, kind.key_weights / layer.active)
            work = (4 * layer.active + 2 * layer.active_trained) * step.tokens * (at_keys + (1 - at_keys) * queries)
            work += model.mixers[kind.mixer].flops(step.tokens, step.attended) * queries
            total += work if index >= model.lowest else work / 3
        return total

    def _reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats() if self.ranks.device.type == "cuda" else host.reset_peak()

    def _peak(self) -> int:
        return torch.cuda.max_memory_allocated() if self.ranks.device.type == "cuda" else host.peak_resident()
