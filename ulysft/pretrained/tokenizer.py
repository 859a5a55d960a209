"""Loads a model's tokenizer, with the chat template and the added tokens that the settings give."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulysft.config.reading import read_settings_file
from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.remote import hub

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(
    settings: ModelSettings, source: str | None = None, *, cached: bool = False, rebuilt: bool = False
) -> PreTrainedTokenizerBase:
    """Load the tokenizer from `source`, or else from the settings. If it is `cached`, the hub is not asked.

    Transformers 5 rebuilds a tokenizer from its class, and drops any rule of tokenizer.json that the class lacks. Those
    rules are put back, unless the `rebuilt` tokenizer is asked for.
    """
    from transformers import AddedToken, AutoTokenizer

    key = "model.tokenizer" if settings.tokenizer else "model.name"
    source = source or settings.tokenizer or settings.required_name()
    name = hub.split(source)[0]
    # With mistral_common installed, Mistral's would come from its own library, which gives no character offsets.
    with _passing_on_warnings():
        local = {"local_files_only": True} if cached else {}
        tokenizer = hub.load_from(AutoTokenizer, source, key, mistral_format=False, **local)
    # From a folder without tokenizer files Transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        if hub.is_offline() and not hub.is_folder(source):
            raise UserError(f"The tokenizer of {key}={name} is not in the cache.", hub.download_hint(source))
        raise UserError(f"{key}={name} has no tokenizer files.", "Set model.tokenizer to a model or folder that has.")
    if not rebuilt and (path := hub.optional_file(source, "tokenizer.json", cached_only=True)):
        _follow_tokenizer_json(tokenizer, path)
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    # Added again, a special token would lose its flags, and a common one would be cut out of every word that has it.
    known = tokenizer.get_vocab() if settings.add_tokens else {}
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in settings.add_tokens if token not in known])
    return tokenizer


def _follow_tokenizer_json(tokenizer: Any, path: Path) -> None:
    """Split text into tokens as the file says. The special tokens stay as the tokenizer's config has them."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    # The generic class runs the file as it stands.
    if type(tokenizer) is PreTrainedTokenizerFast or not hasattr(tokenizer, "backend_tokenizer"):
        return
    own = Tokenizer.from_file(str(path))
    own.post_processor = tokenizer.backend_tokenizer.post_processor
    own.add_tokens([token for _, token in sorted(tokenizer.added_tokens_decoder.items())])
    tokenizer._tokenizer = own


class _PassOn(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _warn_once(record.getMessage())


@cache
def _warn_once(text: str) -> None:
    if "fix_mistral_regex" in text:
        text += " Save the tokenizer that is loaded so, and name its folder as model.tokenizer."
    logger.warning(f"Transformers: {text}")


@contextlib.contextmanager
def _passing_on_warnings() -> Iterator[None]:
    """Our commands silence Transformers, but what it says while it loads a tokenizer is about wrong tokens."""
    library = logging.getLogger("transformers")
    level, handlers = library.level, library.handlers
    if level > logging.WARNING:
        library.setLevel(logging.WARNING)
        library.handlers = [_PassOn()]
    try:
        yield
    finally:
        library.setLevel(level)
        library.handlers = handlers


def _read_template(setting: str) -> str:
    """`model.chat_template` is the template itself, or a file that holds it, as Jinja or as Transformers' JSON."""
    if "{{" in setting or "{%" in setting:
        return setting
    path = Path(setting).expanduser()
    try:
        text = read_settings_file(path).replace("\r\n", "\n")
        template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except UserError as error:
        raise UserError(f"model.chat_template: {error.problem}", error.hint) from None
    except (ValueError, KeyError, TypeError):
        template = None
    if not isinstance(template, str) or not ("{{" in template or "{%" in template):
        raise UserError(
            f"model.chat_template={setting} holds no template.", "Give a Jinja file, or the template itself."
        )
    return template
