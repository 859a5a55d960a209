"""What a Hugging Face model says about itself without its weights: its config."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulysft.config.schema import Config, ModelSettings
from ulysft.errors import UserError, suggest
from ulysft.log import logger
from ulysft.pretrained.adapter import BASE, CONFIG, SavedAdapter
from ulysft.pretrained.rope import checked_rope, extend_rope, global_rope, rope_switch, trained_length
from ulysft.pretrained.tokenizer import load_tokenizer
from ulysft.remote import hub

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Pretrained:
    """A model's config, with `model.config`, `model.rope` and `model.add_tokens` applied, and the adapter on it."""

    name: str
    config: PreTrainedConfig
    revision: str | None = None  # the commit, of a model on the hub
    tokenizer: str | None = None  # model.tokenizer, at its commit
    cached: bool = False  # a rank of this node has loaded the tokenizer, so the hub need not be asked again
    adapter: SavedAdapter | None = None
    token_ids: tuple[int, ...] = ()  # the added tokens, whose rows LoRA trains too
    stored_vocab_size: int | None = None  # of the weights' files, if the vocabulary has grown
    stored_config: PreTrainedConfig | None = None  # the model's own, before the settings and the adapter changed it
    stop_token_ids: tuple[int, ...] = ()  # those of `token_ids` that are trained because the answers end with them
    rebuilds_tokenizer: bool = False  # for a run that release 0.1.0 began: see `load_tokenizer`

    @classmethod
    def read(cls, settings: ModelSettings, commits: hub.Commits | None = None) -> Pretrained:
        """`commits` are those to keep to, and is added to."""
        from transformers import AutoConfig

        commits = {} if commits is None else commits
        _require_export("model.name", settings.name)
        _require_export("model.adapter", settings.adapter)
        adapter = SavedAdapter.read(settings.adapter, commits) if settings.adapter else None
        # An adapter that has a digest of its base is checked by that, when the weights are read.
        if adapter and settings.name and not adapter.is_for(settings.name) and "run" not in adapter.record:
            logger.warning(
                f"model.adapter={settings.adapter} was trained on {adapter.values.get(BASE)}, and is put on "
                f"model.name={settings.name}. If that has the adapter merged already, set model.adapter=null."
            )
        asked = _asked_for(_under(adapter, settings) if adapter else settings)
        name, revision = hub.split(source := hub.pin_model(asked, commits))
        tokenizer = settings.tokenizer and hub.pin_model(settings.tokenizer, commits, "tokenizer_config.json")
        if (Path(name) / CONFIG).is_file():
            hint = "To go on training it, name it as model.adapter; `ulysft export --merge` makes a whole model of it."
            raise UserError(f"model.name={name} is a LoRA adapter.", hint)
        config = hub.load_from(AutoConfig, source, "model.name")
        stored_config = copy.deepcopy(config)
        if adapter and adapter.has("config.json"):  # it was trained with a changed config
            config = hub.load_from(AutoConfig, adapter.source, "model.adapter")
        if adapter and not tokenizer and adapter.has("tokenizer_config.json"):
            tokenizer = adapter.source
        if not all(hasattr(config.get_text_config(), key) for key in ("vocab_size", "num_hidden_layers")):
            raise UserError(f"{name} is a {config.model_type} model, and no language model.", "Name a decoder.")
        _override(config.get_text_config(), settings.config)
        if settings.rope is not None:
            extend_rope(config.get_text_config(), checked_rope(settings.rope))
        tokenizer = source if settings.tokenizer == name else tokenizer
        model = cls(name, config, revision, tokenizer, adapter=adapter, stored_config=stored_config)
        return model._with_added_tokens(settings)

    def _with_added_tokens(self, settings: ModelSettings) -> Pretrained:
        """Many models have spare rows, which new tokens take first."""
        stored, ids = self.vocab_size, self.adapter.token_ids() if self.adapter else []
        if ids and settings.tokenizer and self.adapter and self.adapter.has("tokenizer_config.json"):
            own, given = load_tokenizer(ModelSettings(name=self.adapter.source)), self.load_tokenizer(settings)
            if (tokens := own.convert_ids_to_tokens(ids)) != given.convert_ids_to_tokens(ids):
                problem = f"model.tokenizer={settings.tokenizer} lacks the adapter's added tokens, such as {tokens[0]}."
                raise UserError(problem, "Set model.tokenizer=null: the adapter has its own.")
        if settings.add_tokens:
            ids = [*ids, *self.load_tokenizer(settings).convert_tokens_to_ids(settings.add_tokens)]
        size = max(stored, self.adapter.rows if self.adapter else 0, *(id_ + 1 for id_ in ids))
        if size > stored and getattr(self.text, "hidden_size_per_layer_input", None):
            problem = f"model.add_tokens cannot grow {self.name}, which has embeddings for each layer too."
            raise UserError(problem, "Name tokens that its tokenizer has and does not use.")
        self.text.vocab_size = size
        token_ids = tuple(sorted({*ids, *range(stored, size)}))
        return replace(self, token_ids=token_ids, stored_vocab_size=stored if size > stored else None)

    def settings(self, config: Config) -> Config:
        """Those of a run that trains it: an adapter brings its own."""
        if self.adapter is None:
            return config
        return config.with_(lora=self.adapter.settings(config.lora))

    def load_tokenizer(self, settings: ModelSettings) -> Any:
        source = self.tokenizer or settings.tokenizer or self.source
        return load_tokenizer(settings, source, cached=self.cached, rebuilt=self.rebuilds_tokenizer)

    @property
    def has_score_head(self) -> bool:
        if self.adapter and self.adapter.values.get("task_type") == "SEQ_CLS":
            return True
        architectures = (self.stored_config or self.config).architectures or ()
        return any(name.endswith("ForSequenceClassification") for name in architectures)

    @property
    def label(self) -> str:
        """What a message calls the model: the adapter, if it has one."""
        return self.adapter.source if self.adapter else self.name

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

        own = self.adapter.source if self.adapter and self.adapter.has("generation_config.json") else self.source
        name, revision = hub.split(own)
        try:
            return GenerationConfig.from_pretrained(name, revision=revision)
        except (OSError, ValueError):
            return GenerationConfig.from_model_config(self.config)

    def hint_for_length(self, tokens: int) -> str:
        """What to tell someone whose example has more tokens than `max_positions`."""
        rope, limit = global_rope(self.text), f"{self.max_positions:,} positions"
        try:
            factor = -(-tokens // trained_length(self.text, "yarn")) if rope else 1
            extend_rope(copy.deepcopy(self.text), {"rope_type": "yarn", "factor": factor})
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


def _require_export(key: str, name: str | None) -> None:
    if name and Path(name, "checkpoint.json").is_file():
        hint = f"Make a model of it with `ulysft export {name} FOLDER`, or continue its run with train.resume."
        raise UserError(f"{key}={name} is a checkpoint.", hint)
    if name and Path(name, "run.json").is_file() and not Path(name, "config.json").exists():
        raise UserError(f"{key}={name} is a run's folder.", f"Name its result, such as {Path(name, 'final')}.")


def _under(adapter: SavedAdapter, settings: ModelSettings) -> ModelSettings:
    """The commit that the adapter was trained on comes before `revision`, a branch that may have moved since."""
    if settings.name and not adapter.is_for(settings.name):
        return settings
    name = settings.name or adapter.base
    if not settings.name and hub.is_mistyped_path(name):
        problem = f"The adapter {adapter.source} was trained on {name}, which does not exist."
        raise UserError(problem, "Give the place that it has moved to as model.name, and the adapter as model.adapter.")
    revision = None if hub.split(name)[1] else adapter.values.get("revision")
    return settings.model_copy(update={"name": name, "revision": revision or settings.revision})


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
