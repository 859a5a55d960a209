"""All that is checked and counted before the weights load."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch

from ulysft.attention.choice import choose, survey
from ulysft.attention.delta_rule import choose_rule
from ulysft.attention.scan import ScanShape
from ulysft.batch import Segment
from ulysft.config import Config
from ulysft.config.ds_json import AUTO
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.data.examples.vocabulary import Vocabulary
from ulysft.data.sources import versions
from ulysft.data.sources.find import list_remote
from ulysft.data.sources.remote import Listings
from ulysft.data.stream import RowStream
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.anatomy import Anatomy
from ulysft.model.kinds import MixerShape
from ulysft.model.loading import check_model, choose_dtype, model_config
from ulysft.model.lora import end_names
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.mixers import Kernels, kernel_shapes, scan_call_shape
from ulysft.model.saved import Saved, about_the_reference, saved_reference
from ulysft.model.skeleton import skeleton
from ulysft.model.weights import weight_files, weights_digest
from ulysft.planning import advice
from ulysft.planning.cards import CARDS, DEFAULT_CARD, Rates, card_named
from ulysft.planning.ds_choice import advice_to_switch_json, choose_ds_config, choose_for_evaluation, much_faster_json
from ulysft.planning.memory import Footprint, Hardware, MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.work import step_work, supervised_share
from ulysft.pretrained import Pretrained, layer_configs, stop_tokens
from ulysft.remote.hub import Commits
from ulysft.runtime import cpu_adam, host
from ulysft.runtime.ds_schema import check_schema
from ulysft.runtime.environment import no_warnings
from ulysft.runtime.ranks import Ranks
from ulysft.steps import Schedule, StepPlan
from ulysft.tasks import TASKS, Task
from ulysft.topology import Topology
from ulysft.tracking.clients import CLIENTS
from ulysft.versions import require_supported

# Named one by one: a newer Transformers adds keys, and an older checkpoint must still match.
_SHAPE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "tie_word_embeddings", "sliding_window", "rms_norm_eps"),
    "rope_parameters",
)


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
    reference: Saved | None  # the model that dpo.reference names
    reference_weights: str | None
    commits: Commits  # of the models and data on the hub
    streamed_files: list[str]  # each one's version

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
        ranks.together(lambda: check_schema(config))  # where no command of ours has started the ranks
        listings = ranks.on_first(lambda: _ask_servers(config, dict(commits or {}), scored is not None))
        commits = listings.commits
        model = scored or ranks.node_by_node(lambda: Pretrained.read(config.model, commits))
        model = replace(model, cached=launch.local_rank > 0)
        if scored is None:
            config = ranks.together(partial(model.settings, config))
            for tracker in set(config.train.report_to) & CLIENTS.keys():
                ranks.on_first(partial(require_supported, tracker))
        shape: dict[str, Any] = {"world_size": launch.world_size, "gpus_per_node": launch.ranks_per_node}
        shape["resumed_rows_per_step"] = resumed_rows_per_step
        if config.train.sequence_parallel != "auto":  # wrong sizes should not wait for an hour of tokenizing
            ranks.together(lambda: config.plan(rows=1, seq_len=1, heads=model.heads, **shape))
        if config.model.load_in_4bit:
            ranks.together(lambda: require_supported("qlora"))
        ranks.together(lambda: check_model(config, model, choose_dtype(config, ranks.device)))
        reference, digest = ranks.node_by_node(lambda: _reference(config, model, ranks.device, commits))
        opening: dict[str, Any] = {"pretrained": model, "eval_only": scored is not None, "listings": listings}
        corpus = ranks.node_by_node(lambda: open_corpus(config, progress=ranks.first, **opening))
        if scored is None:
            ranks.together(lambda: _check_watching(config, corpus))
        streamed = ranks.on_first(lambda: versions.of_stream(corpus.stream.files if corpus.stream else []))
        plan = ranks.together(lambda: corpus.plan(**shape))
        weights = None
        if config.model.init == "pretrained":
            weights = ranks.node_by_node(lambda: weights_digest(weight_files(model.source)))
        adapter = ranks.together(lambda: weights_digest(model.adapter.files) if model.adapter else None)
        seen = ranks.gather(ranks.together(lambda: (corpus.fingerprint, plan, weights, adapter, digest)))
        if (odd := next((rank for rank, one in enumerate(seen) if one != seen[0]), None)) is not None:
            hint = "Give every node the same files and the same number of ranks."
            raise ranks.agreed(UserError(f"Rank {odd} sees other data, weights or settings than rank 0.", hint))
        topology = Topology(launch.rank, launch.world_size, plan.sequence_parallel)
        trains = scored is None
        return cls(
            config, model, corpus, plan, topology, weights, adapter, trains, reference, digest, commits, streamed
        )

    @cached_property
    def task(self) -> Task:
        return TASKS[self.config.task].configured(self.config)

    @property
    def schedule(self) -> Schedule:
        return self.config.schedule(self.plan.max_steps)

    @property
    def eval_content(self) -> str | None:
        return self.corpus.evaluation.meta["content"] if self.corpus.evaluation else None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result. A run can resume from a checkpoint only if this is unchanged."""
        config, text = self.config, layer_configs(self.pretrained.text)[0]
        optimizer = ("adam_betas", "adam_eps", "weight_decay", "max_grad_norm")
        dpo = config.dpo.model_dump() | {"reference": self.reference_weights}
        return {
            "data": self.corpus.fingerprint,
            "model": {"weights": self.weights, "load_in_4bit": config.model.load_in_4bit}
            | {"config": json.dumps(config.model.config, sort_keys=True)}
            | {"adapter": self.adapter_weights, "freeze": config.model.freeze}
            | {"added_tokens": self.pretrained.token_ids}
            | {key: getattr(text, key, None) for key in _SHAPE},
            "lora": config.lora.model_dump(mode="json") if config.lora.r else {"r": 0},
            "schedule": asdict(self.schedule) | {"rows_per_step": self.plan.rows_per_step},
            "optimizer": config.train.model_dump(mode="json", include=set(optimizer)),
            **({config.task: dpo} if self.task.has_reference else {}),
        }


def _ask_servers(config: Config, commits: Commits, eval_only: bool) -> Listings:
    """Once for the job: the hub limits requests, and a branch may move while the ranks start."""
    with no_warnings():  # they come when these are read again
        if not eval_only:
            Pretrained.read(config.model, commits)
        if config.dpo.reference:
            saved_reference(config, commits)
    return list_remote(config, commits, eval_only=eval_only)


def _check_watching(config: Config, corpus: Corpus) -> None:
    for key in ("keep_best", "patience"):
        if getattr(config.train, key) and not corpus.has_eval:
            hint = "Set data.eval or data.eval_fraction, or add a split field."
            raise UserError(f"train.{key} goes by evaluations, and there is no evaluation data.", hint)
        if getattr(config.train, key) and config.train.eval_every is None:
            logger.warning(f"train.{key} has only the evaluation at the run's end to go by. Set train.eval_every.")


def _reference(
    config: Config, own: Pretrained, device: torch.device, commits: Commits
) -> tuple[Saved | None, str | None]:
    """The model that `dpo.reference` names, if it can score the run's own tokens, and a digest of its weights."""
    if (name := config.dpo.reference) is None:
        return None, None
    saved = saved_reference(config, commits)
    with about_the_reference():
        check_model(saved.config, model := saved.pretrained, choose_dtype(config, device))
        digest, theirs = saved.digest(), Vocabulary(saved.config.model, model).tokens()
    ours = Vocabulary(config.model, own).tokens()
    if (ours and theirs and ours != theirs) or model.vocab_size < own.vocab_size:
        problem = f"dpo.reference={name} has other tokens than the model, so it cannot score the same ones."
        raise UserError(problem, "Name a model with the same tokenizer, or give the run's model.add_tokens.")
    return saved, digest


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
        share = ranks.together(lambda: supervised_share(config, spec.corpus, spec.plan))
        sizes = ranks.together(lambda: ParameterCounts.of(config, model))
        shape = (spec.corpus.seq_len, spec.topology.sp)
        as_given = MemoryModel(config, model, _hardware(ranks), *shape, dtype, share, sizes)
        if spec.trains:
            rates = _rates(ranks, dtype)
            estimate, footprint = ranks.together(lambda: _plan_training(as_given, spec, rates))
        else:
            estimate, footprint = ranks.together(lambda: choose_for_evaluation(as_given)), None
        memory = footprint.memory if footprint else ranks.together(estimate.memory_config)
        kernels = ranks.together(lambda: _kernels(spec, estimate.anatomy, memory, device, dtype), limited=True)
        if spec.trains and estimate.config.deepspeed.uses_cpu_adam:
            ranks.together(lambda: cpu_adam.build_cpu_adam() if ranks.launch.local_rank == 0 else None)
        if warning := _untrained_stop_token(spec):
            logger.warning(warning)
        if spec.trains and getattr(model.text, "output_router_logits", False):
            logger.warning(f"{model.name} sets output_router_logits, but the routers' balance loss is not trained.")
        return cls(kernels, dtype, memory, sizes, estimate, footprint)


def _kernels(
    spec: RunSpec, anatomy: Anatomy, memory: MemoryConfig, device: torch.device, dtype: torch.dtype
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

    return {shape: kernel(shape) for shape in anatomy.mixers}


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
    card = card_named(ranks.gather(torch.cuda.get_device_name())[0]) or CARDS[DEFAULT_CARD]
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


def _untrained_stop_token(spec: RunSpec) -> str | None:
    """A base model has never written its chat template's end of turn, and LoRA cannot reach the rows that would."""
    config = spec.config
    if not config.lora.r or not spec.task.learns_to_stop:
        return None
    known = stop_tokens(spec.pretrained.generation_config()) + stop_tokens(spec.pretrained.text)
    new = [token for token in spec.corpus.stop_token_ids if token not in (*known, *spec.pretrained.token_ids)]
    if not new:
        return None
    ends = end_names(skeleton(model_config(config, spec.pretrained), torch.float32))
    if any(ends[1] in name for name in config.lora.modules_to_save):
        return None
    return (
        f"The answers end with token {new[0]}, which is not a stop token of {spec.pretrained.name}. If that is a base "
        "model, it was never trained on it, and LoRA alone may not learn to stop. Use the Instruct model, name that "
        f"token in model.add_tokens, or set 'lora.modules_to_save=[{','.join(ends)}]'."
    )
