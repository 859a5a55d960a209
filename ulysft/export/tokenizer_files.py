"""Tokenizer and processor files that give the tokens of training under Transformers 4 and 5 alike.

Transformers 4 cannot load what 5 saves, so the base model's own files are carried over wherever they will do.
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

Files = dict[str, bytes]  # by their paths in a model's folder

SETTINGS = "tokenizer_config.json"
# Not Mistral's tekken.json: a server would prefer it, and with it a chat format that the run did not train.
TOKENIZER_FILES = (
    *(SETTINGS, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
# Text on which tokenizers that share a vocabulary differ: spaces, digits, line ends and unnormalized Unicode.
_PROBE = " It's  12345 km.\r\n\n\tcafe\u0301 HelloWorld /\u6771\u4eac?! I'LL:\n\n1. a_b  2,3 \ufb01\u00a0\U0001f30a "


def tokenizer_files(tokenizer: Any, source: str | None, grown: bool = False) -> Files:
    """`source` is the model that `tokenizer` came from, if that is known. It may have `grown` since."""
    own = fetch(source, TOKENIZER_FILES) if source else {}
    if source and not grown and _read_alike(own, tokenizer) and _rebuilt_alike(source, tokenizer):
        return own
    saved = saved_files(tokenizer)
    if "tokenizer.json" in saved:
        saved[SETTINGS] = _for_version_4(json.loads(saved[SETTINGS]), tokenizer)
    return own | saved


def with_template(files: Files, template: str) -> Files:
    """In each place where some reader looks first, so that none finds the base model's."""
    found = {name: content for name, content in files.items() if not name.startswith("additional_chat_templates")}
    found["chat_template.jinja"] = template.encode()
    for name in found.keys() & {SETTINGS, "chat_template.json", "processor_config.json"}:
        settings = json.loads(found[name])
        if name == SETTINGS or "chat_template" in settings:
            found[name] = (json.dumps(settings | {"chat_template": template}, indent=2) + "\n").encode()
    return found


def with_end_of_turn(files: Files, tokenizer: Any, token_id: int) -> Files:
    """Make the token that ends every answer the tokenizer's EOS, as an instruct model has it.

    llama.cpp takes its stop token from there, and reads no generation config. A template that writes the EOS keeps it.
    """
    if token_id == tokenizer.eos_token_id or "eos_token" in str(tokenizer.chat_template):
        return files
    changed = dict(files)
    for name in files.keys() & {SETTINGS, "special_tokens_map.json"}:
        settings = json.loads(files[name]) | {"eos_token": tokenizer.convert_ids_to_tokens(token_id)}
        changed[name] = (json.dumps(settings, indent=2) + "\n").encode()
    return changed


def saved_by_version_5(settings: dict[str, Any]) -> bool:
    return "backend" in settings or settings.get("tokenizer_class") == "TokenizersBackend"


def same_tokenizer(one: Any, other: Any) -> bool:
    def traits(tokenizer: Any) -> tuple[Any, ...]:
        ids = tokenizer.encode(_probe(tokenizer))
        return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.special_tokens_map, ids

    return traits(one) == traits(other)


def fetch(source: str, names: Iterable[str]) -> Files:
    """Those of the files that the model has, and that can be reached."""
    found = {}
    for name in names:
        with contextlib.suppress(UserError):  # a gated model that is cached gives no answer on a file that it lacks
            if path := hub.model_file(source, name):
                found[name] = path.read_bytes()
    return found


def saved_files(thing: Any) -> Files:
    """What its `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        thing.save_pretrained(folder)
        return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _read_alike(files: Files, tokenizer: Any) -> bool:
    """Version 4 runs tokenizer.json as it stands. Version 5 rebuilds it from its class, for some models otherwise."""
    from tokenizers import Tokenizer

    if not files.keys() >= {SETTINGS, "tokenizer.json"} or isinstance(tokenizer.chat_template, dict):
        return False
    settings, text = json.loads(files[SETTINGS]), _probe(tokenizer)
    declared = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if saved_by_version_5(settings) or declared not in ("PreTrainedTokenizer", type(tokenizer).__name__):
        return False
    around = tokenizer.encode("")
    if any(settings.get(f"add_{end}_token") not in (None, id_ in around) for end, id_ in _ends(tokenizer).items()):
        return False  # version 4 goes by these settings
    plain = Tokenizer.from_buffer(files["tokenizer.json"])
    plain.no_truncation()
    plain.no_padding()
    return plain.encode(text).ids == tokenizer.encode(text)


def _rebuilt_alike(source: str, tokenizer: Any) -> bool:
    rebuilt, text = load_tokenizer(ModelSettings(name=source), cached=True, rebuilt=True), _probe(tokenizer)
    return rebuilt.encode(text) == tokenizer.encode(text)


def _ends(tokenizer: Any) -> dict[str, int | None]:
    return {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id}


def _probe(tokenizer: Any) -> str:
    return _PROBE + "".join(f"{token}a{token} b{token}\n" for token in sorted(tokenizer.all_special_tokens)[:8])


def _for_version_4(settings: dict[str, Any], tokenizer: Any) -> bytes:
    """The class that runs tokenizer.json as it stands, and the special tokens under their former keys."""
    settings.pop("backend", None)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    # Version 4's generic class would add token_type_ids, which `generate` refuses.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": tokenizer.model_input_names}
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()
