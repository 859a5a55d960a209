"""Makes an export's config and tokenizer read right wherever it is served: under Transformers 4 as under 5.

This is done on the export, not on the checkpoint, so that checkpoints of earlier releases get it too.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.export import tokenizer_files as files
from ulysft.export.config_keys import add_former_keys, text_section
from ulysft.log import logger
from ulysft.pretrained.tokenizer import load_tokenizer
from ulysft.runtime.disk import write_json


def make_portable(folder: Path, base: str) -> None:
    """`folder` holds a checkpoint's model files. `base` is the pretrained model, which may be out of reach."""
    from transformers import AutoConfig

    config, read = _read(folder / "config.json"), AutoConfig.from_pretrained(folder)
    text = text_section(read, config)
    add_former_keys(read, config)
    if (folder / files.SETTINGS).is_file() and files.saved_by_version_5(_read(folder / files.SETTINGS)):
        _replace_tokenizer(folder, base)
    _list_added_tokens(folder)
    if text is not config and not any((folder / name).is_file() for name in files.PROCESSOR_FILES):
        _add_processor(folder, base)
    if config["architectures"][0].endswith("ForSequenceClassification"):
        config["pad_token_id"] = text["pad_token_id"] = _settle_padding(folder, text)
    write_json(folder / "config.json", config)


def _replace_tokenizer(folder: Path, base: str) -> None:
    """Earlier checkpoints hold the tokenizer saved anew, and do not say whether it was the base's."""
    trained = load_tokenizer(ModelSettings(name=str(folder)), rebuilt=True)
    try:
        source = base if files.same_tokenizer(trained, load_tokenizer(ModelSettings(name=base), rebuilt=True)) else None
    except UserError:
        source = None
    if source is None:
        logger.warning(
            f"{base} is out of reach or has another tokenizer than the run, so the export has the checkpoint's."
        )
    found = files.tokenizer_files(trained, source)
    for name in files.TOKENIZER_FILES:
        (folder / name).unlink(missing_ok=True)
    files.write_files(folder, found)


def _list_added_tokens(folder: Path) -> None:
    """For a SentencePiece model, llama.cpp's converter reads the added tokens from two files, not tokenizer.json."""
    listing, has_pieces = folder / "added_tokens.json", (folder / "tokenizer.model").is_file()
    if not (has_pieces or listing.is_file()) or not (folder / "tokenizer.json").is_file():
        return
    tokenizer, settings = _read(folder / "tokenizer.json"), _read(folder / files.SETTINGS)
    added = {str(token.pop("id")): token for token in tokenizer["added_tokens"]}
    if added.keys() <= settings.get("added_tokens_decoder", {}).keys():
        return
    write_json(folder / files.SETTINGS, settings | {"added_tokens_decoder": added})
    size = len(tokenizer["model"]["vocab"])
    new = {token["content"]: int(token_id) for token_id, token in added.items() if int(token_id) >= size}
    write_json(listing, (_read(listing) if listing.is_file() else {}) | new)


def _add_processor(folder: Path, base: str) -> None:
    found = files.fetch(base, files.PROCESSOR_FILES)
    files.write_files(folder, found)
    if not found:
        logger.warning(
            f"Found no processor files in {base}, so the export takes text only. `ulysft export --base` names others."
        )


def _settle_padding(folder: Path, text: dict[str, Any]) -> int:
    """A reward model scores the last token that is not the config's padding, so the tokenizer must pad with that."""
    tokenizer = load_tokenizer(ModelSettings(name=str(folder))) if (folder / files.SETTINGS).is_file() else None
    pad = text.get("pad_token_id")
    if pad is None or not 0 <= pad < min(text["vocab_size"], len(tokenizer) if tokenizer else math.inf):
        pad = _spare_token(tokenizer, text)
        logger.info(f"The base's config has no pad token, so the reward model pads with token {pad}.")
    if tokenizer is not None and tokenizer.pad_token_id != pad:
        for path in filter(Path.is_file, (folder / files.SETTINGS, folder / "special_tokens_map.json")):
            write_json(path, _read(path) | {"pad_token": tokenizer.convert_ids_to_tokens(pad)})
    return pad


def _spare_token(tokenizer: Any, text: dict[str, Any]) -> int:
    """One that ends no example. Training scored each one's last token, which is often EOS, the usual stand-in."""
    ends = text.get("eos_token_id")
    taken = set(ends if isinstance(ends, list) else [ends])
    if tokenizer is None:
        return next(
            n for n in (text.get("bos_token_id"), *range(text["vocab_size"])) if n is not None and n not in taken
        )
    taken.add(tokenizer.eos_token_id)
    special = {n: token.content for n, token in sorted(tokenizer.added_tokens_decoder.items()) if token.special}
    unused = [n for word in ("pad", "reserved|unused") for n, token in special.items() if re.search(word, token)]
    by_length = sorted(tokenizer.get_vocab().items(), key=lambda item: (-len(item[0]), item[1]))  # the rarest first
    # The template's own tokens may end a conversation.
    taken |= {n for n, token in special.items() if token in str(tokenizer.chat_template)}
    choices = (tokenizer.pad_token_id, *unused, tokenizer.bos_token_id, *special, *(n for _, n in by_length))
    return next(n for n in choices if n is not None and n not in taken and n < text["vocab_size"])


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())
