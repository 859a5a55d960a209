"""Every setting, with its type and default. docs/settings.md says what each one does."""

import math
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationInfo, field_validator

from ulysft.config import values
from ulysft.config.ds_json import AUTO, DeepSpeedJson
from ulysft.config.kinds import is_number, kinds
from ulysft.config.values import Auto, Count, Duration, Epoch, NonEmpty, Share
from ulysft.errors import UserError
from ulysft.steps import BatchSizeError, Schedule, StepPlan, plan_steps
from ulysft.tasks import Task, task_class
from ulysft.units import parse_duration

# Adapters start at zero and see a low-rank gradient, so they need about ten times the rate of full tuning.
FULL_LR, LORA_LR, FROM_SCRATCH_LR = 2e-5, 2e-4, 6e-4
# The fields of a record that are read, to which `data.columns` maps a file's own.
FIELDS = (
    *("text", "prompt", "completion", "context", "question", "answer", "qa", "instruction", "input", "output"),
    *("messages", "conversations", "system", "tools", "chat_template_kwargs", "chosen", "rejected", "split"),
    *("query", "answers", "response", "qas", "conversation", "history", "system_prompt", "functions"),
    "reasoning_content",
    *("input_ids", "token_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"),
)
# At zero these are turned off, so `no` and `off` can only mean that.
_OFF_AT_ZERO = {
    *("r", "dropout", "eval_fraction", "min_lr_ratio", "sft_weight"),
    *("warmup_ratio", "warmup_steps", "weight_decay", "max_grad_norm"),
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_as_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Pydantic would take `lr: yes` for 1.0."""
        name = str(info.field_name)
        off = value is False and name in _OFF_AT_ZERO
        if values.holds(value, bool) and not off and is_number(annotation := cls.model_fields[name].annotation):
            none = ", or null for none" * (type(None) in kinds(annotation))
            raise UserError("It is no switch.", f"It takes no yes, no, on, off, true or false: give a number{none}.")
        return value


class ModelSettings(Section):
    name: NonEmpty | None = None
    revision: NonEmpty | None = None
    adapter: NonEmpty | None = None
    tokenizer: NonEmpty | None = None
    add_tokens: list[NonEmpty] = []
    chat_template: NonEmpty | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    attention: Literal["auto", "flash", "flash2", "flash3", "flash3_hub", "flash4", "cudnn", "torch"] = "auto"
    rope: values.Rope | None = None
    config: dict[str, Any] = {}
    load_in_4bit: bool = False
    freeze: values.Pattern | None = None

    def required_name(self) -> str:
        if self.name is None:
            raise UserError("No model is given.", "Set model.name to a Hugging Face id or a folder.")
        return self.name


class LoraSettings(Section):
    r: int = Field(default=0, ge=0)
    alpha: float = Field(default=32, gt=0)
    use_rslora: bool = False
    dropout: Share = 0.0
    target_modules: NonEmpty | list[NonEmpty] = "all-linear"
    modules_to_save: values.Names = []

    def target_names(self) -> list[str]:
        """`target_modules`, if it is names and not a regular expression."""
        if isinstance(self.target_modules, str):
            return [] if self.target_pattern() else self.target_modules.replace(",", " ").split()
        return self.target_modules

    def target_pattern(self) -> re.Pattern[str] | None:
        """`target_modules`, if it is a regular expression and not names."""
        if not isinstance(self.target_modules, str) or re.fullmatch(r"(all-linear|[\w, ])+", self.target_modules):
            return None
        try:
            return re.compile(self.target_modules)
        except re.error as error:
            problem = f"lora.target_modules is not a regular expression: {error}."
            raise UserError(problem, "Give a list of names.") from None


class DpoSettings(Section):
    beta: float = Field(default=0.1, gt=0)
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    sft_weight: float = Field(default=0.0, ge=0)
    reference: NonEmpty | None = None


class DataSettings(Section):
    train: NonEmpty | list[NonEmpty] | None = None
    weights: list[Annotated[float, Field(gt=0, le=1000)]] | None = None
    eval: NonEmpty | list[NonEmpty] | None = None
    eval_fraction: Share = 0.0
    columns: dict[str, str] = {}
    ignore_fields: values.Names = []
    turns: Literal["auto", "whole"] = "auto"
    encoding: values.Encoding | None = None
    seq_len: Count | None = None
    marker: NonEmpty | None = "### Answer:"
    prompt_marker: NonEmpty | None = None
    packing: bool = True
    share_context: bool | Literal["tree"] = False
    repeated_turns: Literal["each", "once"] = "each"
    shuffle: bool = True
    overlong: Literal["error", "drop", "trim_context"] = "error"
    bad_records: Literal["error", "skip"] = "error"
    streaming: bool = False
    stride: Count | None = None
    cache_dir: NonEmpty | None = None

    def sources(self, key: str) -> list[str]:
        """The entries of `train` or `eval`."""
        names = getattr(self, key)
        return [names] if isinstance(names, str) else names or []

    def cache_root(self) -> Path:
        from huggingface_hub.constants import HF_HOME

        return Path(self.cache_dir or Path(HF_HOME) / "ulysft").absolute()


class TrainSettings(Section):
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
    min_lr_ratio: Share = 0.0
    warmup_ratio: float = Field(default=0.03, ge=0, le=1)
    warmup_steps: values.WarmupSteps | None = None
    warmup_curve: Literal["linear", "log"] = "linear"
    adam_betas: tuple[Share, Share] = (0.9, 0.999)
    adam_eps: float = Field(default=1e-8, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**32)
    eval_every: values.Steps | Epoch | None = None
    save_every: Annotated[int, Field(ge=1)] | Duration | Epoch | None = "30m"
    keep_checkpoints: Count = 2
    keep_best: values.Figure | None = None
    patience: Count | None = None
    report_to: values.Loggers = ["tensorboard"]
    timeout: Duration = "1h"
    resume: values.Resume = "auto"

    def steps_between(self, key: str, plan: StepPlan) -> int | None:
        """`eval_every` or `save_every`, unless it is off or a duration."""
        every = getattr(self, key)
        return plan.steps_per_epoch if every == "epoch" else every if isinstance(every, int) else None

    @property
    def seconds_between_saves(self) -> float | None:
        every = self.save_every
        return parse_duration(every, "train.save_every") if isinstance(every, str) and every != "epoch" else None


class MemorySettings(Section):
    tile: Count | Auto = "auto"
    head_groups: Count | Auto = "auto"
    split_heads: bool = True
    keep_activations: values.Layers = "auto"
    keep_attention: bool = True
    recompute_layers: values.Layers = "auto"
    fuse: bool | Auto = "auto"
    offload_activations: bool | Auto = "auto"
    check: bool = True


class Config(Section):
    """A run's settings. Make one with `load_config`, which also reads the DeepSpeed JSON's literals."""

    output_dir: NonEmpty = "runs/run"
    ds_config: NonEmpty = AUTO
    task: values.TaskName = "sft"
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
        0.2.0 changed. No setting asks for this: it follows from the run's record (see checkpoint/format_1.py).
        """
        return self._began_in_format_1

    def for_format_1_run(self) -> "Config":
        changed = self.with_()
        changed._began_in_format_1 = True
        return changed

    @property
    def deepspeed(self) -> DeepSpeedJson:
        """The JSON that `ds_config` names. It is read once, and copies of the settings share it."""
        if (found := vars(self).get("_deepspeed")) is None or found.name != self.ds_config:
            found = vars(self)["_deepspeed"] = DeepSpeedJson.read(self.ds_config)
        return found

    def get_task(self) -> Task:
        """Make the task that the `task` setting names, with its own settings."""
        return task_class(self.task).from_config(self)

    @property
    def shuffle_seed(self) -> int | None:
        return self.train.seed if self.data.shuffle else None

    def with_(self, **sections: Any) -> "Config":
        """A changed copy: `config.with_(task="reward", data={"seq_len": 4096})`."""
        given = self.model_dump(exclude_unset=True)
        for name, change in sections.items():
            given[name] = given.get(name, {}) | change if isinstance(change, dict) else change
        changed = Config.model_validate(given)
        vars(changed)["_deepspeed"] = vars(self).get("_deepspeed")
        changed._began_in_format_1 = self._began_in_format_1
        return changed

    def plan(self, **counted: Any) -> StepPlan:
        """`plan_steps` with this run's batch sizes and length. `counted` gives the data's size and the ranks."""
        batch = {"micro_batch_size", "grad_accum", "global_batch_size", "sequence_parallel"}
        settings = self.train.model_dump(include=batch | {"epochs", "max_steps", "token_budget"})
        settings["seq_len"] = self.data.seq_len
        try:
            return plan_steps(**settings | counted)
        except BatchSizeError as error:
            raise UserError(error.problem, self.deepspeed.batch_hint(error.hint)) from None

    def schedule(self, max_steps: int) -> Schedule:
        train = self.train
        usual = LORA_LR if self.lora.r else FROM_SCRATCH_LR if self.model.init == "random" else FULL_LR
        warmup = math.ceil(Fraction(str(train.warmup_ratio)) * max_steps)
        return Schedule(
            peak=usual * self.get_task().lr_scale if train.lr == "auto" else train.lr,
            max_steps=max_steps,
            warmup_steps=warmup if train.warmup_steps is None else train.warmup_steps,
            decay=train.lr_schedule,
            warmup_curve=train.warmup_curve,
            min_ratio=train.min_lr_ratio,
        )


def annotations() -> dict[str, Any]:
    """Every dotted key, and its type."""
    found: dict[str, Any] = {}
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            found |= {f"{name}.{key}": one.annotation for key, one in type(field.default).model_fields.items()}
        else:
            found[name] = field.annotation
    return found


def setting_names() -> list[str]:
    return list(annotations())
