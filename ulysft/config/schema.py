"""Every setting, with its type, its default and what it does.

The `data` section is in `data_settings.py`, and the sections of particular tasks are in `task_settings.py`.

The docstrings of the sections and their fields are Markdown, from which docs/reference/settings.md is generated.
"""

import math
import re
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr
from pydantic.fields import FieldInfo

from ulysft.config import setting_types as types
from ulysft.config.data_settings import DataSettings
from ulysft.config.deepspeed.json_file import AUTO, DeepSpeedJson
from ulysft.config.section import Section
from ulysft.config.setting_types import Auto, Count, Duration, Epoch, OptionalPath, Proportion, ReadAs, Text
from ulysft.config.task_settings import ClassifySettings, DistillSettings, DpoSettings, GrpoSettings, SamplingSettings
from ulysft.errors import UserError
from ulysft.steps import BatchSizeError, Schedule, StepPlan, plan_steps
from ulysft.tasks import Task, task_class
from ulysft.tasks.scoring import scoring_task
from ulysft.units import parse_duration

# The learning rates that `train.lr=auto` stands for. Adapters start at zero and see a low-rank gradient, so they need
# about ten times the learning rate of full tuning.
FULL_TUNING_LR = 2e-5
LORA_LR = 2e-4
FROM_SCRATCH_LR = 6e-4

DEFAULT_WARMUP_RATIO = 0.03


class ModelSettings(Section):
    """The `model` section says which model and tokenizer to load, and what to change in them before training."""

    name: OptionalPath = None
    """The model to train, as a Hugging Face Hub id or a local folder. It is required, unless `model.adapter` is set.
    For `ulysft eval`, `needle`, `generate` and `score` it may also be an adapter, a checkpoint, or a run's folder.
    [Supported models](models.md) lists the architectures.
    """

    revision: Text | None = None
    """The branch, tag or commit of `model.name` on the Hub. `null` means `main`. A run records the commit that it began
    with, and resumes with that commit even if the branch has moved.
    """

    adapter: OptionalPath = None
    """An existing LoRA adapter to continue training, as a folder or a Hub id. The adapter records its base model, rank
    and modules, so you need not set `model.name` or `lora.r`. See [LoRA and QLoRA](../guides/lora.md).
    """

    tokenizer: OptionalPath = None
    """The tokenizer, as a folder or a Hub id that may end in `@revision`. `null` uses the model's tokenizer, or the
    adapter's if `model.adapter` is set.
    """

    add_tokens: list[Text] = []
    """New tokens to add to the tokenizer, the embeddings and the output head, such as `["<cite>", "</cite>"]`. Under
    LoRA, the embeddings of these tokens are trained too. See [Changing the model](../guides/changing-the-model.md).
    """

    chat_template: types.OptionalVerbatimText = None
    """A chat template that replaces the tokenizer's, both in training and in the export. The value is the path of a
    Jinja file, or the text of the template. `null` keeps the tokenizer's template.
    """

    init: Literal["pretrained", "random"] = "pretrained"
    """Where the initial weights come from. `pretrained` loads the model's weights. `random` reads only the model's
    config and tokenizer, and trains from scratch.
    """

    attention: Literal["auto", "flash", "flash2", "flash3", "flash3_hub", "flash4", "cudnn", "torch"] = "auto"
    """The attention kernel. `auto` checks the available kernels at start-up, and uses the fastest one that gives
    correct results. `flash2`, `flash3` and `flash4` select that version of flash-attn, `flash3_hub` downloads a
    prebuilt flash-attn 3 from the Hub, and `flash` selects the fastest of these four that is installed. `cudnn` uses
    cuDNN for long sequences, and `torch` uses PyTorch's built-in kernels, which run on any device (see
    [Kernels](kernels.md)).
    """

    rope: types.RopeParameters | None = None
    """RoPE parameters in Transformers' format, such as `{rope_type: yarn, factor: 4}`, which replace the model's RoPE
    scaling. Set this to train on examples that are longer than the model was trained for. `null` keeps the model's
    scaling. See [Changing the model](../guides/changing-the-model.md).
    """

    config: dict[str, Any] = {}
    """Values to change in the language model's `config.json`, such as `{attention_dropout: 0.0}`. The export has the
    changed values too.
    """

    load_in_4bit: bool = False
    """`true` keeps the frozen weights of the layers in 4-bit NF4, which saves memory (QLoRA). This needs the `qlora`
    extra, and a training run needs LoRA. See [LoRA and QLoRA](../guides/lora.md).
    """

    quantize_experts: bool = True
    """Whether `model.load_in_4bit` also quantizes the routed experts of a mixture-of-experts model, which are nearly
    all of its weights. With `false` they keep the checkpoint's format. Experts in MXFP4 or INT4 always keep it. A
    resumed run keeps the value that it began with. See [Mixture-of-experts models](../guides/experts.md).
    """

    freeze: Annotated[types.Regex | None, ReadAs.VERBATIM] = None
    """A regular expression that selects parameters to leave untrained in full fine-tuning, such as `embed_tokens`. A
    parameter is frozen if its name contains a match. `null` trains all parameters. Under LoRA, use
    `lora.target_modules` instead.
    """

    @property
    def wants_4bit_experts(self) -> bool:
        return self.load_in_4bit and self.quantize_experts

    def required_name(self) -> str:
        """Return `model.name`, or raise `UserError` if it is not set."""
        if self.name is None:
            raise UserError("No model is given.", "Set model.name to a Hugging Face Hub id or a local folder.")
        return self.name


class LoraSettings(Section):
    """The `lora` section configures a LoRA adapter, which is trained in place of the model's weights.

    LoRA is off until you set `lora.r`. See [LoRA and QLoRA](../guides/lora.md).
    """

    r: int = Field(default=0, ge=0)
    """The rank of the adapter, such as 16. A rank of 0 turns LoRA off, so that all the model's weights are trained. If
    you set any other `lora` key, you must also set `lora.r` or `model.adapter`.
    """

    alpha: float = Field(default=32, gt=0)
    """The strength of the adapter, whose output is multiplied by `alpha / r`."""

    use_rslora: bool = False
    """`true` multiplies the adapter's output by `alpha / sqrt(r)` instead of `alpha / r` (rank-stabilized LoRA)."""

    dropout: Proportion = 0.0
    """The dropout probability on the adapter's input, from 0 to below 1. It must be 0 if `lora.target_modules` includes
    `experts`.
    """

    target_modules: Text | list[Text] = "all-linear"
    """The linear modules of the layers that get an adapter, as a list of names such as `[q_proj, v_proj]`, or as a
    regular expression. `all-linear` selects all of them, except for the routers and the routed experts of a
    mixture-of-experts model. `[all-linear, experts]` includes the routed experts.
    """

    modules_to_save: types.NameList = []
    """Modules that are trained in full and saved with the adapter, such as `[embed_tokens, lm_head]`."""

    def target_names(self) -> list[str]:
        """Return the module names in `target_modules`. There are none if it is a regular expression."""
        if not isinstance(self.target_modules, str):
            return self.target_modules
        if self.target_pattern():
            return []
        return self.target_modules.replace(",", " ").split()

    def target_pattern(self) -> re.Pattern[str] | None:
        """Return `target_modules` as a compiled regular expression, or None if it holds module names."""
        if not isinstance(self.target_modules, str) or re.fullmatch(r"(all-linear|[\w, ])+", self.target_modules):
            return None
        try:
            return re.compile(self.target_modules)
        except re.error as error:
            problem = f"lora.target_modules={self.target_modules} is not a valid regular expression: {error}."
            raise UserError(problem, "Fix the expression, or list the modules, as in [q_proj,v_proj].") from None


class TrainSettings(Section):
    """The `train` section sets the run's length, its batch sizes and optimizer, and when it evaluates and saves."""

    epochs: float = Field(default=1, gt=0)
    """The number of passes over the training data, which may be a fraction. `train.token_budget` and `train.max_steps`
    override it. See [Step counts](step-counts.md).
    """

    max_steps: Count | None = None
    """The number of optimizer steps in the run. It overrides `train.token_budget` and `train.epochs`. With `null`,
    those settings decide the run's length.
    """

    token_budget: Count | None = None
    """The length of the run in tokens, such as `10M` or `1.5B`. Each [row](../concepts/glossary.md#row) counts as
    `data.seq_len` tokens. The budget overrides `train.epochs`, and is overridden by `train.max_steps`.
    """

    micro_batch_size: Count = 1
    """The number of [rows](../concepts/glossary.md#row) that one sequence-parallel group passes through the model
    together. It counts rows and not examples, and a packed row holds several examples. A larger micro-batch needs more
    GPU memory.
    """

    grad_accum: Count | None = None
    """The number of micro-batches whose gradients are accumulated in each step. `null` derives the number from
    `train.global_batch_size` if that is set, and otherwise means 1.
    """

    global_batch_size: Count | None = None
    """The number of [rows](../concepts/glossary.md#row) in each step, on all ranks together. Set it to keep the steps
    the same on any number of ranks. It must be a multiple of `train.micro_batch_size` times the data-parallel size.
    `null` means that product times `train.grad_accum`.
    """

    sequence_parallel: Count | Literal["auto", "node"] = "auto"
    """The number of ranks that divide each [row](../concepts/glossary.md#row) among themselves. `auto` picks the
    smallest size that leaves each GPU at most 16,384 tokens, up to one node, and `node` uses all the GPUs of a node.
    Neither exceeds the model's number of query heads. A number must divide the world size, and may exceed the number of
    heads.
    """

    precision: Literal["auto", "bf16", "fp32", "fp8"] = "auto"
    """The precision of the weights and of the computation, `bf16` or `fp32`. `auto` picks `bf16` on a GPU that supports
    it, and otherwise `fp32`. `fp8` is `bf16` with the layers' large matrix products in FP8. It is not exact, and needs
    a recent GPU and the `fp8` extra. See [Training in FP8](../guides/fp8.md).
    """

    router_aux_loss: Annotated[float, Field(ge=0)] | Auto = "auto"
    """The weight of the routers' load-balancing loss in a mixture-of-experts model. `0` turns that loss off. `auto`
    turns it on if the model's config sets `output_router_logits`, or with `model.init=random`. Its weight is then the
    config's `router_aux_loss_coef`, or else 0.001. See
    [Mixture-of-experts models](../guides/experts.md#the-load-balancing-loss).
    """

    lr: Annotated[float, Field(ge=0)] | Auto = "auto"
    """The peak learning rate. `auto` is 2e-5 for full fine-tuning, 2e-4 for LoRA, and 6e-4 with `model.init=random`.
    For `task=dpo` and `task=grpo`, `auto` is a twentieth of those values: 1e-6 for full fine-tuning, and 1e-5 for LoRA.
    """

    lr_schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate changes after the warm-up. `cosine` and `linear` decay it until the end of the run, and
    `constant` keeps it at its peak. Only a run with a constant schedule can later be
    [extended with more steps](../guides/resuming.md).
    """

    min_lr_ratio: Proportion = 0.0
    """The learning rate at which a `cosine` or `linear` decay ends, as a fraction of `train.lr`."""

    warmup_ratio: float = Field(default=DEFAULT_WARMUP_RATIO, ge=0, le=1)
    """The length of the learning rate's warm-up, as a fraction of the run's steps, rounded up to whole steps.
    `train.warmup_steps` overrides it.
    """

    warmup_steps: types.WarmupSteps | None = None
    """The length of the learning rate's warm-up in steps. `null` derives the length from `train.warmup_ratio`. If the
    run ends during its warm-up, the run's summary shows the highest learning rate that it reaches.
    """

    warmup_curve: Literal["linear", "log"] = "linear"
    """The shape of the warm-up. With `linear`, the learning rate rises evenly, and is already above zero in the first
    step. With `log`, it rises logarithmically, as in DeepSpeed's schedulers.
    """

    adam_betas: tuple[Proportion, Proportion] = (0.9, 0.999)
    """The two beta coefficients of the optimizer, which is always AdamW."""

    adam_eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon, which is added to the denominator of the update for numerical stability."""

    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay. It is not applied to norms and biases."""

    max_grad_norm: float = Field(default=1.0, ge=0)
    """The norm to which the gradient is clipped. A value of 0 turns clipping off."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    """The random seed, which determines the order of the data, new weights, and dropout. It does not affect which
    records `data.eval_fraction` holds out.
    """

    eval_every: types.StepCount | Epoch | None = None
    """How often to evaluate during the run: a number of steps, or `epoch`. This needs evaluation data. A run that has
    evaluation data always evaluates at its end, and with `null` only then.
    """

    eval_on_start: bool = False
    """`true` also evaluates the model before its first step, which gives a baseline for the later evaluations."""

    eval_group_by: types.NameList = []
    """Fields of the evaluation records by whose values the metrics are broken down, such as `[domain, meta.language]`.
    See [Evaluation](../guides/evaluation.md#by-a-field-of-the-records).
    """

    save_every: Annotated[int, Field(ge=1)] | Duration | Epoch | None = "30m"
    """How often to save a checkpoint: a number of steps, `epoch`, or a duration such as `30m`. With `null`, a run saves
    only when it is stopped, for `train.keep_best`, and at its end. See [Resuming](../guides/resuming.md).
    """

    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep. Older ones are deleted, except for the checkpoint that
    `train.keep_best` has selected.
    """

    keep_best: types.MetricName | None = None
    """An evaluation metric by which to select the best model, such as `loss`, or `long_loss` for the evaluation set
    named `long`. Whenever the metric is the best so far, the run saves that step and exports it to `best/` in
    `output_dir`. With `null`, only the last step is exported. See [Evaluation](../guides/evaluation.md).
    """

    patience: Count | None = None
    """Ends the run after this many evaluations in a row without an improvement. The metric is that of
    `train.keep_best`, or else `loss`. `null` turns early stopping off.
    """

    report_to: types.LoggerNames = ["tensorboard"]
    """The trackers that receive the metrics: any of `tensorboard`, `wandb` and `mlflow`, or `none`. A run always writes
    `metrics.jsonl` too. See [Tracking a run](../guides/tracking.md).
    """

    timeout: Duration = "1h"
    """How long the ranks wait for a rank that is frozen, gone or blocked before they end the run. The limit also
    applies to each collective operation, including those that load the weights. Tokenizing and saving may take longer,
    as long as they keep making progress.
    """

    resume: types.Resume = "auto"
    """Which checkpoint to resume from. `auto` resumes from the newest checkpoint in `output_dir`, and starts a new run
    if there is none. `never` refuses an `output_dir` that already holds a run. The path of a checkpoint resumes from
    that checkpoint (see [Resuming](../guides/resuming.md)).
    """

    def steps_between(self, key: str, plan: StepPlan) -> int | None:
        """Return "eval_every" or "save_every" in steps, or None if that setting is off or is a duration."""
        interval = getattr(self, key)
        if interval == "epoch":
            return plan.steps_per_epoch
        return interval if isinstance(interval, int) else None

    @property
    def seconds_between_saves(self) -> float | None:
        """`save_every` in seconds, or None if it is not a duration."""
        if isinstance(self.save_every, str) and self.save_every != "epoch":
            return parse_duration(self.save_every, "train.save_every")
        return None


class MemorySettings(Section):
    """The `memory` section trades memory for time. The gradients are exact with any of its values.

    The run's plan resolves each `auto`, so you rarely need to set these. See
    [Fitting a run into memory](../guides/memory.md).
    """

    tile: Count | Auto = "auto"
    """The number of tokens that pass through a layer's projections and MLP together. A smaller tile uses less memory,
    but makes smaller and less efficient kernel calls. `auto` picks a size from the width of the model.
    """

    experts_per_slice: Count | Auto = "auto"
    """The number of routed experts that are gathered and expanded together, in a mixture-of-experts model. Fewer use
    less GPU memory. `auto` picks as many as have 2^28 weights on a GPU, which are 512 MiB in bf16.
    """

    head_groups: Count | Auto = "auto"
    """Computes attention in at least this many groups of heads, one group after the other. More groups use less memory.
    `auto` picks a number from the length of the rows and the size of the heads.
    """

    split_heads: bool = True
    """What to do when the sequence-parallel size does not divide the number of attention heads. With `true`, several
    ranks share the work of each remaining head. With `false`, each rank gets only complete heads, which leaves some
    ranks idle for part of the time.
    """

    keep_activations: types.LayerCount = "auto"
    """How many layers keep all their activations for the backward pass, and so recompute nothing. Such layers are
    faster, but need much more memory. `auto` means as many layers as fit, `true` means all, and `false` means none. A
    number sets the count.
    """

    keep_attention: bool = True
    """Whether each layer keeps attention's output for the backward pass. With `false`, a layer keeps one tensor
    instead of two, but attention's forward pass runs twice.
    """

    recompute_layers: types.LayerCount = "auto"
    """How many layers are recomputed in groups, where a group keeps only its input and runs again in the backward pass.
    `auto` recomputes as few layers as it takes to fit, `true` as many as give the least memory, and `false` none. A
    number sets the count.
    """

    fuse: bool | Auto = "auto"
    """Whether to compile the element-wise operations, such as norms and RoPE, into [fused kernels](kernels.md).
    Compiling adds about 20 seconds to a node's first start on a CPU, and has not been timed on a GPU. On a GPU, `auto`
    compiles if a rank's tokens times the hidden size times the number of layers is at least 2^28, which is 2,048 tokens
    of Llama-3.1-8B. On a CPU, that product must be at least 2^23, and a rank must have at least 4,096 tokens.
    """

    offload_activations: bool | Auto = "auto"
    """`true` moves the activations that are kept for the backward pass to host memory, which frees GPU memory. `false`
    leaves them on the GPU. `auto` offloads them only if the run would not otherwise fit on the GPU.
    """

    check: bool = True
    """`true` refuses to start a run that is estimated not to fit in memory. Set it to `false` to try the run anyway."""


class Config(Section):
    """A run's settings. Create them with `load_config`, which also adopts the literal values of the DeepSpeed JSON."""

    output_dir: types.PathText = "runs/run"
    """The folder that receives the run's checkpoints, metrics and exported model. The default is `runs/NAME`, where
    NAME is the name of the settings file, or else of the first source in `data.train`. Running the same command again
    resumes the run in this folder.
    """

    ds_config: types.PathText = AUTO
    """The DeepSpeed JSON, which sets the ZeRO stage and what is offloaded. The value is a path, or the name of a
    bundled JSON: `zero2`, `zero3_no_offload` or `zero3_ulysses`. `auto` picks the fastest bundled JSON that is
    estimated to fit in memory. The `--ds_config` option overrides this setting (see [Configuration](configuration.md)).
    """

    task: types.TaskName = "sft"
    """What the model is trained to do. `sft` is supervised fine-tuning, `pretrain` trains on every token of plain text,
    `dpo` is direct preference optimization, `reward` trains a reward model, `grpo` learns from rewards, `distill`
    learns from a teacher model, and `classify` trains a classifier or a regression. You can also name your subclass of
    `ulysft.Task`, as in `my_module:MyTask` or `path/to/file.py:MyTask` (see [Configuration](configuration.md)).
    """

    dpo: DpoSettings = DpoSettings()
    grpo: GrpoSettings = GrpoSettings()
    sampling: SamplingSettings = SamplingSettings()
    distill: DistillSettings = DistillSettings()
    classify: ClassifySettings = ClassifySettings()
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    memory: MemorySettings = MemorySettings()
    _began_in_format_1: bool = PrivateAttr(default=False)
    _scoring: dict[str, bool] | None = PrivateAttr(default=None)  # The options of `scoring_task`, for `ulysft score`.

    @property
    def began_in_format_1(self) -> bool:
        """Whether these settings continue a run that release 0.1.0 began.

        Such a run must resume with the examples and the parameters that it had, so it keeps the rules that release
        0.2.0 changed. No setting asks for this: it follows from the run's record (see migrations.py).
        """
        return self._began_in_format_1

    def for_format_1_run(self) -> "Config":
        """Return a copy for which `began_in_format_1` is true."""
        copy = self.with_()
        copy._began_in_format_1 = True
        return copy

    @property
    def deepspeed(self) -> DeepSpeedJson:
        """The JSON that `ds_config` names. It is read once, and copies of the settings share it."""
        # It is cached in `__dict__`, since pydantic would compare a private attribute when it tests for equality.
        ds_json = vars(self).get("_deepspeed")
        if ds_json is None or ds_json.name != self.ds_config:
            ds_json = DeepSpeedJson.read(self.ds_config)
            vars(self)["_deepspeed"] = ds_json
        return ds_json

    def get_task(self) -> Task:
        """Create the task that the `task` setting names, with its own settings."""
        task = task_class(self.task).from_config(self)
        return task if self._scoring is None else scoring_task(task, **self._scoring)

    def for_scoring(self, *, keeps_records: bool) -> "Config":
        """Return a copy whose task only scores the records with a model of this task."""
        copy = self.with_()
        copy._scoring = {"keeps_records": keeps_records}
        return copy

    @property
    def shuffle_seed(self) -> int | None:
        """The seed of the data's order, or None if the data is not shuffled."""
        return self.train.seed if self.data.shuffle else None

    def with_(self, **sections: Any) -> "Config":
        """Return a changed copy, as in `config.with_(task="reward", data={"seq_len": 4096})`.

        A dict changes only the keys that it has. The other keys of its section keep their values.
        """
        settings = self.model_dump(exclude_unset=True)
        for name, change in sections.items():
            if isinstance(change, dict):
                settings[name] = settings.get(name, {}) | change
            else:
                settings[name] = change
        copy = Config.model_validate(settings)
        vars(copy)["_deepspeed"] = vars(self).get("_deepspeed")
        copy._began_in_format_1 = self._began_in_format_1
        copy._scoring = self._scoring
        return copy

    def plan(self, **arguments: Any) -> StepPlan:
        """Call `plan_steps` with this run's batch sizes and length.

        `arguments` gives what the settings do not know, such as `rows` and `world_size`, and overrides them.
        """
        batch_keys = {"micro_batch_size", "grad_accum", "global_batch_size", "sequence_parallel"}
        length_keys = {"epochs", "max_steps", "token_budget"}
        settings = self.train.model_dump(include=batch_keys | length_keys)
        settings["seq_len"] = self.data.seq_len
        try:
            return plan_steps(**(settings | arguments))
        except BatchSizeError as error:
            raise UserError(error.problem, self.deepspeed.hint_for_batch_sizes(error)) from None

    def schedule(self, max_steps: int) -> Schedule:
        """Return the learning rate schedule for a run of `max_steps` steps."""
        train = self.train
        warmup_steps = train.warmup_steps
        if warmup_steps is None:
            # The product is exact, since a float that is a little too large would round up to one more step.
            warmup_steps = math.ceil(Fraction(str(train.warmup_ratio)) * max_steps)
        return Schedule(
            peak=self._default_learning_rate() if train.lr == "auto" else train.lr,
            max_steps=max_steps,
            warmup_steps=warmup_steps,
            decay=train.lr_schedule,
            warmup_curve=train.warmup_curve,
            min_ratio=train.min_lr_ratio,
        )

    def _default_learning_rate(self) -> float:
        if self.lora.r:
            learning_rate = LORA_LR
        elif self.model.init == "random":
            learning_rate = FROM_SCRATCH_LR
        else:
            learning_rate = FULL_TUNING_LR
        return learning_rate * self.get_task().lr_scale


def _fields_by_dotted_key() -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            for key, section_field in type(field.default).model_fields.items():
                fields[f"{name}.{key}"] = section_field
        else:
            fields[name] = field
    return fields


# Every setting's pydantic field, under its dotted key, such as "train.lr".
SETTING_FIELDS = _fields_by_dotted_key()
