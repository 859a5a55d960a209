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
    """A missing tokenizer is an error only once text has to be tokenized: token ids need none."""

    def __init__(self, settings: ModelSettings, pretrained: Pretrained) -> None:
        self.name = settings.tokenizer or pretrained.name
        self.model, self._own_template = pretrained.name, bool(settings.chat_template)
        self.size = pretrained.vocab_size
        self.pad_id: int | None = getattr(pretrained.text, "pad_token_id", None)
        self.bos_id: int | None = getattr(pretrained.text, "bos_token_id", None)
        ends = getattr(pretrained.text, "eos_token_id", None)
        self.eos_id: int | None = ends[0] if isinstance(ends, list) else ends
        self.lead: list[int] = []  # what the tokenizer puts before a text
        self.template: Any = None
        self.exceeds_model = False  # the tokenizer has ids that the model lacks
        self._eos: str | None = None
        self._backend: Tokenizer | None = None
        self._tokenizer: Any = None
        self._missing = f"The tokenizer of {self.name} gives no character offsets.", "Use one with a tokenizer.json."
        try:
            tokenizer = pretrained.load_tokenizer(settings)
        except UserError as error:
            if settings.tokenizer or settings.chat_template:
                raise
            self._missing = error.problem, error.hint
            if Path(self.name).is_dir() and not any(Path(self.name).glob("tokenizer*")):
                problem = f"The records hold text, but model.name={self.name} has no tokenizer files."
                self._missing = problem, "Set model.tokenizer to a model or folder that has."
        else:
            if hasattr(tokenizer, "backend_tokenizer"):
                self._adopt(tokenizer)

    def _adopt(self, tokenizer: Any) -> None:
        self._tokenizer, self.template = tokenizer, tokenizer.chat_template
        self.bos_id, self.eos_id, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.eos_token
        dressed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self.lead = dressed[: dressed.index(bare[0])] if bare else []
        self.exceeds_model = max(tokenizer.get_vocab().values()) >= self.size
        backend = self._backend = tokenizer.backend_tokenizer
        # A saved tokenizer may truncate or pad, and post-processing trims white space out of the offsets.
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        backend.encode_special_tokens = False

    @property
    def backend(self) -> Tokenizer:
        if self._backend is None:
            raise UserError(*self._missing)
        return self._backend

    @property
    def eos(self) -> str:
        if self.backend and self._eos is None:
            raise UserError(f"The tokenizer of {self.name} has no EOS token to end a text.", "Set its eos_token.")
        return str(self._eos)

    @cached_property
    def chat(self) -> ChatTemplate:
        if self.backend and not self.template:
            raise self.no_template()
        tokenizer = pickle.loads(self._tokenizer) if isinstance(self._tokenizer, bytes) else self._tokenizer
        return ChatTemplate(
            tokenizer, "model.chat_template" if self._own_template else f"The chat template of {self.name}"
        )

    @cached_property
    def mid_reply_id(self) -> int | None:
        token = self.chat.mid_reply_token
        return self.backend.token_to_id(token) if token else None

    @cached_property
    def end_of_system_turn(self) -> list[int]:
        """The tokens between a system turn and the user's text. It is empty without a chat template that has some."""
        try:
            return self.backend.encode(self.chat.end_of_system_turn, add_special_tokens=False).ids
        except UserError:
            return []

    def describe(self, token_id: int) -> str:
        """Name a token in a message."""
        text = self._backend.id_to_token(token_id) if self._backend else None
        return f"{text} (id {token_id})" if text and text.isprintable() else f"id {token_id}"

    def no_template(self) -> UserError:
        hint = (
            "Set model.tokenizer to its instruct version, or model.chat_template; or write the records as prompt and "
            "completion."
        )
        return UserError(f"The records are conversations, but {self.name} has no chat template.", hint)

    def decode(self, ids: list[int]) -> str:
        if self._backend is None:
            return "".join(f"{token} " for token in ids)
        return self._backend.decode(ids, skip_special_tokens=False)

    def identity(self) -> list[Any]:
        """All that decides which ids a record gets."""
        rules = self._backend and xxhash.xxh3_64_hexdigest(self._backend.to_str().encode())
        return [rules, self.template, self.lead, self.size, self.bos_id, self.eos_id, self.pad_id]

    def tokens(self) -> dict[str, int] | None:
        """None without a tokenizer."""
        return self._backend.get_vocab() if self._backend else None

    def digest(self) -> str:
        """Names the tokens and the template alone, so that it outlasts a new version of the library."""
        known = [self.backend.get_vocab(), self.template]
        return xxhash.xxh3_64_hexdigest(json.dumps(known, sort_keys=True).encode())

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling the tokenizer imports Transformers, which takes seconds and only conversations need.
        state = {name: value for name, value in vars(self).items() if name != "chat"}
        if not isinstance(self._tokenizer, bytes):
            state["_tokenizer"] = pickle.dumps(self._tokenizer if self.template else None)
        return state
