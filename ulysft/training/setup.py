"""The preparations that need real ranks and devices. The checks that need neither are in `planning/preflight.py`."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import torch

from ulysft.batch import Segment
from ulysft.config import Config
from ulysft.data.corpus import Corpus
from ulysft.data.row_stream import RowStream
from ulysft.data.sources import versions
from ulysft.data.sources.find import list_remote
from ulysft.data.sources.remote import Listings
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.export.verification import verify_model
from ulysft.migrations import digest_for_identity
from ulysft.mixers.registry import Kernels, choose_kernels
from ulysft.model.hf.frozen_model import FrozenModel, blaming_the_reference, reference_model
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.planning.footprint import Footprint, Hardware
from ulysft.planning.gpu_specs import DEFAULT_GPU, GPU_SPECS, gpu_spec_named
from ulysft.planning.memory import MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.preflight import Inputs, preflight
from ulysft.planning.resolved_run import ResolvedRun
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files, weights_digest
from ulysft.remote.hub import Commits
from ulysft.runtime import host
from ulysft.runtime.environment import no_warnings
from ulysft.steps import Schedule, StepPlan
from ulysft.tasks import Task
from ulysft.topology import Topology
from ulysft.tracking.clients import CLIENTS
from ulysft.units import GIB
from ulysft.versions import require_supported
from ulysft.zero import cpu_adam
from ulysft.zero.schema_check import check_schema

# A digest of the weights of the "base" model, the "adapter" and the "reference". It is None where there are none.
Digests = dict[str, str | None]

# What this process's CUDA context has taken of the GPU by now. The plan counts the context itself, so this is added
# back to the free memory.
_CONTEXT_SO_FAR = GIB


@dataclass(frozen=True)
class RunSpec(ResolvedRun):
    """A resolved run on which all ranks have agreed, with the versions of its weights and files."""

    corpus: Corpus
    plan: StepPlan
    topology: Topology
    base_weights_digest: str | None  # The digest of the pretrained weights.
    adapter_weights_digest: str | None  # The digest of the weights of `model.adapter`.
    reference_weights_digest: str | None  # The digest of the reference model's weights.
    full_digests: Digests  # These equal the three digests above, unless the run began in format 1.
    commits: Commits  # The commits of the models and data sets on the hub.
    streamed_file_versions: list[str]  # The version of each file of a stream.

    @classmethod
    def resolve(
        cls,
        config: Config,
        ranks: Ranks,
        *,
        resumed_rows_per_step: int | None = None,
        commits: Commits | None = None,
        evaluated_model: Pretrained | None = None,
    ) -> Self:
        """Run the preflight checks on all ranks, verify the weights, and make sure that all ranks see the same run.

        With `evaluated_model`, the run only evaluates that model. `commits` are those that a resumed run began with.
        """
        trains = evaluated_model is None
        # The command line has checked this already, unless a launcher or a Python program started the ranks.
        ranks.run_on_all_ranks(partial(check_schema, config))
        listings = ranks.run_on_rank0(partial(_query_servers, config, dict(commits or {}), trains=trains))
        _require_optional_packages(config, ranks, trains=trains)
        run = preflight(
            config,
            _measure_hardware(ranks),
            Inputs.ALL,
            ranks,
            evaluated_model=evaluated_model,
            listings=listings,
            resumed_rows_per_step=resumed_rows_per_step,
        )
        corpus, plan = run.corpus, run.plan
        assert corpus is not None and plan is not None
        streamed_files = ranks.run_on_rank0(
            lambda: versions.stream_file_versions(corpus.stream.files if corpus.stream else [])
        )
        digests, full_digests = _weight_digests(run.config, run.pretrained, run.reference, ranks, trains=trains)
        _require_agreement(ranks, corpus, plan, full_digests)
        inherited = {field.name: getattr(run, field.name) for field in fields(run)}
        return cls(
            **inherited,
            topology=Topology(ranks.launch.rank, ranks.launch.world_size, plan.sequence_parallel),
            base_weights_digest=digests["base"],
            adapter_weights_digest=digests["adapter"],
            reference_weights_digest=digests["reference"],
            full_digests=full_digests,
            commits=listings.commits,
            streamed_file_versions=streamed_files,
        )

    @cached_property
    def task(self) -> Task:
        return self.config.get_task()

    @property
    def schedule(self) -> Schedule:
        return self.config.schedule(self.plan.max_steps)

    @property
    def eval_data_digest(self) -> str | None:
        """The digest of the evaluation data, if there is any."""
        return self.corpus.evaluation.meta["content"] if self.corpus.evaluation else None


def _query_servers(config: Config, commits: Commits, *, trains: bool) -> Listings:
    """Pin the models to commits, and list the remote data.

    One rank does this for the whole job, because the hub limits requests and a branch may move while the ranks start.
    """
    with no_warnings():  # `preflight` reads the models again, and warns then.
        if trains:
            Pretrained.read(config.model, commits)
        if config.get_task().reference_name:
            reference_model(config, commits)
    return list_remote(config, commits, eval_only=not trains)


def _require_optional_packages(config: Config, ranks: Ranks, *, trains: bool) -> None:
    """Refuse a run that needs a package which is missing here. A plan does not, as it may be made on any machine."""
    if trains:
        for tracker in sorted(CLIENTS.keys() & config.train.report_to):
            ranks.run_on_rank0(partial(require_supported, tracker))
    if config.model.load_in_4bit:
        ranks.run_on_all_ranks(partial(require_supported, "qlora"))
    if config.train.precision == "fp8":
        ranks.run_on_all_ranks(partial(require_supported, "fp8"))


def _require_agreement(ranks: Ranks, corpus: Corpus, plan: StepPlan, digests: Digests) -> None:
    """Refuse a run in which some rank has other data, steps or weights than rank 0."""
    local_view = ranks.run_on_all_ranks(lambda: (corpus.fingerprint, plan, digests))
    views = ranks.gather(local_view)
    for rank, view in enumerate(views):
        if view != views[0]:
            hint = "Make sure that all nodes have the same files and start the same number of ranks."
            raise ranks.shared_failure(
                UserError(f"Rank {rank} sees different data, weights or settings than rank 0.", hint)
            )


def _weight_digests(
    config: Config, model: Pretrained, reference: FrozenModel | None, ranks: Ranks, *, trains: bool
) -> tuple[Digests, Digests]:
    """Verify the base, the adapter and the reference. Return their digests for the identity, and the full ones."""
    # A resumed run of release 0.1.0 is compared with its own digests, whatever it had combined.
    verifies = not (trains and config.began_in_format_1)

    def compute() -> tuple[Digests, Digests]:
        files: dict[str, list[Path]] = {"base": [], "adapter": model.adapter.files if model.adapter else []}
        if config.model.init == "pretrained":
            files["base"] = weight_files(model.source)
            if verifies:
                verify_model(model)
        with blaming_the_reference(config):
            files["reference"] = reference.files() if reference else []
            if reference and verifies:
                verify_model(reference.pretrained)
        digests = {role: digest_for_identity(paths, config) if paths else None for role, paths in files.items()}
        if not config.began_in_format_1:
            return digests, digests
        return digests, {role: weights_digest(paths) if paths else None for role, paths in files.items()}

    return ranks.run_once_per_node(compute)


@dataclass(frozen=True)
class DeviceSetup:
    """How this rank computes the run: its kernels, its precision and its memory settings."""

    kernels: Kernels
    dtype: torch.dtype
    memory: MemoryConfig
    param_counts: ParameterCounts
    memory_model: MemoryModel  # Its settings name the DeepSpeed JSON that the run uses, and never `auto`.
    footprint: Footprint | None  # None if the run only evaluates.

    @classmethod
    def prepare(cls, spec: RunSpec, ranks: Ranks) -> Self:
        """Fit the run into the memory that is free now, choose the kernels, and build CPU Adam if it is needed."""
        # Preparing the data may have taken hours, so the free memory is measured again.
        run = replace(spec, hardware=_measure_hardware(ranks))
        fit = ranks.run_on_all_ranks(run.require_fit)
        model = fit.model
        kernels = ranks.run_on_all_ranks(
            lambda: _choose_kernels(spec, model.model_spec, fit.memory, ranks.device, model.dtype), limited=True
        )
        if spec.trains and model.config.deepspeed.uses_cpu_adam:
            ranks.run_on_all_ranks(lambda: cpu_adam.build_cpu_adam() if ranks.launch.local_rank == 0 else None)
        return cls(kernels, model.dtype, fit.memory, model.param_counts, model, fit.footprint)


def _choose_kernels(
    spec: RunSpec, model_spec: ModelSpec, memory: MemoryConfig, device: torch.device, dtype: torch.dtype
) -> Kernels:
    """Choose a kernel for each mixer of the model, by timing the candidates on the run's first micro-batch."""
    return choose_kernels(
        model_spec.mixer_shapes,
        _first_segments(spec),
        sp=spec.topology.sp,
        settings=memory,
        attention_setting=spec.config.model.attention,
        device=device,
        dtype=dtype,
    )


def _first_segments(spec: RunSpec) -> tuple[Segment, ...]:
    """Return the segments of rank 0's first micro-batch. A stream is not read for this: it counts as full rows."""
    corpus, plan = spec.corpus, spec.plan
    if corpus.stream is not None:
        return tuple(Segment(row * corpus.seq_len, corpus.seq_len) for row in range(plan.micro_batch_size))
    split: Literal["train", "eval"] = "eval" if corpus.eval_only else "train"
    first_batch = next(iter(RowStream(spec.config, rank=0, split=split, corpus=corpus, plan=plan)))
    return first_batch["segments"]


def _measure_hardware(ranks: Ranks) -> Hardware:
    """Measure the resources that are free now.

    All ranks must choose the same settings. So each resource is its minimum over the ranks, and rank 0's GPU gives
    the speed.
    """
    device_memory, gpu_spec = None, None
    if ranks.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        device_memory = min(total, free + torch.cuda.memory_reserved() + _CONTEXT_SO_FAR)
        gpu_spec = gpu_spec_named(torch.cuda.get_device_name()) or GPU_SPECS[DEFAULT_GPU]
    local = Hardware(
        world_size=ranks.launch.world_size,
        ranks_per_node=ranks.launch.ranks_per_node,
        device_memory=device_memory,
        host_memory=host.available_memory(),
        threads=torch.get_num_threads(),
        started=True,
        gpu_spec=gpu_spec,
    )
    by_rank = ranks.gather(local)

    def minimum(resource: str) -> Any:
        return min(getattr(hardware, resource) for hardware in by_rank)

    return replace(
        local,
        device_memory=minimum("device_memory") if local.has_gpus else None,
        host_memory=minimum("host_memory"),
        threads=minimum("threads"),
        gpu_spec=by_rank[0].gpu_spec,
    )
