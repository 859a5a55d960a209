"""The tokenizer and the model's special tokens, in a form that other processes load quickly."""

import json
import pickle
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer

from ulysft.config.schema import ModelSettings
from ulysft.data.chat.template import ChatTemplate
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained


class Vocabulary:
    """What the data code needs to know of a model's tokens.

    A missing tokenizer is an error only once text has to be tokenized, since records of token ids need none. The
    special tokens then come from the model's config.
    """

    def __init__(self, settings: ModelSettings, pretrained: Pretrained) -> None:
        self.tokenizer_name = settings.tokenizer or pretrained.name
        self.model_name = pretrained.name
        self.size = pretrained.vocab_size
        self.pad_id: int | None = getattr(pretrained.text_config, "pad_token_id", None)
        self.bos_id: int | None = getattr(pretrained.text_config, "bos_token_id", None)
        eos_ids = getattr(pretrained.text_config, "eos_token_id", None)
        self.eos_id: int | None = eos_ids[0] if isinstance(eos_ids, list) else eos_ids
        self.leading_ids: list[int] = []  # What the tokenizer puts before a text, which is BOS or nothing for most.
        self.trailing_ids: list[int] = []  # What it puts after a text, which is nothing for most.
        self.template_source: Any = None  # The chat template's source, or a dict of several, if there is one.
        self.has_ids_outside_model = False  # The tokenizer has tokens for which the model has no embedding.
        self._template_is_from_settings = bool(settings.chat_template)
        self._eos: str | None = None
        self._backend: Tokenizer | None = None
        self._tokenizer: Any = None  # The Transformers tokenizer. After unpickling, it is still its own pickle.
        # The problem and the hint to report if text has to be tokenized, but there is no `_backend`.
        self._no_backend_error = (
            (
                f"The tokenizer of {self.tokenizer_name} gives no character offsets, which ulysft needs to find the "
                "answers."
            ),
            "Set model.tokenizer to a fast tokenizer, which has a tokenizer.json.",
        )
        try:
            tokenizer = pretrained.load_tokenizer(settings)
        except UserError as error:
            if settings.tokenizer or settings.chat_template:
                raise
            self._no_backend_error = self._explain_missing_tokenizer(error)
        else:
            if hasattr(tokenizer, "backend_tokenizer"):
                self._use_tokenizer(tokenizer)

    def _explain_missing_tokenizer(self, error: UserError) -> tuple[str, str]:
        folder = Path(self.tokenizer_name)
        if folder.is_dir() and not any(folder.glob("tokenizer*")):
            problem = f"The records hold text, but model.name={self.tokenizer_name} has no tokenizer files."
            return problem, "Set model.tokenizer to a model or a folder that has the tokenizer."
        return error.problem, error.hint

    def _use_tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.template_source = tokenizer.chat_template
        self.bos_id = tokenizer.bos_token_id
        self.eos_id = tokenizer.eos_token_id
        self._eos = tokenizer.eos_token
        with_special_tokens = tokenizer.encode("a")
        text_ids = tokenizer.encode("a", add_special_tokens=False)
        if text_ids:
            self.leading_ids = with_special_tokens[: with_special_tokens.index(text_ids[0])]
            self.trailing_ids = with_special_tokens[len(self.leading_ids) + len(text_ids) :]
        self.has_ids_outside_model = max(tokenizer.get_vocab().values()) >= self.size

        backend = tokenizer.backend_tokenizer
        # A saved tokenizer may truncate or pad, and post-processing trims white space out of the offsets.
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        backend.encode_special_tokens = False  # The text of a special token must become that token.
        self._backend = backend

    @property
    def backend(self) -> Tokenizer:
        """The fast tokenizer, which adds no special tokens. Asking for it raises UserError if there is none."""
        if self._backend is None:
            raise UserError(*self._no_backend_error)
        return self._backend

    @property
    def eos(self) -> str:
        """The text of EOS. Asking for it raises UserError if there is no tokenizer, or if that has no EOS."""
        if self._backend is None:
            raise UserError(*self._no_backend_error)
        if self._eos is None:
            problem = f"The tokenizer of {self.tokenizer_name} has no EOS token to end a text."
            raise UserError(problem, "Set eos_token in its tokenizer_config.json.")
        return self._eos

    @cached_property
    def chat_template(self) -> ChatTemplate:
        """The probed chat template. Asking for it raises UserError if there is none, or if it cannot be followed."""
        if self._backend is None:
            raise UserError(*self._no_backend_error)
        if not self.template_source:
            raise self.no_template_error()
        tokenizer = pickle.loads(self._tokenizer) if isinstance(self._tokenizer, bytes) else self._tokenizer
        if self._template_is_from_settings:
            return ChatTemplate(tokenizer, "model.chat_template")
        return ChatTemplate(tokenizer, f"The chat template of {self.tokenizer_name}")

    @cached_property
    def mid_reply_id(self) -> int | None:
        """The id of `ChatTemplate.mid_reply_token`, which ends some turns but must not stop generation."""
        token = self.chat_template.mid_reply_token
        return self.backend.token_to_id(token) if token else None

    @cached_property
    def end_of_system_turn(self) -> list[int]:
        """The tokens between a system turn and the user's text. It is empty without a chat template that has some."""
        try:
            return self.backend.encode(self.chat_template.end_of_system_turn, add_special_tokens=False).ids
        except UserError:
            return []

    def describe(self, token_id: int) -> str:
        """Return the name of a token for a message."""
        text = self._backend.id_to_token(token_id) if self._backend else None
        return f"{text} (id {token_id})" if text and text.isprintable() else f"id {token_id}"

    def no_template_error(self) -> UserError:
        hint = "Set model.tokenizer to the instruct version of the model, or set model.chat_template."
        return UserError(f"The records are conversations, but {self.tokenizer_name} has no chat template.", hint)

    def decode(self, ids: list[int]) -> str:
        """Return the text of token ids, special tokens included. Without a tokenizer, the ids are listed."""
        if self._backend is None:
            return "".join(f"{token_id} " for token_id in ids)
        return self._backend.decode(ids, skip_special_tokens=False)

    def identity(self) -> list[Any]:
        """Return all that decides which ids a record gets, for the token cache's fingerprint."""
        tokenizer_hash = xxhash.xxh3_64_hexdigest(self._backend.to_str().encode()) if self._backend else None
        return [
            tokenizer_hash,
            self.template_source,
            self.leading_ids,
            self.size,
            self.bos_id,
            self.eos_id,
            self.pad_id,
        ]

    def token_ids_by_text(self) -> dict[str, int] | None:
        """Return the id of each token, or None without a tokenizer."""
        return self._backend.get_vocab() if self._backend else None

    def digest(self) -> str:
        """Return a hash of only the tokens and the chat template, so that it outlasts a new version of the library."""
        tokens_and_template = [self.backend.get_vocab(), self.template_source]
        return xxhash.xxh3_64_hexdigest(json.dumps(tokens_and_template, sort_keys=True).encode())

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling the tokenizer imports Transformers, which takes seconds and which only conversations need. So it
        # travels as a separate pickle, and `chat_template` loads it on first use.
        state = {name: value for name, value in vars(self).items() if name != "chat_template"}
        if not isinstance(self._tokenizer, bytes):
            state["_tokenizer"] = pickle.dumps(self._tokenizer if self.template_source else None)
        return state
