"""The JSON records that a run stores: run.json, each checkpoint's checkpoint.json, and each export's ulysft.json.

The fields here are the keys on disk. A change to them needs a new `FORMAT`, and an upgrade in `migrations.py`.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ulysft import migrations
from ulysft.runtime import checksummed_json

FORMAT = 2

# What a message calls the values of a run's identity that are not stored under the name of a setting.
_VALUE_NAMES = {
    ("data", "content"): "the training data",
    ("data", "tokenizer"): "the tokenizer",
    ("data", "examples"): "the number of training examples",
    ("data", "rows"): "the number of training rows",
    ("data", "window_bytes"): "the size of the stream's window in bytes",
    ("model", "weights"): "the model's weights",
    ("model", "adapter"): "model.adapter",
    ("model", "added_tokens"): "the list of added token ids",
    ("model", "config"): "model.config",
    ("model", "freeze"): "model.freeze",
    ("model", "load_in_4bit"): "model.load_in_4bit",
    ("model", "quantize_experts"): "model.quantize_experts",
    ("schedule", "peak"): "the learning rate",
    ("schedule", "max_steps"): "the number of steps",
    ("schedule", "warmup_steps"): "the number of warm-up steps",
    ("schedule", "warmup_curve"): "train.warmup_curve",
    ("schedule", "decay"): "train.lr_schedule",
    ("schedule", "min_ratio"): "train.min_lr_ratio",
    ("schedule", "rows_per_step"): "the number of rows per step",
}
# For any other value, this goes before its key. The keys of the data's section are complete names already.
_KEY_PREFIXES = {"data": "", "model": "the model's ", "optimizer": "train.", "full_digests": "the checksum of the "}
_CHECKSUM = re.compile(r"[0-9a-f]{16,}")


class Difference(NamedTuple):
    """One value in which the identities of two runs differ."""

    section: str
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        prefix = _KEY_PREFIXES.get(self.section, f"{self.section}.")
        name = _VALUE_NAMES.get((self.section, self.key), prefix + self.key)
        if any(isinstance(value, str) and _CHECKSUM.fullmatch(value) for value in (self.before, self.now)):
            return f"{name} changed"  # The value of a checksum would tell the user nothing.
        return f"{name} was {json.dumps(self.before)}, and is now {json.dumps(self.now)}"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def as_json(self) -> dict[str, Any]:
        """Return the values that were given or read. A default stands for a key that is absent."""
        return self.model_dump(mode="json", exclude_unset=True)


class IdentitySection(Record):
    """A part of a run's identity. It names the values that code reads, and carries the others for comparison."""

    model_config = ConfigDict(extra="allow")


class ModelIdentity(IdentitySection):
    weights: str | None  # A digest of the pretrained weights. Random weights have none.
    load_in_4bit: bool
    quantize_experts: bool = False  # Only a run in 4 bits records it.
    adapter: str | None  # A digest of the adapter that the run began with.
    freeze: str | None
    added_tokens: list[int]
    rope_parameters: dict[str, Any] | None = None


class LoraIdentity(IdentitySection):
    r: int  # Zero for full tuning.


class ScheduleIdentity(IdentitySection):
    peak: float
    max_steps: int
    warmup_steps: int
    decay: str
    rows_per_step: int


class RunIdentity(IdentitySection):
    """Everything that decides a run's result. A run can resume from a checkpoint only while this is unchanged.

    A task that has settings of its own adds a section under their name.
    """

    data: dict[str, Any]  # The data's fingerprint, with the settings that shape it.
    model: ModelIdentity
    lora: LoraIdentity
    schedule: ScheduleIdentity
    optimizer: dict[str, Any]
    full_digests: dict[str, str | None] | None = None  # Only a run that began in format 1 has these: see migrations.py.

    @property
    def base_digest(self) -> str | None:
        """The best digest that the run has of the pretrained weights."""
        return (self.full_digests or {}).get("base") or self.model.weights

    def differences(self, now: "RunIdentity") -> list[Difference]:
        """List what has changed since this identity was stored. Keys that a later release added are not compared."""
        values = self.as_json()
        if now.full_digests is None:
            values.pop("full_digests", None)
        # A constant learning rate does not depend on the run's length, so a longer run is then the same run.
        if self.schedule.decay == now.schedule.decay == "constant":
            del values["schedule"]["max_steps"]
        return list(_differences(values, now.as_json(), ()))


class EvaluationData(Record):
    """Which data the run evaluates on. Only evaluations of the same data can be compared."""

    data: str | None  # A digest of the data.
    since: int  # The first step that was evaluated on it.
    sets: dict[str, "EvaluationData"] = {}  # The same for each named set, which changes independently of the others.

    def of_set(self, name: str | None) -> "EvaluationData":
        """Return the entry of a named set, or without a name that of all the data."""
        return self if name is None else self.sets[name]


class RunSummary(Record):
    """The part of a run's record that decides whether and how it resumes. An export has only the required fields."""

    identity: RunIdentity
    first_format: int  # The format in which the run began.
    batch_settings: tuple[int | None, int | None]  # train.grad_accum and train.global_batch_size, as they were given.
    warmup_ratio: float | None
    resume: str | None = None  # train.resume, as it was given.
    commits: dict[str, str] = {}  # The commit of each model and data set on the hub.
    streamed_files: list[str] = []  # The version of each file of a stream.
    limits: list[Any] | None = None  # The settings that can end the run before its last step.
    evaluation: EvaluationData | None = None
    is_early_format_1: bool = Field(default=False, exclude=True)  # See migrations.py.

    @property
    def began_in_format_1(self) -> bool:
        return self.first_format == 1

    def for_export(self) -> "RunSummary":
        """Return the part that an export carries, which is handed to other people."""
        required = {name for name, field in RunSummary.model_fields.items() if field.is_required()}
        return RunSummary(**{name: getattr(self, name) for name in required})


class RunRecord(RunSummary):
    """run.json. Each checkpoint has a copy, which adds the position in the data."""

    layout: tuple[int, int]  # The data-parallel and the sequence-parallel size.
    template_options: list[str]  # The chat template's options that the data sets, for the model card.
    base: str  # The pretrained model: an absolute path, or its id on the hub.
    base_revision: str | None
    base_vocab_size: int | None  # The size of the base's vocabulary, if the run has grown it.
    dtype: str
    extends_rope: bool
    changes_config: bool  # The run changed the base's config in a way that inference has to know.
    exports_base_keys: bool  # Exports have the tensor names of the base's files.
    position: dict[str, Any] | None = None


class FileEntry(Record):
    """One file of a checkpoint or an export."""

    bytes: int
    crc32: int
    # The shards in this file: for each parameter, the first element and the number of elements.
    runs: dict[str, tuple[int, int]] = {}


class Manifest(Record):
    """checkpoint.json."""

    step: int
    shapes: dict[str, list[int]] = Field(min_length=1)  # The shape of each trained parameter.
    run: RunRecord
    metrics: tuple[int, int] | None = None  # The length and the CRC-32 of metrics.jsonl at this step.
    files: dict[str, FileEntry] = {}

    @model_validator(mode="after")
    def _position_is_at_the_step(self) -> Self:
        if (self.run.position or {}).get("step") != self.step:
            raise ValueError("The position in the data is not that of the step.")
        return self


class BestMetric(Record):
    """Why an export is its run's best: the evaluation metric, the data that it was measured on, and its value."""

    figure: str  # The metric's name.
    data: str | None
    value: float


class ExportRecord(Record):
    """ulysft.json. Only a record of format 1's early builds lacks `last`, `run` and `files`."""

    ulysft: str  # The version that wrote it.
    step: int
    base: str
    last: bool | None = None  # Whether the run ended at this step.
    best: BestMetric | None = None
    linked_base: str | None = None
    run: RunSummary | None = None
    files: dict[str, FileEntry] | None = None

    @property
    def began_in_format_1(self) -> bool:
        return self.run is None or self.run.began_in_format_1

    def is_of_run(self, identity: RunIdentity) -> bool:
        """Tell whether this may be an export of the run with that identity."""
        return self.run is None or not self.run.identity.differences(identity)


StoredRecord = TypeVar("StoredRecord", RunRecord, Manifest, ExportRecord)
_UPGRADES: dict[type[Record], Callable[[dict[str, Any], int], dict[str, Any]]] = {
    RunRecord: migrations.upgrade_run,
    Manifest: migrations.upgrade_manifest,
    ExportRecord: migrations.upgrade_export,
}


def read_record(path: Path, kind: type[StoredRecord]) -> StoredRecord:
    """Read a record of any format so far. Raises `checksummed_json.Damaged` if it is not as it was written."""
    values = checksummed_json.read(path, FORMAT)
    version = values.pop("format")
    try:
        return kind.model_validate(_UPGRADES[kind](values, version))
    except (ValidationError, KeyError, TypeError, AttributeError):  # The oldest records have no checksum to tell by.
        raise checksummed_json.Damaged from None


def record_text(record: Record, indent: int | None = 2) -> str:
    """Return the content of a record's file, with today's format number and a checksum."""
    return checksummed_json.dumps({"format": FORMAT, **record.as_json()}, indent=indent)


def _differences(before: Any, now: Any, path: tuple[str, ...]) -> Iterator[Difference]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before:
            yield from _differences(before[key], now.get(key), (*path, key))
    elif before != now:
        yield Difference(path[0], ".".join(path[1:]), before, now)
