"""Makes tokenizer and processor files that give the tokens of training under Transformers 4 and 5 alike.

Transformers 4 cannot load what version 5 saves, so the base model's own files are carried over wherever they will do.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.pretrained.tokenizer import load_tokenizer
from ulysft.remote import hub

Files = dict[str, bytes]  # The contents of files, by their paths in a model's folder.

TOKENIZER_CONFIG = "tokenizer_config.json"
# Mistral's tekken.json is left out: a server would prefer it, and with it a chat format that the run did not train.
TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# Tokenizers that share a vocabulary can differ on this text: it has spaces, digits, line ends and unnormalized Unicode.
_PROBE = " It's  12345 km.\r\n\n\tcafe\u0301 HelloWorld /\u6771\u4eac?! I'LL:\n\n1. a_b  2,3 \ufb01\u00a0\U0001f30a "
_PROBED_SPECIAL_TOKENS = 8


def tokenizer_files(tokenizer: Any, source: str | None, *, has_added_tokens: bool = False) -> Files:
    """Return the files that stand for `tokenizer`. `source` is the model that it came from, if that is known."""
    source_files = fetch_files(source, TOKENIZER_FILES) if source else {}
    may_suffice = not has_added_tokens and _version_4_agrees(source_files, tokenizer)
    if source and may_suffice and _version_5_agrees(source, tokenizer):
        return source_files
    new_files = saved_files(tokenizer)
    if "tokenizer.json" in new_files:
        new_files[TOKENIZER_CONFIG] = _config_for_version_4(json.loads(new_files[TOKENIZER_CONFIG]), tokenizer)
    return source_files | new_files


def with_chat_template(files: Files, template: str) -> Files:
    """Put `template` in each place where some reader looks first, so that none finds the base model's template."""
    changed = {name: content for name, content in files.items() if not name.startswith("additional_chat_templates")}
    changed["chat_template.jinja"] = template.encode()
    for name in changed.keys() & {TOKENIZER_CONFIG, "chat_template.json", "processor_config.json"}:
        settings = json.loads(changed[name])
        if name == TOKENIZER_CONFIG or "chat_template" in settings:
            changed[name] = _json_bytes(settings | {"chat_template": template})
    return changed


def with_end_of_turn(files: Files, tokenizer: Any, token_id: int) -> Files:
    """Make the token that ends every answer the tokenizer's EOS, as an instruct model has it.

    llama.cpp takes its stop token from there, and reads no generation config. The EOS stays as it is if the chat
    template writes it.
    """
    if token_id == tokenizer.eos_token_id or "eos_token" in str(tokenizer.chat_template):
        return files
    changed = dict(files)
    for name in files.keys() & {TOKENIZER_CONFIG, "special_tokens_map.json"}:
        changed[name] = _json_bytes(json.loads(files[name]) | {"eos_token": tokenizer.convert_ids_to_tokens(token_id)})
    return changed


def is_saved_by_version_5(tokenizer_config: dict[str, Any]) -> bool:
    return "backend" in tokenizer_config or tokenizer_config.get("tokenizer_class") == "TokenizersBackend"


def is_same_tokenizer(first: Any, second: Any) -> bool:
    """Whether two tokenizers have the same vocabulary, chat template and special tokens, and encode a probe alike."""
    return (
        first.get_vocab() == second.get_vocab()
        and first.chat_template == second.chat_template
        and first.special_tokens_map == second.special_tokens_map
        and first.encode(_probe_text(first)) == second.encode(_probe_text(second))
    )


def fetch_files(source: str, names: Iterable[str]) -> Files:
    """Read the named files of the model `source`, leaving out those that it lacks or that cannot be reached."""
    files = {}
    for name in names:
        # For a gated model that is only in the cache, the hub refuses to say that a file does not exist.
        with contextlib.suppress(UserError):
            if path := hub.model_file(source, name):
                files[name] = path.read_bytes()
    return files


def saved_files(saveable: Any) -> Files:
    """Return the files that `saveable.save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        saveable.save_pretrained(folder)
        return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def _version_4_agrees(files: Files, tokenizer: Any) -> bool:
    """Whether Transformers 4, which runs tokenizer.json as it stands, would get `tokenizer`'s tokens from `files`."""
    from tokenizers import Tokenizer

    has_several_templates = isinstance(tokenizer.chat_template, dict)
    if TOKENIZER_CONFIG not in files or "tokenizer.json" not in files or has_several_templates:
        return False
    tokenizer_config = json.loads(files[TOKENIZER_CONFIG])
    declared_class = str(tokenizer_config.get("tokenizer_class")).removesuffix("Fast")
    is_same_class = declared_class in ("PreTrainedTokenizer", type(tokenizer).__name__)
    if is_saved_by_version_5(tokenizer_config) or not is_same_class:
        return False

    # Version 4 adds BOS and EOS as these settings say, whatever is in tokenizer.json.
    automatic_ids = tokenizer.encode("")
    for setting, token_id in (("add_bos_token", tokenizer.bos_token_id), ("add_eos_token", tokenizer.eos_token_id)):
        is_added = token_id in automatic_ids
        if tokenizer_config.get(setting) not in (None, is_added):
            return False

    plain_tokenizer = Tokenizer.from_buffer(files["tokenizer.json"])
    plain_tokenizer.no_truncation()
    plain_tokenizer.no_padding()
    text = _probe_text(tokenizer)
    return plain_tokenizer.encode(text).ids == tokenizer.encode(text)


def _version_5_agrees(source: str, tokenizer: Any) -> bool:
    """Whether Transformers 5 would get `tokenizer`'s tokens from the files of `source`.

    It rebuilds a tokenizer from its class, which for some models gives other tokens than tokenizer.json does.
    """
    rebuilt = load_tokenizer(ModelSettings(name=source), cached=True, rebuilt=True)
    text = _probe_text(tokenizer)
    return rebuilt.encode(text) == tokenizer.encode(text)


def _probe_text(tokenizer: Any) -> str:
    """Return a text that shows up differences between tokenizers, with special tokens beside letters and spaces."""
    special_tokens = sorted(tokenizer.all_special_tokens)[:_PROBED_SPECIAL_TOKENS]
    return _PROBE + "".join(f"{token}a{token} b{token}\n" for token in special_tokens)


def _config_for_version_4(tokenizer_config: dict[str, Any], tokenizer: Any) -> bytes:
    """Rewrite a tokenizer config that version 5 has saved, so that version 4 reads it too.

    It then names the class that runs tokenizer.json as it stands, and has the special tokens under version 4's keys.
    """
    tokenizer_config.pop("backend", None)
    if isinstance(tokenizer_config.get("extra_special_tokens"), list):
        tokenizer_config["additional_special_tokens"] = tokenizer_config.pop("extra_special_tokens")
    if named_tokens := tokenizer_config.pop("model_specific_special_tokens", None):
        tokenizer_config["extra_special_tokens"] = named_tokens
    tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Without this, version 4's generic class would add token_type_ids, which `generate` refuses.
    tokenizer_config["model_input_names"] = tokenizer.model_input_names
    return _json_bytes(tokenizer_config, ensure_ascii=False)


def _json_bytes(content: dict[str, Any], *, ensure_ascii: bool = True) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=ensure_ascii) + "\n").encode()
