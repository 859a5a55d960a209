"""What a saved PEFT adapter says about itself, without its weights."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from ulysft.config.lora import EXPERTS
from ulysft.config.schema import LoraSettings
from ulysft.errors import UserError, brief
from ulysft.remote import hub

CONFIG, BASE = "adapter_config.json", "base_model_name_or_path"
RECORD = "ulysft.json"  # An export's own record: see checkpoint/export_record.py.
# The keys of embeddings and output heads, which have a row for each token.
BY_TOKEN = re.compile(
    r"(embed(?!_pos)\w*|wte|head|output_projection|\bw)(\.token_adapter\.base_layer)?\.(weight|bias)$"
)
# Plain LoRA may have any value for these. Any other key that is set is a variant.
_PLAIN = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "modules_to_save", "trainable_token_indices"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *(BASE, "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size"),
}
_PLAIN_VALUES: dict[str, list[Any]] = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": [True, "gaussian"]}
# These variants can be scored, though not trained. Others change the base's weights, or need them as PEFT loads them.
_SCORABLE = {"rank_pattern", "alpha_pattern", "bias", "lora_bias", "ensure_weight_tying", "eva_config"}
_SCORABLE_INITS = ("eva", "orthogonal")
_MERGE_IT = "Merge it with PEFT, and name the result as model.name."


@dataclass(frozen=True)
class SavedAdapter:
    source: str  # its folder, or its id at a commit
    values: dict[str, Any]  # of its config
    weights: str  # that file's name
    shapes: dict[str, list[int]]  # of its tensors, if they are in a safetensors file
    record: dict[str, Any]  # empty unless ulysft exported it

    @classmethod
    def read(cls, name: str, commits: hub.Commits) -> Self:
        source = hub.pin_model(name, commits, CONFIG)
        if hub.is_mistyped_path(name) and source == name:
            raise UserError(f"model.adapter={name} does not exist.", "Give an adapter's folder, such as a run's final.")
        if (path := hub.model_file(source, CONFIG)) is None:
            hint = "Give the final or best folder of a LoRA run. A whole model goes in model.name."
            raise UserError(f"model.adapter={name} has no {CONFIG}.", hint)
        weights = hub.model_file(source, "adapter_model.safetensors") or hub.model_file(source, "adapter_model.bin")
        if weights is None:
            raise UserError(f"The adapter {name} has no adapter_model.safetensors.", "Copy it again.")
        try:
            values, shapes = dict(json.loads(path.read_bytes())), _shapes(weights)
            record_path = hub.optional_file(source, RECORD)
            record = dict(json.loads(record_path.read_bytes())) if record_path else {}
        except UserError:
            raise
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise UserError(f"The adapter {name} is damaged: {brief(error)}", "Copy it again.") from None
        # A linked base is for other loaders, and may not have been copied along. We apply its changes ourselves.
        if "linked_base" in record and values.get(BASE) == record["linked_base"]:
            values[BASE] = record["base"]
        return cls(source, values, weights.name, shapes, record)

    @property
    def rows(self) -> int:
        """The rows of the embeddings or the head, if it holds them whole."""
        return max((shape[0] for key, shape in self.shapes.items() if BY_TOKEN.search(key)), default=0)

    def has(self, file: str) -> bool:
        return hub.model_file(self.source, file, cached_only=hub.is_offline()) is not None

    @property
    def files(self) -> list[Path]:
        """Its config and its weights, fetched to this node."""
        return [hub.model_file(self.source, name) or Path(self.source, name) for name in (CONFIG, self.weights)]

    @property
    def base(self) -> str:
        if not (name := self.values.get(BASE)):
            raise UserError(f"{self.source}/{CONFIG} names no {BASE}.", "Add it.")
        return name

    def is_for(self, model: str) -> bool:
        return self.values.get(BASE) in (hub.split(model)[0], str(Path(model).resolve()))

    @property
    def saved_modules(self) -> list[str]:
        """PEFT lists a score head too, which the task decides."""
        return [name for name in self.values.get("modules_to_save") or () if name not in ("score", "classifier")]

    def token_ids(self, module: str | None = None) -> list[int]:
        """Those whose rows it has trained in the module of that last name, or in any."""
        found = self.values.get("trainable_token_indices") or []
        if not isinstance(found, dict):
            return found
        return [n for name, ids in found.items() if module in (None, name.rpartition(".")[2]) for n in ids]

    def require_scorable(self) -> None:
        for key, value in self._variant_settings().items():
            if key not in _SCORABLE and not (key == "init_lora_weights" and value in _SCORABLE_INITS):
                problem = f"The adapter {self.source} has {key}={json.dumps(value)}, which ulysft cannot evaluate."
                raise UserError(problem, _MERGE_IT)

    def settings(self, asked: LoraSettings) -> dict[str, Any]:
        """The `lora` section of a run that continues training it."""
        for key, value in self._variant_settings().items():
            problem = f"model.adapter={self.source} has {key}={json.dumps(value)}, and only plain LoRA is trained."
            raise UserError(problem, _MERGE_IT)
        values = self.values
        targets = values.get("target_modules") or []
        if not isinstance(targets, str):
            targets = [*sorted(targets), *[EXPERTS] * bool(values.get("target_parameters"))]
        own = {"r": values.get("r", 8), "alpha": values.get("lora_alpha", 8), "target_modules": targets}
        own |= {"use_rslora": bool(values.get("use_rslora")), "modules_to_save": self.saved_modules}
        given = asked.model_dump(exclude_unset=True, include={"r", "alpha", "use_rslora"})
        given |= asked.model_dump(exclude_defaults=True, include={"target_modules", "modules_to_save"})
        as_first_given = self.record.get("run", {}).get("identity", {}).get("lora", {})
        for key, value in given.items():
            is_same = _comparable(value) in (_comparable(own[key]), _comparable(as_first_given.get(key)))
            if not is_same and (key, value) != ("r", 0):
                problem = f"lora.{key} is {value}, but model.adapter={self.source} has {own[key]}."
                raise UserError(problem, f"Remove lora.{key}: the adapter keeps its own.")
        return own

    def _variant_settings(self) -> dict[str, Any]:
        """The entries of its config that make it something other than plain LoRA."""
        values = {"peft_type": self.values.get("peft_type"), **self.values}  # This one says most, so it comes first.
        if not self.saved_modules:  # The rows of added tokens stay tied in any case.
            values.pop("ensure_weight_tying", None)
        is_set = {key: value for key, value in values.items() if value and key not in _PLAIN}
        return {key: value for key, value in is_set.items() if value not in _PLAIN_VALUES.get(key, ())}


def _comparable(setting: Any) -> Any:
    """Modules may be given in any order, as a list or as one text."""
    if isinstance(setting, str):
        setting = setting.replace(",", " ").split()
    return sorted(setting) if isinstance(setting, list) else setting


def _shapes(weights: Path) -> dict[str, list[int]]:
    if weights.suffix != ".safetensors":
        return {}
    with safe_open(weights, "numpy") as opened:
        return {key: opened.get_slice(key).get_shape() for key in opened.offset_keys()}
