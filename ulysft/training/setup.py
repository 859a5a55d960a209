"""All that is checked and counted before the weights load."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch

from ulysft.attention.calls import Kernel
from ulysft.attention.choice import Shapes, choose, survey
from ulysft.attention.heads import share_heads
from ulysft.batch import Segment
from ulysft.config import Config
from ulysft.config.ds_json import DeepSpeedJson
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.data.stream import RowStream
from ulysft.errors import UserError
from ulysft.model.memory_config import Tuning
from ulysft.model.parity import rehearse
from ulysft.model.weights import weight_files, weights_digest
from ulysft.planning.memory import Footprint, Hardware, Job, Sizes, choose_dtype, supervised_share
from ulysft.pretrained import Pretrained
from ulysft.runtime import cpu_adam as extensions
from ulysft.runtime import host
from ulysft.runtime.ranks import Ranks
from ulysft.steps import Schedule, StepPlan
from ulysft.topology import Topology
from ulysft.versions import require_supported

# Named one by one: a newer Transformers adds keys, and an older checkpoint must still match.
_SHAPE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "tie_word_embeddings",
    "sliding_window",
    "rms_norm_eps",
    "rope_parameters",
)


@dataclass(frozen=True)
class Counted:
    """What a run will do. It is the same on all ranks."""

    config: Config
    pretrained: Pretrained
    corpus: Corpus
    plan: StepPlan
    topology: Topology
    weights: str | None  # a digest of the pretrained ones

    @classmethod
    def count(
        cls,
        config: Config,
        ranks: Ranks,
        *,
        resumed_rows_per_step: int | None = None,
        pretrained: Pretrained | None = None,
        eval_only: bool = False,
    ) -> Counted:
        launch = ranks.launch
        model = pretrained or ranks.node_by_node(lambda: Pretrained.read(config.model))
        shape: dict[str, Any] = {"world_size": launch.world_size, "gpus_per_node": launch.ranks_per_node}
        shape["resumed_rows_per_step"] = resumed_rows_per_step
        if config.train.sequence_parallel != "auto":  # wrong sizes should not wait for an hour of tokenizing
            ranks.together(lambda: config.plan(rows=1, seq_len=1, heads=model.heads, **shape))
        if config.model.load_in_4bit:
            ranks.together(lambda: require_supported("qlora"))
        corpus = ranks.node_by_node(
            lambda: open_corpus(config, progress=ranks.first, pretrained=model, eval_only=eval_only)
        )
        plan = ranks.together(lambda: corpus.plan(**shape))
        weights = None
        if config.model.init == "pretrained":
            weights = ranks.node_by_node(lambda: weights_digest(weight_files(model.name)))
        seen = ranks.gather(ranks.together(lambda: (corpus.fingerprint, plan, weights)))
        if (odd := next((rank for rank, one in enumerate(seen) if one != seen[0]), None)) is not None:
            raise ranks.agreed(
                UserError(
                    f"Rank {odd} sees other data, weights or settings than rank 0. Give every node the same files and "
                    "the same number of ranks."
                )
            )
        return cls(
            config, model, corpus, plan, Topology(launch.rank, launch.world_size, plan.sequence_parallel), weights
        )

    @property
    def schedule(self) -> Schedule:
        return self.config.schedule(self.plan.max_steps)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the result. A run can go on from a checkpoint only if this is unchanged."""
        config, text = self.config, self.pretrained.text
        optimizer = ("adam_betas", "adam_eps", "weight_decay", "max_grad_norm")
        return {
            "data": self.corpus.fingerprint,
            "model": {"weights": self.weights, "load_in_4bit": config.model.load_in_4bit}
            | {key: getattr(text, key, None) for key in _SHAPE},
            "lora": config.lora.model_dump(mode="json") if config.lora.r else {"r": 0},
            "schedule": asdict(self.schedule) | {"rows_per_step": self.plan.rows_per_step},
            "optimizer": config.train.model_dump(mode="json", include=set(optimizer)),
        }


@dataclass(frozen=True)
class Checked:
    """How this rank will do it."""

    kernel: Kernel
    dtype: torch.dtype
    tuning: Tuning
    sizes: Sizes
    footprint: Footprint | None  # None when only evaluating

    @classmethod
    def check(cls, counted: Counted, ranks: Ranks, *, trains: bool) -> Checked:
        config, model, device = counted.config, counted.pretrained, ranks.device
        dtype = choose_dtype(config, device)
        share = supervised_share(config, counted.corpus, counted.plan)
        job = Job(config, model, _hardware(ranks), counted.corpus.seq_len, counted.topology.sp, dtype, share)
        sizes = ranks.together(lambda: Sizes.of(config, model))
        ranks.together(lambda: rehearse(model))
        footprint = ranks.together(lambda: _require_room(job, sizes)) if trains else None
        tuning = footprint.tuning if footprint else ranks.together(job.tuning)
        kernel = ranks.together(
            lambda: choose(survey(device, dtype, _shapes(counted, tuning), config.model.attention), ranks.warn)
        )
        if not trains:
            return cls(kernel, dtype, tuning, sizes, None)
        if DeepSpeedJson.read(config.ds_config).uses_cpu_adam:
            ranks.together(lambda: extensions.build_cpu_adam(ranks.say) if ranks.launch.local_rank == 0 else None)
        if warning := _untrained_stop_token(counted):
            ranks.warn(warning)
        return cls(kernel, dtype, tuning, sizes, footprint)


def _shapes(counted: Counted, tuning: Tuning) -> Shapes:
    """The widest head group on the run's first micro-batch. A stream is not read for this: it counts as full rows."""
    model, corpus, plan = counted.pretrained, counted.corpus, counted.plan
    turns = share_heads(model.heads, model.kv_heads, counted.topology.sp, tuning.head_groups)
    group = max((group for turn in turns for group in turn), key=lambda group: len(group.q))
    segments = tuple(Segment(n * corpus.seq_len, corpus.seq_len) for n in range(plan.micro_batch_size))
    if corpus.stream is None:
        rows = RowStream(
            counted.config, rank=0, split="eval" if corpus.eval_only else "train", corpus=corpus, plan=plan
        )
        segments = next(iter(rows))["segments"]
    return Shapes(len(group.q), len(group.kv), model.head_dim, segments, model.windows)


def _hardware(ranks: Ranks) -> Hardware:
    """The least of each resource over the ranks: they must all come to the same settings."""
    own = None
    if ranks.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        own = min(total, free + torch.cuda.memory_reserved() + 2**30)  # the plan counts our own context itself
    device, memory, threads = zip(*ranks.gather((own, host.available_memory(), torch.get_num_threads())), strict=True)
    launch = ranks.launch
    return Hardware(launch.world_size, launch.ranks_per_node, own and min(device), min(memory), min(threads), True)


def _require_room(job: Job, sizes: Sizes) -> Footprint:
    footprint = job.footprint(sizes)
    if footprint.fits or not job.config.memory.check:
        return footprint
    remedy = job.remedy()
    mend = f"It would with {' '.join(remedy[0])}" if remedy else "It needs more nodes, or a shorter data.seq_len"
    raise UserError(
        f"The run does not fit in memory: it needs {footprint.describe()}. {mend}. `ulysft plan` shows the parts; "
        "memory.check=false tries anyway."
    )


def _untrained_stop_token(counted: Counted) -> str | None:
    """A base model has never written its chat template's end of turn, and LoRA cannot reach the rows that would."""
    config = counted.config
    if not config.lora.r or config.task != "sft" or any("lm_head" in name for name in config.lora.modules_to_save):
        return None
    known = stop_tokens(generation_config(counted.pretrained)) + stop_tokens(counted.pretrained.text)
    new = [token for token in counted.corpus.stop_token_ids if token not in known]
    if not new:
        return None
    return (
        f"The answers end with token {new[0]}, which is not a stop token of {config.model.name}. If that is a base "
        "model, it was never trained on it, and LoRA alone may not learn to stop. Use the Instruct model, or set "
        "'lora.modules_to_save=[embed_tokens,lm_head]'."
    )


def generation_config(pretrained: Pretrained) -> Any:
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(pretrained.name)
    except (OSError, ValueError):
        return GenerationConfig.from_model_config(pretrained.config)


def stop_tokens(settings: Any) -> list[int]:
    found = getattr(settings, "eos_token_id", None)
    return [] if found is None else [found] if isinstance(found, int) else list(found)
