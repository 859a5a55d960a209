"""Reads what a saved PEFT adapter says about itself, without loading its weights."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from ulysft.config.lora import EXPERTS
from ulysft.config.schema import LoraSettings
from ulysft.errors import UserError, describe_error, missing_path_error
from ulysft.remote import hub

ADAPTER_CONFIG_FILE = "adapter_config.json"
# An adapter normally has no config.json, so this file has the keys of that config which say what its head predicts.
HEAD_CONFIG_FILE = "head_config.json"
HEAD_CONFIG_KEYS = ("id2label", "label2id", "problem_type")
BASE_MODEL_KEY = "base_model_name_or_path"  # The key of the adapter's config that names its base model.
EXPORT_RECORD_FILE = "ulysft.json"  # The file in which an export describes itself. See checkpoint/export_record.py.
# Matches the state dict keys of embeddings and output heads, which have a row for each token.
VOCAB_SIZED_KEY = re.compile(
    r"(embed(?!_pos)\w*|wte|head|output_projection|\bw)(\.token_adapter\.base_layer)?\.(weight|bias)$"
)

# In a plain LoRA's config these keys may have any value. Any other key that is set makes the adapter a variant, unless
# its value is listed in the next table.
_PLAIN_LORA_KEYS = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "modules_to_save", "trainable_token_indices"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *(BASE_MODEL_KEY, "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size"),
}
_PLAIN_LORA_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian"],
}
# These variants can be evaluated, though not trained. The others change the base model's weights, or need those weights
# as PEFT loads them.
_EVALUABLE_KEYS = {"rank_pattern", "alpha_pattern", "bias", "lora_bias", "ensure_weight_tying", "eva_config"}
_EVALUABLE_INITS = ("eva", "orthogonal")
_MERGE_HINT = "Merge the adapter into its base model with PEFT, and set model.name to the merged model."
_COPY_HINT = "Copy or download the adapter again."

_PEFT_DEFAULT_RANK = 8
_PEFT_DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class SavedAdapter:
    """A PEFT adapter in a folder or on the hub."""

    source: str  # Its folder, or its hub id at a commit.
    peft_config: dict[str, Any]  # The content of adapter_config.json.
    weights_file: str  # The name of the file that holds its weights.
    shapes: dict[str, list[int]]  # The shape of each tensor. This is empty unless they are in a safetensors file.
    export_record: dict[str, Any]  # The content of ulysft.json. This is empty unless ulysft exported the adapter.
    head_config: dict[str, Any]  # The content of head_config.json, or nothing.

    @classmethod
    def read(cls, name: str, commits: hub.Commits) -> Self:
        """Read the adapter that `model.adapter` names. A hub id is pinned to its commit in `commits`."""
        source = hub.pin_model(name, commits, ADAPTER_CONFIG_FILE)
        if hub.is_mistyped_path(name) and source == name:
            expected = "the folder of a LoRA adapter, such as the final/ folder of a LoRA run"
            raise missing_path_error("model.adapter", name, expected)
        config_path = hub.model_file(source, ADAPTER_CONFIG_FILE)
        if config_path is None:
            hint = (
                "Set it to the final/ or best/ folder of a LoRA run. "
                "If this is a full model, set model.name to it instead."
            )
            raise UserError(f"model.adapter={name} has no {ADAPTER_CONFIG_FILE}.", hint)
        weights = hub.model_file(source, "adapter_model.safetensors") or hub.model_file(source, "adapter_model.bin")
        if weights is None:
            raise UserError(f"The adapter {name} has no adapter_model.safetensors.", _COPY_HINT)

        try:
            peft_config = _read_json_object(config_path)
            shapes = _read_tensor_shapes(weights)
            record_path = hub.optional_file(source, EXPORT_RECORD_FILE)
            export_record = _read_json_object(record_path) if record_path else {}
            head_path = (
                hub.optional_file(source, HEAD_CONFIG_FILE) if peft_config.get("task_type") == "SEQ_CLS" else None
            )
            head_config = _read_json_object(head_path) if head_path else {}
        except UserError:  # It is a ValueError too, but already says what is wrong.
            raise
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise UserError(f"The adapter {name} is damaged: {describe_error(error)}", _COPY_HINT) from None

        # A linked base is a changed copy of the base model for other loaders, and may not have been copied along with
        # the adapter. We load the original, and apply the changes ourselves.
        if "linked_base" in export_record and peft_config.get(BASE_MODEL_KEY) == export_record["linked_base"]:
            peft_config[BASE_MODEL_KEY] = export_record["base"]
        return cls(source, peft_config, weights.name, shapes, export_record, head_config)

    @property
    def saved_vocab_size(self) -> int:
        """The vocabulary size of the embeddings or the head that the adapter holds in full, or 0 if it holds none."""
        return max((shape[0] for key, shape in self.shapes.items() if VOCAB_SIZED_KEY.search(key)), default=0)

    @property
    def files(self) -> list[Path]:
        """The paths of its config and its weights, which are downloaded to this node if need be."""
        return [
            hub.model_file(self.source, name) or Path(self.source, name)
            for name in (ADAPTER_CONFIG_FILE, self.weights_file)
        ]

    @property
    def base_model_name(self) -> str:
        """The folder or hub id of the model that it was trained on."""
        name = self.peft_config.get(BASE_MODEL_KEY)
        if not name:
            raise UserError(
                f"{self.source}/{ADAPTER_CONFIG_FILE} does not say which base model the adapter was trained on.",
                f"In that file, set {BASE_MODEL_KEY} to the base model's folder or Hugging Face id.",
            )
        return name

    @property
    def saved_modules(self) -> list[str]:
        """Its `modules_to_save`, without the score head. PEFT lists that too, but here the task decides on the head."""
        modules = self.peft_config.get("modules_to_save") or ()
        return [name for name in modules if name not in ("score", "classifier", "pre_classifier")]

    def has_file(self, file: str) -> bool:
        """Return whether a file of this name is in the adapter's folder or repository."""
        return hub.model_file(self.source, file, cached_only=hub.is_offline()) is not None

    def was_trained_on(self, model: str) -> bool:
        """Return whether the adapter names this folder or hub id as its base model, at whichever revision."""
        name, _ = hub.split_revision(model)
        return self.peft_config.get(BASE_MODEL_KEY) in (name, str(Path(model).resolve()))

    def trained_token_ids(self, module: str | None = None) -> list[int]:
        """Return the tokens whose embedding rows it has trained: in the module with that last name, or else in any."""
        indices = self.peft_config.get("trainable_token_indices") or []
        if not isinstance(indices, dict):
            return indices
        token_ids = []
        for module_path, module_token_ids in indices.items():
            if module is None or module == module_path.rpartition(".")[2]:
                token_ids += module_token_ids
        return token_ids

    def require_evaluable(self) -> None:
        """Raise `UserError` if the adapter is a LoRA variant that ulysft cannot evaluate."""
        for key, value in self._variant_options().items():
            is_evaluable = key in _EVALUABLE_KEYS or (key == "init_lora_weights" and value in _EVALUABLE_INITS)
            if not is_evaluable:
                problem = (
                    f"The adapter {self.source} has {key}={json.dumps(value)}, and ulysft cannot evaluate this variant."
                )
                raise UserError(problem, _MERGE_HINT)

    def lora_settings(self, requested: LoraSettings) -> dict[str, Any]:
        """Return the `lora` section for a run that continues training the adapter.

        Raises `UserError` if the adapter is not plain LoRA, or if the user's `requested` settings contradict it.
        """
        if variant_options := self._variant_options():
            key, value = next(iter(variant_options.items()))
            problem = (
                f"model.adapter={self.source} has {key}={json.dumps(value)}, but ulysft can train only plain LoRA "
                "adapters."
            )
            raise UserError(problem, _MERGE_HINT)
        adapter_settings = {
            "r": self.peft_config.get("r", _PEFT_DEFAULT_RANK),
            "alpha": self.peft_config.get("lora_alpha", _PEFT_DEFAULT_ALPHA),
            "target_modules": self._target_modules(),
            "use_rslora": bool(self.peft_config.get("use_rslora")),
            "modules_to_save": self.saved_modules,
        }
        self._refuse_contradictions(requested, adapter_settings)
        return adapter_settings

    def _target_modules(self) -> str | list[str]:
        """Return its targets as `lora.target_modules` spells them. PEFT lists routed experts as `target_parameters`."""
        targets = self.peft_config.get("target_modules") or []
        if isinstance(targets, str):
            return targets
        if self.peft_config.get("target_parameters"):
            return [*sorted(targets), EXPERTS]
        return sorted(targets)

    def _refuse_contradictions(self, requested: LoraSettings, adapter_settings: dict[str, Any]) -> None:
        """Refuse a `lora` setting that the user has given, unless it agrees with the adapter."""
        user_settings = requested.model_dump(exclude_unset=True, include={"r", "alpha", "use_rslora"})
        user_settings |= requested.model_dump(exclude_defaults=True, include={"target_modules", "modules_to_save"})
        # The settings of the run that trained the adapter are accepted too, although PEFT may spell them differently.
        original_settings = self.export_record.get("run", {}).get("identity", {}).get("lora", {})
        for key, value in user_settings.items():
            if key == "r" and value == 0:  # That is the default, and no choice of a rank.
                continue
            accepted_values = (_comparable(adapter_settings[key]), _comparable(original_settings.get(key)))
            if _comparable(value) not in accepted_values:
                problem = (
                    f"lora.{key} is {value}, but model.adapter={self.source} was trained with {adapter_settings[key]}."
                )
                raise UserError(problem, f"Remove lora.{key} from the settings, so that the adapter's value is used.")

    def _variant_options(self) -> dict[str, Any]:
        """Return the entries of its config that make it something other than plain LoRA."""
        # Messages name the first entry, and `peft_type` says the most.
        options = {"peft_type": self.peft_config.get("peft_type"), **self.peft_config}
        if not self.saved_modules:  # The rows of added tokens stay tied in any case.
            options.pop("ensure_weight_tying", None)
        return {key: value for key, value in options.items() if value and not _is_plain_lora(key, value)}


def _is_plain_lora(key: str, value: Any) -> bool:
    return key in _PLAIN_LORA_KEYS or value in _PLAIN_LORA_VALUES.get(key, ())


def _comparable(setting: Any) -> Any:
    """Normalize a `lora` setting for comparison. Modules may be given in any order, as a list or as one string."""
    if isinstance(setting, str):
        setting = setting.replace(",", " ").split()
    return sorted(setting) if isinstance(setting, list) else setting


def _read_json_object(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _read_tensor_shapes(weights: Path) -> dict[str, list[int]]:
    """Read the shapes from a safetensors header. A pickle would have to be loaded in full, so it gives none."""
    if weights.suffix != ".safetensors":
        return {}
    with safe_open(weights, "numpy") as file:
        return {key: file.get_slice(key).get_shape() for key in file.offset_keys()}
