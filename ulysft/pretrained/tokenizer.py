"""Loads a model's tokenizer, with the chat template and the added tokens that the settings give."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulysft.config.schema import ModelSettings
from ulysft.config.text_file import read_settings_file
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.remote import hub

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(
    settings: ModelSettings, source: str | None = None, *, cached: bool = False, rebuilt: bool = False
) -> PreTrainedTokenizerBase:
    """Load the tokenizer from `source`, or else from where the settings say. If it is `cached`, the hub is not asked.

    Transformers 5 rebuilds a tokenizer from its class, and drops any rule of tokenizer.json that the class lacks. Those
    rules are put back, unless the `rebuilt` tokenizer is asked for.
    """
    from transformers import AddedToken

    setting_key = "model.tokenizer" if settings.tokenizer else "model.name"
    source = source or settings.tokenizer or settings.required_name()
    tokenizer = _load_auto_tokenizer(source, setting_key, cached=cached)
    if not rebuilt:
        tokenizer_json = hub.optional_file(source, "tokenizer.json", cached_only=True)
        if tokenizer_json:
            _follow_tokenizer_json(tokenizer, tokenizer_json)
    if settings.chat_template:
        tokenizer.chat_template = read_chat_template(settings.chat_template)

    # A token that is already known is not added again. A special one would lose its flags, and a common one would be
    # cut out of every word that has it.
    vocabulary = tokenizer.get_vocab() if settings.add_tokens else {}
    new_tokens = [token for token in settings.add_tokens if token not in vocabulary]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new_tokens])
    return tokenizer


def _load_auto_tokenizer(source: str, setting_key: str, *, cached: bool) -> Any:
    """Load the tokenizer as Transformers builds it. `setting_key` is the setting that a message blames."""
    from transformers import AutoTokenizer

    # With mistral_common installed, Mistral's tokenizer would come from that library, which gives no character offsets.
    options = {"mistral_format": False}
    if cached:
        options["local_files_only"] = True
    with _forward_transformers_warnings():
        tokenizer = hub.load_pretrained(AutoTokenizer, source, setting_key, **options)

    # From a folder without tokenizer files, Transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        name, _ = hub.split_revision(source)
        if hub.is_offline() and not hub.is_folder(source):
            raise UserError(
                f"The tokenizer of {setting_key}={name} is not in the Hugging Face cache.", hub.download_hint(source)
            )
        hint = "Set model.tokenizer to a Hugging Face id or a folder that has the tokenizer."
        raise UserError(f"{setting_key}={name} has no tokenizer files.", hint)
    return tokenizer


def _follow_tokenizer_json(tokenizer: Any, path: Path) -> None:
    """Make the tokenizer split text as tokenizer.json says. Its special tokens stay as its config has them."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    # The generic class already runs the file as it stands, and a slow tokenizer has no backend to replace.
    if type(tokenizer) is PreTrainedTokenizerFast or not hasattr(tokenizer, "backend_tokenizer"):
        return
    backend = Tokenizer.from_file(str(path))
    backend.post_processor = tokenizer.backend_tokenizer.post_processor
    backend.add_tokens([token for _, token in sorted(tokenizer.added_tokens_decoder.items())])
    tokenizer._tokenizer = backend


@contextlib.contextmanager
def _forward_transformers_warnings() -> Iterator[None]:
    """Show Transformers' warnings through our logger for the duration, if they are silenced.

    Our commands silence Transformers, but what it says while it loads a tokenizer is about wrong tokens.
    """
    library_logger = logging.getLogger("transformers")
    previous_level = library_logger.level
    previous_handlers = library_logger.handlers
    if previous_level > logging.WARNING:
        library_logger.setLevel(logging.WARNING)
        library_logger.handlers = [_ForwardingHandler()]
    try:
        yield
    finally:
        library_logger.setLevel(previous_level)
        library_logger.handlers = previous_handlers


class _ForwardingHandler(logging.Handler):
    """Passes Transformers' records on to our logger."""

    def emit(self, record: logging.LogRecord) -> None:
        _warn_once(record.getMessage())


@cache
def _warn_once(message: str) -> None:
    """Log one of Transformers' warnings, but not again when the tokenizer is loaded a second time."""
    if "fix_mistral_regex" in message:  # Transformers advises an argument for which we have no setting.
        message += (
            " To apply this fix, load the tokenizer with that flag in Python, save it to a folder, and set "
            "model.tokenizer to that folder."
        )
    logger.warning(f"Transformers: {message}")


def read_chat_template(setting: str) -> str:
    """Return the template that `model.chat_template` gives: itself, a Jinja file, or Transformers' JSON file."""
    if _looks_like_jinja(setting):
        return setting
    path = Path(setting).expanduser()
    try:
        text = read_settings_file(path).replace("\r\n", "\n")
        template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except UserError as error:
        raise UserError(f"model.chat_template: {error.problem}", error.hint) from None
    except (ValueError, KeyError, TypeError):
        template = None
    if not isinstance(template, str) or not _looks_like_jinja(template):
        hint = "Set it to the path of a Jinja file, or to the text of the template."
        raise UserError(f"model.chat_template={setting} does not contain a Jinja template.", hint)
    return template


def _looks_like_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
