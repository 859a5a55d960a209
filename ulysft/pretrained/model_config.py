"""Reads what a Hugging Face model says about itself in its config, without loading its weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulysft.config.schema import Config, ModelSettings
from ulysft.errors import UserError
from ulysft.pretrained.adapter import ADAPTER_CONFIG_FILE, SavedAdapter
from ulysft.pretrained.config_overrides import apply_config_overrides
from ulysft.pretrained.model_name import base_model_name, refuse_run_folder
from ulysft.pretrained.rope import (
    extend_rope,
    global_rope,
    longrope_switch_length,
    unscaled_length,
    validate_rope_setting,
)
from ulysft.pretrained.tokenizer import load_tokenizer
from ulysft.remote import hub
from ulysft.tasks.base import ScoreHead

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_UNLIMITED_POSITIONS = 2**31 - 1


@dataclass(frozen=True)
class Pretrained:
    """The model that a run starts from: where its files are, its config, and its adapter if it has one."""

    name: str  # The base model's folder or hub id.
    config: PreTrainedConfig  # The config with `model.config`, `model.rope` and `model.add_tokens` applied.
    revision: str | None = None  # The commit, for a model on the hub.
    # Where the tokenizer comes from, if `model.tokenizer` or the adapter gives one.
    tokenizer_source: str | None = None
    # A rank of this node has loaded the tokenizer, so the hub need not be asked again.
    tokenizer_is_cached: bool = False
    adapter: SavedAdapter | None = None
    added_token_ids: tuple[int, ...] = ()  # The added tokens. LoRA trains their embedding rows too.
    stored_vocab_size: int | None = None  # The vocabulary size in the weight files, if the vocabulary has grown.
    stored_config: PreTrainedConfig | None = None  # The config before the settings and the adapter changed it.
    stop_token_ids: tuple[
        int, ...
    ] = ()  # Those of `added_token_ids` that are trained because the answers end with them.
    rebuilds_tokenizer: bool = False  # This is set for a run that release 0.1.0 began. See `load_tokenizer`.

    @classmethod
    def read(cls, settings: ModelSettings, commits: hub.Commits | None = None) -> Pretrained:
        """Read the model that the settings name, and apply their changes to its config.

        `commits` holds the hub commits that a run keeps to. The commit of a repository that it lacks is added to it.
        """
        from transformers import AutoConfig

        commits = {} if commits is None else commits
        refuse_run_folder("model.name", settings.name)
        refuse_run_folder("model.adapter", settings.adapter)
        adapter = SavedAdapter.read(settings.adapter, commits) if settings.adapter else None
        source = hub.pin_model(base_model_name(settings, adapter), commits)
        name, revision = hub.split_revision(source)
        tokenizer_source = _tokenizer_source(settings, source, adapter, commits)
        if (Path(name) / ADAPTER_CONFIG_FILE).is_file():
            hint = (
                "To continue training the adapter, set model.adapter to this folder instead. "
                "To use it as a full model, merge it first with `ulysft export --merge`."
            )
            raise UserError(f"model.name={name} is a LoRA adapter, and not a full model.", hint)

        config = hub.load_pretrained(AutoConfig, source, "model.name")
        stored_config = copy.deepcopy(config)
        if adapter and adapter.has_file("config.json"):  # The adapter was trained with a changed config.
            config = hub.load_pretrained(AutoConfig, adapter.source, "model.adapter")
        text_config = config.get_text_config()
        if not (hasattr(text_config, "vocab_size") and hasattr(text_config, "num_hidden_layers")):
            raise UserError(
                f"{name} is a {config.model_type} model, which is not a language model.",
                "Set model.name to a decoder-only language model.",
            )
        apply_config_overrides(config.get_text_config(), settings.config)
        if settings.rope is not None:
            extend_rope(config.get_text_config(), validate_rope_setting(settings.rope))

        pretrained = cls(name, config, revision, tokenizer_source, adapter=adapter, stored_config=stored_config)
        return pretrained._with_added_tokens(settings)

    def _with_added_tokens(self, settings: ModelSettings) -> Pretrained:
        """Record the tokens that the adapter and `model.add_tokens` add, and grow the vocabulary to hold them.

        Many models have spare embedding rows. New tokens take those first, so the vocabulary may not have to grow.
        """
        added_ids = []
        adapter_vocab_size = 0
        if self.adapter:
            self._require_tokens_of_adapter(self.adapter, settings)
            added_ids += self.adapter.trained_token_ids()
            adapter_vocab_size = self.adapter.saved_vocab_size
        if settings.add_tokens:
            added_ids += self.load_tokenizer(settings).convert_tokens_to_ids(settings.add_tokens)

        stored_size = self.vocab_size
        new_size = max(stored_size, adapter_vocab_size, max(added_ids, default=-1) + 1)
        has_grown = new_size > stored_size
        if has_grown and (table := _other_table_by_token(self.text_config)):
            problem = f"model.add_tokens cannot grow the vocabulary of {self.name}, because this model has {table}."
            raise UserError(problem, "In model.add_tokens, list unused tokens that the model's tokenizer already has.")
        self.text_config.vocab_size = new_size
        token_ids = tuple(sorted({*added_ids, *range(stored_size, new_size)}))
        return replace(self, added_token_ids=token_ids, stored_vocab_size=stored_size if has_grown else None)

    def _require_tokens_of_adapter(self, adapter: SavedAdapter, settings: ModelSettings) -> None:
        """Refuse a `model.tokenizer` in which the ids that the adapter has trained stand for other tokens."""
        token_ids = adapter.trained_token_ids()
        if not (token_ids and settings.tokenizer and adapter.has_file("tokenizer_config.json")):
            return
        adapter_tokens = load_tokenizer(ModelSettings(name=adapter.source)).convert_ids_to_tokens(token_ids)
        if adapter_tokens != self.load_tokenizer(settings).convert_ids_to_tokens(token_ids):
            raise UserError(
                f"model.tokenizer={settings.tokenizer} lacks the adapter's added tokens, such as {adapter_tokens[0]}.",
                "Set model.tokenizer=null, so that the tokenizer that was saved with the adapter is used.",
            )

    def with_adapter_settings(self, config: Config) -> Config:
        """Return the settings of a run that trains this model. An adapter supplies the `lora` section."""
        if self.adapter is None:
            return config
        return config.with_(lora=self.adapter.lora_settings(config.lora))

    def load_tokenizer(self, settings: ModelSettings) -> Any:
        """Load the tokenizer at the commit that was pinned, with the settings' chat template and added tokens."""
        source = self.tokenizer_source or settings.tokenizer or self.source
        return load_tokenizer(settings, source, cached=self.tokenizer_is_cached, rebuilt=self.rebuilds_tokenizer)

    @property
    def has_score_head(self) -> bool:
        """Whether the model or its adapter was saved as a sequence classifier, as a reward model is."""
        if self.adapter and self.adapter.peft_config.get("task_type") == "SEQ_CLS":
            return True
        architectures = (self.stored_config or self.config).architectures or ()
        return any(name.endswith("ForSequenceClassification") for name in architectures)

    @property
    def score_head(self) -> ScoreHead | None:
        """What the config says of the score head, if the model has one."""
        if not self.has_score_head:
            return None
        if self.adapter and (stored := self.adapter.head_config):
            id2label = stored.get("id2label", {})
            return ScoreHead(tuple(id2label[index] for index in sorted(id2label, key=int)), stored.get("problem_type"))
        if not any(name.endswith("ForSequenceClassification") for name in self.config.architectures or ()):
            return ScoreHead((), None)  # The adapter has the head, and the config is that of its base.
        id2label = self.config.id2label
        return ScoreHead(tuple(str(id2label[index]) for index in sorted(id2label)), self.config.problem_type)

    def with_head_settings(self, config: Config) -> Config:
        """Return the settings with those of the task that follow from this model's score head."""
        head = self.score_head if config.model.init == "pretrained" else None
        settings = config.get_task().settings_from_model(head)
        return config.with_(**settings) if settings else config

    @property
    def display_name(self) -> str:
        """What a message calls the model. That is the adapter, if it has one."""
        return self.adapter.source if self.adapter else self.name

    @property
    def source(self) -> str:
        """Where the base model's files are fetched from: its folder, or its hub id at its commit."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def text_config(self) -> PreTrainedConfig:
        """The language model's config. In a multimodal model that is one part of `config`."""
        return self.config.get_text_config()

    @property
    def vocab_size(self) -> int:
        return self.text_config.vocab_size

    def generation_stop_ids(self, stop_ids_of_data: Iterable[int]) -> list[int]:
        """Return the tokens that end generation: the model's own, and those that end the data's answers."""
        own_ids = get_eos_token_ids(self.generation_config()) or get_eos_token_ids(self.text_config)
        return list(dict.fromkeys([*own_ids, *stop_ids_of_data]))

    @property
    def query_heads(self) -> int:
        """The largest number of query heads in any layer. A model without attention counts the heads of its scan."""
        layers = layer_configs(self.text_config)
        return max(getattr(layer, "num_attention_heads", getattr(layer, "num_heads", 1)) for layer in layers)

    @property
    def max_positions(self) -> int:
        """The number of tokens in the longest example that the model can take."""
        return getattr(self.text_config, "max_position_embeddings", None) or _UNLIMITED_POSITIONS

    @property
    def rope_switch(self) -> int | None:
        """The length beyond which longrope uses other frequencies, or None for any other kind of RoPE."""
        return longrope_switch_length(self.text_config)

    def generation_config(self) -> Any:
        """Load the adapter's `GenerationConfig`, or else the model's. Without one, derive it from the config."""
        from transformers import GenerationConfig

        source = self.source
        if self.adapter and self.adapter.has_file("generation_config.json"):
            source = self.adapter.source
        name, revision = hub.split_revision(source)
        try:
            return GenerationConfig.from_pretrained(name, revision=revision)
        except (OSError, ValueError):
            return GenerationConfig.from_model_config(self.config)

    def hint_for_length(self, tokens: int) -> str:
        """Return advice for a user whose example has this many tokens, which is more than `max_positions`."""
        limit = f"{self.max_positions:,} positions"
        factor = self._yarn_factor_for(tokens)
        is_recurrent = "linear_attention" in (getattr(self.text_config, "layer_types", None) or ())
        if is_recurrent and not global_rope(self.text_config):
            return (
                f"The model's config limits it to {limit}, but the model has no positional encoding that would end "
                f"there. To train on longer examples, set 'model.config={{max_position_embeddings: {tokens}}}'."
            )
        if factor is None:
            return f"The model is limited to {limit}, and has no RoPE that YaRN can extend. Shorten the examples."
        setting = f"'model.rope={{rope_type: yarn, factor: {factor}}}'"
        if global_rope(self.text_config)["rope_type"] == "dynamic":
            return (
                f"Beyond {limit}, the model's dynamic RoPE depends on the length of the input, and cannot be trained "
                f"exactly. To use YaRN instead, set {setting}."
            )
        return f"To extend the model beyond its {limit}, set {setting}."

    def _yarn_factor_for(self, tokens: int) -> int | None:
        """Return the smallest integer YaRN factor that reaches this length, or None if the model would refuse it."""
        if not global_rope(self.text_config):
            return None
        factor = math.ceil(tokens / unscaled_length(self.text_config, "yarn"))
        try:
            extend_rope(copy.deepcopy(self.text_config), {"rope_type": "yarn", "factor": factor})
        except UserError:
            return None
        return factor


def _other_table_by_token(text_config: PreTrainedConfig) -> str | None:
    """Name what the model has, besides its embeddings and its head, that depends on the size of its vocabulary."""
    if getattr(text_config, "hidden_size_per_layer_input", None):
        return "per-layer embeddings"
    if "hash_moe" in (getattr(text_config, "mlp_layer_types", None) or ()):
        return "a table of each token's experts"
    return None


def layer_configs(text_config: PreTrainedConfig) -> list[Any]:
    """Return a config for each layer if the layers differ, and otherwise a list of the model's config alone.

    Where layers differ in a value, Transformers refuses to read it from the model's config.
    """
    if getattr(text_config, "is_heterogeneous", False):
        return list(text_config.per_layer_config[:])
    return [text_config]


def get_eos_token_ids(config: Any) -> list[int]:
    """Return the `eos_token_id` of a model config or a generation config as a list."""
    eos_token_id = getattr(config, "eos_token_id", None)
    if eos_token_id is None:
        return []
    if isinstance(eos_token_id, int):
        return [eos_token_id]
    return list(eos_token_id)


def turn_off_attention_dropout(text_config: PreTrainedConfig) -> None:
    """Set attention dropout to zero under any name that models give it, such as `attention_dropout` or `attn_pdrop`."""
    dropout_keys = [key for key, value in text_config.to_dict().items() if "att" in key and "drop" in key and value]
    text_config.update(dict.fromkeys(dropout_keys, 0.0))


def _tokenizer_source(
    settings: ModelSettings, model_source: str, adapter: SavedAdapter | None, commits: hub.Commits
) -> str | None:
    """Return `model.tokenizer` at its commit, or else the adapter if that has a tokenizer, or else None."""
    if settings.tokenizer:
        pinned_tokenizer = hub.pin_model(settings.tokenizer, commits, "tokenizer_config.json")
        model_name, _ = hub.split_revision(model_source)
        # A tokenizer from the model's own repository comes from the model's commit.
        return model_source if settings.tokenizer == model_name else pinned_tokenizer
    if adapter and adapter.has_file("tokenizer_config.json"):
        return adapter.source
    return None
