"""Every setting, with its type and default. docs/settings.md says what each one does."""

import math
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ulysft.steps import Schedule, StepPlan, plan_steps
from ulysft.units import parse_count, parse_duration

# Adapters start at zero and see a low-rank gradient, so they need about ten times the rate of full tuning.
FULL_LR, LORA_LR, FROM_SCRATCH_LR = 2e-5, 2e-4, 6e-4


def _duration(text: str) -> str:
    parse_duration(text, "It")
    return text


Count = Annotated[int, BeforeValidator(lambda value: parse_count(value, "It"))]
Duration = Annotated[str, AfterValidator(_duration)]
Share = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(Section):
    name: Text | None = None
    tokenizer: Text | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    attention: Literal["auto", "flash", "flash2", "flash3", "flash3_hub", "flash4", "cudnn", "torch"] = "auto"
    rope: dict[str, Any] | None = None
    load_in_4bit: bool = False


class LoraSettings(Section):
    r: int = Field(default=0, ge=0)
    alpha: float = Field(default=32, gt=0)
    dropout: Share = 0.0
    target_modules: Text | list[Text] = "all-linear"
    modules_to_save: list[Text] = []


class DataSettings(Section):
    train: Text | list[Text] | None = None
    eval: Text | list[Text] | None = None
    eval_fraction: Share = 0.0
    columns: dict[str, str] = {}
    seq_len: Count | None = None
    marker: Text | None = "### Answer:"
    prompt_marker: Text | None = None
    packing: bool = True
    share_context: bool = False
    shuffle: bool = True
    overlong: Literal["error", "drop", "trim_context"] = "error"
    bad_records: Literal["error", "skip"] = "error"
    streaming: bool = False
    stride: Count | None = None
    cache_dir: Text | None = None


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
    warmup_steps: int | None = Field(default=None, ge=0)
    warmup_curve: Literal["linear", "log"] = "linear"
    adam_betas: tuple[Share, Share] = (0.9, 0.999)
    adam_eps: float = Field(default=1e-8, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**32)
    eval_every: Count | None = None
    save_every: Annotated[int, Field(ge=1)] | Duration | None = "30m"
    keep_checkpoints: Count = 2
    timeout: Duration = "1h"
    resume: Text = "auto"


class MemorySettings(Section):
    tile: Count | Auto = "auto"
    head_groups: Count | Auto = "auto"
    keep_attention: bool = True
    offload_activations: bool | Auto = "auto"
    check: bool = True


class Config(Section):
    """A run's settings. Make one with `load_config`, which also reads the DeepSpeed JSON's literals."""

    output_dir: Text = "runs/run"
    ds_config: Text = "zero3_ulysses"
    task: Literal["sft", "pretrain", "reward"] = "sft"
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    memory: MemorySettings = MemorySettings()

    def with_(self, **sections: Any) -> "Config":
        """A changed copy: `config.with_(task="reward", data={"seq_len": 4096})`."""
        values = self.model_dump(exclude_unset=True)
        for name, change in sections.items():
            values[name] = values.get(name, {}) | change if isinstance(change, dict) else change
        return Config.model_validate(values)

    def plan(self, **counted: Any) -> StepPlan:
        """`plan_steps` with this run's batch sizes and length. `counted` gives the data's size and the ranks."""
        train = self.train
        settings: dict[str, Any] = {
            "seq_len": self.data.seq_len,
            "micro_batch_size": train.micro_batch_size,
            "grad_accum": train.grad_accum,
            "global_batch_size": train.global_batch_size,
            "sequence_parallel": train.sequence_parallel,
            "epochs": train.epochs,
            "max_steps": train.max_steps,
            "token_budget": train.token_budget,
        }
        return plan_steps(**settings | counted)

    def schedule(self, max_steps: int) -> Schedule:
        train = self.train
        usual = LORA_LR if self.lora.r else FROM_SCRATCH_LR if self.model.init == "random" else FULL_LR
        warmup = math.ceil(Fraction(str(train.warmup_ratio)) * max_steps)
        return Schedule(
            peak=usual if train.lr == "auto" else train.lr,
            max_steps=max_steps,
            warmup_steps=warmup if train.warmup_steps is None else train.warmup_steps,
            decay=train.lr_schedule,
            warmup_curve=train.warmup_curve,
            min_ratio=train.min_lr_ratio,
        )


def setting_names() -> list[str]:
    """Every dotted key."""
    names = []
    for name, field in Config.model_fields.items():
        inner = type(field.default).model_fields if isinstance(field.default, Section) else None
        names += [f"{name}.{key}" for key in inner] if inner else [name]
    return names
