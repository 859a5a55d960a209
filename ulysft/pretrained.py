"""What a Hugging Face model says about itself without its weights: its config."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError, brief, suggest
from ulysft.log import logger
from ulysft.remote import hub
from ulysft.shipped import shipped

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_YARN = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# All else in rope parameters, such as the share of a head that turns, outlives a change of scaling.
_SCALING = (
    *("type", "factor", "original_max_position_embeddings", "max_position_embeddings", "attention_factor"),
    *_YARN,
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
)


@dataclass(frozen=True)
class Pretrained:
    """A model's config, with `model.config` and `model.rope` applied."""

    name: str
    config: PreTrainedConfig
    revision: str | None = None  # the commit, of a model on the hub
    tokenizer: str | None = None  # model.tokenizer, at its commit
    cached: bool = False  # a rank of this node has loaded the tokenizer, so the hub need not be asked again

    @classmethod
    def read(cls, settings: ModelSettings, commits: hub.Commits | None = None) -> Pretrained:
        """`commits` are those to keep to, and is added to."""
        from transformers import AutoConfig

        commits = {} if commits is None else commits
        name, revision = hub.split(source := hub.pin_model(_asked_for(settings), commits))
        tokenizer = settings.tokenizer and hub.pin_model(settings.tokenizer, commits, "tokenizer_config.json")
        if (Path(name) / "adapter_config.json").is_file():
            hint = "Name its base model, or a folder made by `ulysft export --merge`."
            raise UserError(f"model.name={name} is a LoRA adapter.", hint)
        config = load_from(AutoConfig, source, "model.name")
        if not all(hasattr(config.get_text_config(), key) for key in ("vocab_size", "num_hidden_layers")):
            raise UserError(f"{name} is a {config.model_type} model, and no language model.", "Name a decoder.")
        _override(config.get_text_config(), settings.config)
        if settings.rope is not None:
            _extend_rope(config.get_text_config(), checked_rope(settings.rope))
        return cls(name, config, revision, source if settings.tokenizer == name else tokenizer)

    @property
    def source(self) -> str:
        """Where its files are fetched from."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def text(self) -> PreTrainedConfig:
        return self.config.get_text_config()

    @property
    def vocab_size(self) -> int:
        return self.text.vocab_size

    @property
    def heads(self) -> int:
        """The most query heads of any layer."""
        return max(getattr(layer, "num_attention_heads", 1) for layer in layer_configs(self.text))

    @property
    def max_positions(self) -> int:
        """The longest example that the model can take."""
        return getattr(self.text, "max_position_embeddings", None) or 2**31 - 1

    @property
    def rope_switch(self) -> int | None:
        return rope_switch(self.text)

    def generation_config(self) -> Any:
        from transformers import GenerationConfig

        try:
            return GenerationConfig.from_pretrained(self.name, revision=self.revision)
        except (OSError, ValueError):
            return GenerationConfig.from_model_config(self.config)

    def hint_for_length(self, tokens: int) -> str:
        """What to tell someone whose example has more tokens than `max_positions`."""
        rope, limit = global_rope(self.text), f"{self.max_positions:,} positions"
        try:
            factor = -(-tokens // _trained_length(self.text)) if rope else 1
            _extend_rope(copy.deepcopy(self.text), {"rope_type": "yarn", "factor": factor})
        except UserError:
            return f"The model has {limit}, and no RoPE that yarn extends. Shorten the examples."
        setting = f"'model.rope={{rope_type: yarn, factor: {factor}}}'"
        if rope["rope_type"] == "dynamic":
            return (
                f"Beyond {limit}, dynamic RoPE changes with the input's length and cannot be trained exactly. "
                f"Use yarn: {setting}."
            )
        return f"To go beyond the model's {limit}, set {setting}."


def layer_configs(text: PreTrainedConfig) -> list[Any]:
    """Where layers differ in a value, Transformers refuses to read it from the model's own config."""
    return list(text.per_layer_config[:]) if getattr(text, "is_heterogeneous", False) else [text]


def stop_tokens(settings: Any) -> list[int]:
    found = getattr(settings, "eos_token_id", None)
    return [] if found is None else [found] if isinstance(found, int) else list(found)


def load_from(auto_class: Any, source: str, key: str, **options: Any) -> Any:
    name, revision = hub.split(source)
    if name.startswith(("/", ".")) and not Path(name).exists():
        raise UserError(f"{key}={name} does not exist.", "Give a folder, or a Hugging Face id such as org/model.")
    try:
        return auto_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:  # the hub, JSON and config validation each raise classes of their own
        what = auto_class.__name__.removeprefix("Auto").lower()
        hint = "Check that folder's files." if hub.is_folder(name) else hub.download_hint(source)
        raise UserError(f"Cannot load {what} of {key}={name}: {brief(error)}", hint) from None


def _asked_for(settings: ModelSettings) -> str:
    name, revision = hub.split(settings.required_name())
    if settings.revision and hub.is_folder(name):
        logger.warning(f"model.revision={settings.revision} is not used, since model.name={name} is a folder.")
        return name
    if revision and settings.revision not in (None, revision):
        raise UserError(f"model.name={settings.name} contradicts model.revision={settings.revision}.", "Keep one.")
    return "@".join(filter(None, (name, revision or settings.revision)))


def _override(text: PreTrainedConfig, values: dict[str, Any]) -> None:
    keys = [key for key in text.to_dict() if not key.startswith("_")]
    for key, value in values.items():
        if key.startswith("rope_"):
            raise UserError(f"model.config.{key} is not set here.", "Use model.rope.")
        if key not in keys:
            hint = "It takes the keys of the language model's config.json."
            raise UserError(f"Unknown setting model.config.{key}.{suggest(key, keys)}", hint)
        try:
            setattr(text, key, value)
            if key not in _unstable(text):
                continue
            problem = "Transformers would load it back as another value."
        except Exception as error:  # the hub's error for a strictly typed field
            problem = " ".join(str(error).split())
        raise UserError(f"model.config.{key} is {value!r}: {problem}", "Leave it out, or first set what it depends on.")


def _unstable(text: PreTrainedConfig) -> list[str]:
    """The keys that a config derives from others as it loads: the export would be another model than was trained."""
    saved = text.to_dict()
    loaded = type(text).from_dict(copy.deepcopy(saved)).to_dict()
    return [key for key in saved if loaded.get(key) != saved[key]]


def turn_off_attention_dropout(text: PreTrainedConfig) -> None:
    text.update({key: 0.0 for key, value in text.to_dict().items() if "att" in key and "drop" in key and value})


def global_rope(text: PreTrainedConfig) -> dict[str, Any]:
    """The rope parameters of the layers that see the whole example, if they have any. Others may have their own."""
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope) or {}
    return rope if "rope_type" in rope else {}


def rope_switch(text: PreTrainedConfig) -> int | None:
    """Under longrope, an example of more tokens than this has other frequencies, at all of its positions."""
    rope = global_rope(text)
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _trained_length(text: PreTrainedConfig) -> int:
    """The length that a `factor` multiplies: that of the frequencies before any scaling."""
    rope = global_rope(text)
    if rope["rope_type"] == "linear":
        return int(text.max_position_embeddings / rope["factor"])
    return rope.get("original_max_position_embeddings", text.max_position_embeddings)


def checked_rope(asked: dict[str, Any]) -> dict[str, Any]:
    """A copy of `model.rope`, judged as far as it can be without the model."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

    asked, kinds = dict(asked), ["default", *ROPE_INIT_FUNCTIONS]
    kind = asked["rope_type"] = asked.get("rope_type", asked.pop("type", None))
    if kind not in kinds:
        hint = f"Use one of {', '.join(kinds)}."
        raise UserError(f"model.rope.rope_type is {kind!r}.{suggest(str(kind), kinds)}", hint)
    keys = [*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate", "max_position_embeddings"]
    for key in asked.keys() - keys:
        hint = "It takes Transformers' rope parameters."
        raise UserError(f"Unknown setting model.rope.{key}.{suggest(key, keys)}", hint)
    factor = asked.get("factor", 1)
    if not isinstance(factor, int | float) or not 1 <= factor <= 1e6:
        raise UserError(f"model.rope.factor is {factor!r}.", "Give a number from 1 up: the new length over the old.")
    return asked


def _extend_rope(text: PreTrainedConfig, asked: dict[str, Any]) -> None:
    """Replace the model's scaling with the one asked for, and its length with the one that this reaches."""
    rope, kind, factor = global_rope(text), asked["rope_type"], asked.get("factor", 1)
    if rope.get("rope_type", "proportional") == "proportional":  # its tables have a layout of their own
        raise UserError(f"model.rope is set, but a {text.model_type} model has no RoPE to extend.", "Leave it out.")
    length = asked.pop("max_position_embeddings", None)
    trained = asked.get("original_max_position_embeddings") or _trained_length(text)
    defaults: dict[str, Any] = {key: value for key, value in rope.items() if key not in _SCALING}
    if kind == rope["rope_type"] == "yarn":  # the model was trained with these
        defaults |= {key: rope[key] for key in _YARN if key in rope}
    if kind in ("yarn", "llama3", "longrope"):
        defaults["original_max_position_embeddings"] = trained
    if kind == "llama3":
        defaults |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if "factor" in asked and kind != "dynamic" and not length and trained * factor < text.max_position_embeddings:
        raise UserError(
            f"model.rope.factor={factor} would cut the model from {text.max_position_embeddings:,} positions to "
            f"{int(trained * factor):,}: it multiplies the {trained:,} of the unscaled frequencies.",
            "Give a larger one.",
        )
    rope.clear()
    rope.update(defaults | asked | ({"factor": float(factor)} if "factor" in asked else {}))
    try:
        if kind != "dynamic":  # for `dynamic`, max_position_embeddings is where the frequencies begin to change
            reached = int(trained * factor) if "factor" in asked else text.max_position_embeddings
            text.max_position_embeddings = length or reached
        text.validate_rope()
    except Exception as error:  # KeyError, TypeError, or the hub's error for a strictly typed field
        hint = f"See {shipped('docs', 'models.md')}."
        raise UserError(f"model.rope is not valid for {kind}: {error}.", hint) from None
