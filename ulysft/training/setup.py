"""All that is checked and counted before the weights load."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch

from ulysft.batch import Segment
from ulysft.checkpoint.format_1 import digest_for_identity
from ulysft.config import Config
from ulysft.config.ds_json import AUTO
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.data.row_stream import RowStream
from ulysft.data.sources import versions
from ulysft.data.sources.find import list_remote
from ulysft.data.sources.remote import Listings
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.export.verification import verify_model
from ulysft.log import logger
from ulysft.mixers.attention.kernel_choice import choose, survey
from ulysft.mixers.recurrent.delta_rule import choose_rule
from ulysft.mixers.recurrent.scan import ScanShape
from ulysft.mixers.registry import Kernels, kernel_shapes, scan_call_shape
from ulysft.model.hf.frozen_model import FrozenModel, about_the_reference, saved_reference
from ulysft.model.hf.loading import check_model, choose_dtype, model_config
from ulysft.model.lora.adapters import embedding_module_names
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.skeleton import skeleton
from ulysft.model.tracing.layer_spec import MixerShape
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.planning import advice
from ulysft.planning.ds_choice import advice_to_switch_json, choose_ds_config, choose_for_evaluation, much_faster_json
from ulysft.planning.gpu_specs import DEFAULT_GPU, GPU_SPECS, Rates, gpu_spec_named
from ulysft.planning.memory import Footprint, Hardware, MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.work import step_work, supervised_share
from ulysft.pretrained.adapter import RECORD
from ulysft.pretrained.model_config import Pretrained, stop_tokens
from ulysft.pretrained.weights import weight_files, weights_digest
from ulysft.remote.hub import Commits
from ulysft.runtime import host
from ulysft.runtime.environment import no_warnings
from ulysft.steps import Schedule, StepPlan
from ulysft.tasks import Task
from ulysft.topology import Topology
from ulysft.tracking.clients import CLIENTS
from ulysft.versions import require_supported
from ulysft.zero import cpu_adam
from ulysft.zero.schema_check import check_schema


@dataclass(frozen=True)
class RunSpec:
    """What a run will do. It is the same on all ranks."""

    config: Config
    pretrained: Pretrained
    corpus: Corpus
    plan: StepPlan
    topology: Topology
    weights: str | None  # a digest of the pretrained ones
    adapter_weights: str | None  # and of model.adapter
    trains: bool
    reference: FrozenModel | None  # the model that dpo.reference names
    reference_weights: str | None
    commits: Commits  # of the models and data on the hub
    streamed_files: list[str]  # each one's version
    full_digests: dict[str, str | None]  # The same as the three above, unless the run began in format 1.

    @classmethod
    def count(
        cls,
        config: Config,
        ranks: Ranks,
        *,
        resumed_rows_per_step: int | None = None,
        commits: Commits | None = None,
        scored: Pretrained | None = None,
    ) -> Self:
        """With `scored`, the run only evaluates that model. `commits` are those that a resumed run began with."""
        launch = ranks.launch
        ranks.run_on_all_ranks(lambda: check_schema(config))  # where no command of ours has started the ranks
        listings = ranks.run_on_rank0(lambda: _ask_servers(config, dict(commits or {}), scored is not None))
        commits = listings.commits
        model = scored or ranks.local_main_first(lambda: Pretrained.read(config.model, commits))
        model = replace(model, cached=launch.local_rank > 0, rebuilds_tokenizer=config.began_in_format_1)
        if scored is None:
            config = ranks.run_on_all_ranks(partial(model.settings, config))
            ranks.run_on_all_ranks(partial(_check_starting_model, config, model))
            for tracker in set(config.train.report_to) & CLIENTS.keys():
                ranks.run_on_rank0(partial(require_supported, tracker))
        shape: dict[str, Any] = {"world_size": launch.world_size, "gpus_per_node": launch.ranks_per_node}
        shape["resumed_rows_per_step"] = resumed_rows_per_step
        if config.train.sequence_parallel != "auto":  # wrong sizes should not wait for an hour of tokenizing
            ranks.run_on_all_ranks(lambda: config.plan(rows=1, seq_len=1, heads=model.heads, **shape))
        if config.model.load_in_4bit:
            ranks.run_on_all_ranks(lambda: require_supported("qlora"))
        ranks.run_on_all_ranks(lambda: check_model(config, model, choose_dtype(config, ranks.device)))
        reference = ranks.local_main_first(lambda: _reference(config, model, ranks.device, commits))
        opening: dict[str, Any] = {"pretrained": model, "eval_only": scored is not None, "listings": listings}
        corpus = ranks.local_main_first(lambda: open_corpus(config, progress=ranks.is_rank0, **opening))
        if scored is None:
            ranks.run_on_all_ranks(lambda: _check_watching(config, corpus))
            model = ranks.run_on_all_ranks(partial(_with_stop_token_rows, config, model, corpus))
        streamed = ranks.run_on_rank0(lambda: versions.of_stream(corpus.stream.files if corpus.stream else []))
        plan = ranks.run_on_all_ranks(lambda: corpus.plan(**shape))
        trains = scored is None
        digests, full_digests = _weight_digests(config, model, reference, ranks, trains=trains)
        seen = ranks.gather(ranks.run_on_all_ranks(lambda: (corpus.fingerprint, plan, full_digests)))
        if (odd := next((rank for rank, one in enumerate(seen) if one != seen[0]), None)) is not None:
            hint = "Give every node the same files and the same number of ranks."
            raise ranks.agreed(UserError(f"Rank {odd} sees other data, weights or settings than rank 0.", hint))
        topology = Topology(launch.rank, launch.world_size, plan.sequence_parallel)
        return cls(
            config=config,
            pretrained=model,
            corpus=corpus,
            plan=plan,
            topology=topology,
            weights=digests["base"],
            adapter_weights=digests["adapter"],
            trains=trains,
            reference=reference,
            reference_weights=digests["reference"],
            commits=commits,
            streamed_files=streamed,
            full_digests=full_digests,
        )

    @cached_property
    def task(self) -> Task:
        return self.config.get_task()

    @property
    def schedule(self) -> Schedule:
        return self.config.schedule(self.plan.max_steps)

    @property
    def eval_content(self) -> str | None:
        return self.corpus.evaluation.meta["content"] if self.corpus.evaluation else None


def _ask_servers(config: Config, commits: Commits, eval_only: bool) -> Listings:
    """Once for the job: the hub limits requests, and a branch may move while the ranks start."""
    with no_warnings():  # they come when these are read again
        if not eval_only:
            Pretrained.read(config.model, commits)
        if config.dpo.reference:
            saved_reference(config, commits)
    return list_remote(config, commits, eval_only=eval_only)


def _check_starting_model(config: Config, model: Pretrained) -> None:
    if config.began_in_format_1:
        return
    if config.model.init == "random" and Path(model.name, RECORD).is_file():
        problem = f"model.init=random would discard the weights that {model.name} was trained to."
        raise UserError(problem, "Set model.init=pretrained. To start afresh, name the model that that run began with.")
    if getattr(model.text, "output_router_logits", False):
        problem = f"{model.name} sets output_router_logits, but ulysft does not train the routers' balance loss."
        raise UserError(problem, "To train without that loss, set 'model.config={output_router_logits: false}'.")


def _check_watching(config: Config, corpus: Corpus) -> None:
    train = config.train
    for key in ("keep_best", "patience", *(() if config.began_in_format_1 else ("eval_every",))):
        if getattr(train, key) and not corpus.has_eval:
            hint = f"Set data.eval or data.eval_fraction, add a split field, or set train.{key}=null."
            raise UserError(f"train.{key} needs evaluations, and there is no evaluation data.", hint)
        if getattr(train, key) and train.eval_every is None:
            logger.warning(f"train.{key} has only the evaluation at the run's end to go by. Set train.eval_every.")


def _with_stop_token_rows(config: Config, model: Pretrained, corpus: Corpus) -> Pretrained:
    """Have LoRA train the rows of each token that ends the answers and is not yet a stop token of the model.

    A base model was never trained to produce that token, and adapters in the layers cannot change its row.
    """
    if not config.lora.r or not config.get_task().learns_to_stop or config.began_in_format_1:
        return model
    known = {*stop_tokens(model.generation_config()), *stop_tokens(model.text), *model.token_ids}
    new = tuple(token for token in corpus.stop_token_ids if token not in known)
    if not new:
        return model
    embeddings, head = embedding_module_names(skeleton(model_config(config, model), torch.float32))
    if any(head in name for name in config.lora.modules_to_save):
        return model
    if any(embeddings in name for name in config.lora.modules_to_save):
        token = corpus.vocabulary.describe(new[0])
        problem = f"The answers end with {token}, which {model.name} has to learn, but {head} is not trained."
        raise UserError(problem, f"Add {head} to lora.modules_to_save, or remove {embeddings} from it.")
    return replace(model, token_ids=tuple(sorted({*model.token_ids, *new})), stop_token_ids=new)


def _reference(config: Config, own: Pretrained, device: torch.device, commits: Commits) -> FrozenModel | None:
    """The model that `dpo.reference` names, if it can score the run's own tokens."""
    if (name := config.dpo.reference) is None:
        return None
    saved = saved_reference(config, commits)
    with about_the_reference():
        check_model(saved.config, model := saved.pretrained, choose_dtype(config, device))
        saved.files()  # A model without weights should not wait for the data to be tokenized.
        theirs = Vocabulary(saved.config.model, model).tokens()
    ours = Vocabulary(config.model, own).tokens()
    if (ours and theirs and ours != theirs) or model.vocab_size < own.vocab_size:
        problem = f"dpo.reference={name} has other tokens than the model, so it cannot score the same ones."
        raise UserError(problem, "Name a model with the same tokenizer, or give the run's model.add_tokens.")
    return saved


def _weight_digests(
    config: Config, model: Pretrained, reference: FrozenModel | None, ranks: Ranks, *, trains: bool
) -> tuple[dict[str, str | None], dict[str, str | None]]:
    """Verify the base, the adapter and the reference. Return their digests for the identity, and the full ones."""
    # A resumed run of release 0.1.0 is compared with its own digests, whatever it had combined.
    verifies = not (trains and config.began_in_format_1)

    def compute() -> tuple[dict[str, str | None], dict[str, str | None]]:
        files: dict[str, list[Path]] = {"base": [], "adapter": model.adapter.files if model.adapter else []}
        if config.model.init == "pretrained":
            files["base"] = weight_files(model.source)
            if verifies:
                verify_model(model)
        with about_the_reference():
            files["reference"] = reference.files() if reference else []
            if reference and verifies:
                verify_model(reference.pretrained)
        digests = {key: digest_for_identity(some, config) if some else None for key, some in files.items()}
        if not config.began_in_format_1:
            return digests, digests
        return digests, {key: weights_digest(some) if some else None for key, some in files.items()}

    return ranks.run_once_per_node(compute)


@dataclass(frozen=True)
class DeviceSetup:
    """How this rank will do it."""

    kernels: Kernels
    dtype: torch.dtype
    memory: MemoryConfig
    sizes: ParameterCounts
    estimate: MemoryModel  # Its settings name the DeepSpeed JSON that the run uses, and never `auto`.
    footprint: Footprint | None  # None when only evaluating

    @classmethod
    def check(cls, spec: RunSpec, ranks: Ranks) -> Self:
        config, model, device = spec.config, spec.pretrained, ranks.device
        dtype = choose_dtype(config, device)
        share = ranks.run_on_all_ranks(lambda: supervised_share(config, spec.corpus, spec.plan))
        sizes = ranks.run_on_all_ranks(lambda: ParameterCounts.of(config, model))
        shape = (spec.corpus.seq_len, spec.topology.sp)
        as_given = MemoryModel(config, model, _hardware(ranks), *shape, dtype, share, sizes)
        if spec.trains:
            rates = _rates(ranks, dtype)
            estimate, footprint = ranks.run_on_all_ranks(lambda: _plan_training(as_given, spec, rates))
        else:
            estimate, footprint = ranks.run_on_all_ranks(lambda: choose_for_evaluation(as_given)), None
        memory = footprint.memory if footprint else ranks.run_on_all_ranks(estimate.memory_config)
        kernels = ranks.run_on_all_ranks(
            lambda: _kernels(spec, estimate.model_spec, memory, device, dtype), limited=True
        )
        if spec.trains and estimate.config.deepspeed.uses_cpu_adam:
            ranks.run_on_all_ranks(lambda: cpu_adam.build_cpu_adam() if ranks.launch.local_rank == 0 else None)
        return cls(kernels, dtype, memory, sizes, estimate, footprint)


def _kernels(
    spec: RunSpec, model_spec: ModelSpec, memory: MemoryConfig, device: torch.device, dtype: torch.dtype
) -> Kernels:
    """Timed on the run's first micro-batch. A stream is not read for this: it counts as full rows."""
    corpus, plan = spec.corpus, spec.plan
    segments = tuple(Segment(n * corpus.seq_len, corpus.seq_len) for n in range(plan.micro_batch_size))
    if corpus.stream is None:
        split: Any = "eval" if corpus.eval_only else "train"
        segments = next(iter(RowStream(spec.config, rank=0, split=split, corpus=corpus, plan=plan)))["segments"]

    def kernel(shape: MixerShape) -> Any:
        if isinstance(shape, ScanShape):
            return choose_rule(device, dtype, scan_call_shape(shape, spec.topology.sp, memory))
        shapes = kernel_shapes(shape, segments, spec.topology.sp, memory)
        return choose(survey(device, dtype, shapes, spec.config.model.attention))

    return {shape: kernel(shape) for shape in model_spec.mixers}


def _hardware(ranks: Ranks) -> Hardware:
    """The least of each resource over the ranks: they must all come to the same settings."""
    own = None
    if ranks.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        own = min(total, free + torch.cuda.memory_reserved() + 2**30)  # the plan counts our own context itself
    device, memory, threads = zip(*ranks.gather((own, host.available_memory(), torch.get_num_threads())), strict=True)
    launch = ranks.launch
    return Hardware(launch.world_size, launch.ranks_per_node, own and min(device), min(memory), min(threads), True)


def _rates(ranks: Ranks, dtype: torch.dtype) -> Rates | None:
    """Return the rates of rank 0's GPU, since all ranks must come to the same settings. CPUs have none."""
    if ranks.device.type != "cuda":
        return None
    card = gpu_spec_named(ranks.gather(torch.cuda.get_device_name())[0]) or GPU_SPECS[DEFAULT_GPU]
    return card.rates(bf16=dtype == torch.bfloat16)


def _plan_training(as_given: MemoryModel, spec: RunSpec, rates: Rates | None) -> tuple[MemoryModel, Footprint]:
    """Resolve what is on `auto`, and refuse a run that does not fit."""
    config, work = as_given.config, step_work(spec.corpus, spec.plan, as_given.supervised)
    estimate = choose_ds_config(as_given, work, rates)
    footprint = estimate.footprint()
    if not footprint.fits and config.memory.check:
        hint = f"{advice.hint_to_fit(as_given)}. `ulysft plan` shows the parts; memory.check=false tries anyway."
        raise UserError(f"The run does not fit in memory: it needs {footprint.describe()}.", hint)
    if rates and config.ds_config != AUTO and (faster := much_faster_json(estimate, work, rates)):
        logger.warning(advice_to_switch_json(faster, config.deepspeed), extra={"prefix": "note: "})
    return estimate, footprint
