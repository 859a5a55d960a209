"""Every setting, with its type and default. docs/settings.md says what each one does."""

import math
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from ulysft.config import setting_types as types
from ulysft.config.ds_json import AUTO, DeepSpeedJson
from ulysft.config.setting_types import Auto, Count, Duration, Epoch, OptionalPath, Proportion, ReadAs, Text
from ulysft.errors import UserError
from ulysft.steps import BatchSizeError, Schedule, StepPlan, plan_steps
from ulysft.tasks import Task, task_class
from ulysft.units import parse_duration

# The learning rates that `train.lr=auto` stands for. Adapters start at zero and see a low-rank gradient, so they need
# about ten times the learning rate of full tuning.
FULL_TUNING_LR = 2e-5
LORA_LR = 2e-4
FROM_SCRATCH_LR = 6e-4

DEFAULT_WARMUP_RATIO = 0.03

# The fields of a record that the record formats read. `data.columns` maps a file's own names to these.
RECORD_FIELDS = (
    *("text", "prompt", "completion", "context", "question", "answer", "qa", "instruction", "input", "output"),
    *("messages", "conversations", "system", "tools", "chat_template_kwargs", "chosen", "rejected", "split"),
    *("query", "answers", "response", "qas", "conversation", "history", "system_prompt", "functions"),
    "reasoning_content",
    *("input_ids", "token_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"),
)

# Zero turns these settings off, so `no` and `off` can only mean zero.
_OFF_AT_ZERO = {
    *("r", "dropout", "eval_fraction", "min_lr_ratio", "sft_weight"),
    *("warmup_ratio", "warmup_steps", "weight_decay", "max_grad_norm"),
}


class Section(BaseModel):
    """An immutable group of settings, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean where a number belongs. Pydantic would take `lr: yes` for 1.0."""
        name = str(info.field_name)
        if value is False and name in _OFF_AT_ZERO:
            return value
        annotation = cls.model_fields[name].annotation
        if types.is_or_contains(value, bool) and types.takes_numbers_but_no_boolean(annotation):
            or_null = ", or null for none" if type(None) in types.scalar_types(annotation) else ""
            hint = f"It takes no yes, no, on, off, true or false: give a number{or_null}."
            raise UserError("It is a boolean.", hint)
        return value


class ModelSettings(Section):
    """Which model and tokenizer to load, and what to change in them."""

    name: OptionalPath = None
    revision: Text | None = None
    adapter: OptionalPath = None
    tokenizer: OptionalPath = None
    add_tokens: list[Text] = []
    chat_template: types.OptionalVerbatimText = None
    init: Literal["pretrained", "random"] = "pretrained"
    attention: Literal["auto", "flash", "flash2", "flash3", "flash3_hub", "flash4", "cudnn", "torch"] = "auto"
    rope: types.RopeParameters | None = None
    config: dict[str, Any] = {}
    load_in_4bit: bool = False
    freeze: Annotated[types.Regex | None, ReadAs.VERBATIM] = None

    def required_name(self) -> str:
        """Return `model.name`, or raise `UserError` if it is not set."""
        if self.name is None:
            raise UserError("No model is given.", "Set model.name to a Hugging Face id or a folder.")
        return self.name


class LoraSettings(Section):
    """The LoRA adapter. A rank of 0 means that there is none, and that every weight is tuned."""

    r: int = Field(default=0, ge=0)
    alpha: float = Field(default=32, gt=0)
    use_rslora: bool = False
    dropout: Proportion = 0.0
    target_modules: Text | list[Text] = "all-linear"
    modules_to_save: types.NameList = []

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
            problem = f"lora.target_modules is not a regular expression: {error}."
            raise UserError(problem, "Give a list of names.") from None


class DpoSettings(Section):
    """The loss and the reference model of direct preference optimization."""

    beta: float = Field(default=0.1, gt=0)
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    sft_weight: float = Field(default=0.0, ge=0)
    reference: OptionalPath = None


class DataSettings(Section):
    """Where the records are, how they become examples, and how examples are packed into rows."""

    train: types.DataSources = None
    weights: list[Annotated[float, Field(gt=0, le=1000)]] | None = None
    eval: types.DataSources = None
    eval_fraction: Proportion = 0.0
    columns: Annotated[dict[str, str], ReadAs.VERBATIM] = {}
    ignore_fields: types.NameList = []
    turns: Literal["auto", "whole"] = "auto"
    encoding: Annotated[types.Encoding | None, ReadAs.VERBATIM] = None
    seq_len: Count | None = None
    marker: types.OptionalVerbatimText = "### Answer:"
    prompt_marker: types.OptionalVerbatimText = None
    packing: bool = True
    share_context: bool | Literal["tree"] = False
    repeated_turns: Literal["each", "once"] = "each"
    shuffle: bool = True
    overlong: Literal["error", "drop", "trim_context"] = "error"
    bad_records: Literal["error", "skip"] = "error"
    streaming: bool = False
    stride: Count | None = None
    cache_dir: OptionalPath = None

    def sources(self, key: str) -> list[str]:
        """Return the entries of `data.train` or `data.eval` as a list. `key` is "train" or "eval"."""
        sources = getattr(self, key)
        if isinstance(sources, str):
            return [sources]
        return sources or []

    def cache_root(self) -> Path:
        """Return the folder that holds the token caches. By default it lies in Hugging Face's cache."""
        from huggingface_hub.constants import HF_HOME

        return Path(self.cache_dir or Path(HF_HOME) / "ulysft").absolute()


class TrainSettings(Section):
    """The run's length, its batch sizes and optimizer, and when it evaluates and saves."""

    epochs: float = Field(default=1, gt=0)
    max_steps: Count | None = None
    token_budget: Count | None = None
    micro_batch_size: Count = 1
    grad_accum: Count | None = None
    global_batch_size: Count | None = None
    sequence_parallel: Count | Literal["auto", "node"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    lr: Annotated[float, Field(ge=0)] | Auto = "auto"
    lr_schedule: Literal["cosine", "linear", "constant"] = "cosine"
    min_lr_ratio: Proportion = 0.0
    warmup_ratio: float = Field(default=DEFAULT_WARMUP_RATIO, ge=0, le=1)
    warmup_steps: types.WarmupSteps | None = None
    warmup_curve: Literal["linear", "log"] = "linear"
    adam_betas: tuple[Proportion, Proportion] = (0.9, 0.999)
    adam_eps: float = Field(default=1e-8, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**32)
    eval_every: types.StepCount | Epoch | None = None
    save_every: Annotated[int, Field(ge=1)] | Duration | Epoch | None = "30m"
    keep_checkpoints: Count = 2
    keep_best: types.MetricName | None = None
    patience: Count | None = None
    report_to: types.LoggerNames = ["tensorboard"]
    timeout: Duration = "1h"
    resume: types.Resume = "auto"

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
    """How a run trades memory for time. The memory plan resolves each `auto`."""

    tile: Count | Auto = "auto"
    head_groups: Count | Auto = "auto"
    split_heads: bool = True
    keep_activations: types.LayerCount = "auto"
    keep_attention: bool = True
    recompute_layers: types.LayerCount = "auto"
    fuse: bool | Auto = "auto"
    offload_activations: bool | Auto = "auto"
    check: bool = True


class Config(Section):
    """A run's settings. Make one with `load_config`, which also adopts the literal values of the DeepSpeed JSON."""

    output_dir: types.PathText = "runs/run"
    ds_config: types.PathText = AUTO
    task: types.TaskName = "sft"
    dpo: DpoSettings = DpoSettings()
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    memory: MemorySettings = MemorySettings()
    _began_in_format_1: bool = PrivateAttr(default=False)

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
        """Make the task that the `task` setting names, with its own settings."""
        return task_class(self.task).from_config(self)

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
