"""Makes an export's config and tokenizer read the same wherever it is served, under Transformers 4 as under 5.

This is done on the export, not on the checkpoint, so that the checkpoints of earlier releases get it too.
"""

import json
import re
from pathlib import Path
from typing import Any

from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.export.config_keys import Json, add_version_4_keys, text_section
from ulysft.export.tokenizer_files import (
    PROCESSOR_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    fetch_files,
    is_same_tokenizer,
    is_saved_by_version_5,
    tokenizer_files,
    write_files,
)
from ulysft.log import logger
from ulysft.pretrained.tokenizer import load_tokenizer
from ulysft.runtime.disk import write_json


def make_portable(folder: Path, base: str) -> None:
    """Adjust the copy of a checkpoint's model files in `folder`. The pretrained model `base` may be out of reach."""
    from transformers import AutoConfig

    config_json = _read_json(folder / "config.json")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text_json = text_section(config, config_json)
    add_version_4_keys(config, config_json)

    tokenizer_config = folder / TOKENIZER_CONFIG
    if tokenizer_config.is_file() and is_saved_by_version_5(_read_json(tokenizer_config)):
        _replace_tokenizer(folder, base)
    _list_added_tokens(folder)

    is_multimodal = text_json is not config_json
    if is_multimodal and not any((folder / name).is_file() for name in PROCESSOR_FILES):
        _add_processor(folder, base)
    if has_score_head(config_json):
        config_json["pad_token_id"] = text_json["pad_token_id"] = _set_pad_token(folder, text_json)
    write_json(folder / "config.json", config_json)


def has_score_head(config_json: Json) -> bool:
    return config_json["architectures"][0].endswith("ForSequenceClassification")


def _replace_tokenizer(folder: Path, base: str) -> None:
    """Replace tokenizer files that only version 5 reads, with the base's own files if it has the same tokenizer.

    Earlier releases saved the tokenizer anew in each checkpoint, and did not record whether it was the base's.
    """
    run_tokenizer = load_tokenizer(ModelSettings(name=str(folder)), rebuilt=True)
    try:
        is_from_base = is_same_tokenizer(run_tokenizer, load_tokenizer(ModelSettings(name=base), rebuilt=True))
    except UserError:
        is_from_base = False
    if not is_from_base:
        logger.warning(
            f"The tokenizer of {base} cannot be loaded or differs from the run's tokenizer, "
            "so the export uses the tokenizer in the checkpoint."
        )
    new_files = tokenizer_files(run_tokenizer, base if is_from_base else None)
    for name in TOKENIZER_FILES:
        (folder / name).unlink(missing_ok=True)
    write_files(folder, new_files)


def _list_added_tokens(folder: Path) -> None:
    """Repeat tokenizer.json's added tokens in tokenizer_config.json and added_tokens.json.

    For a SentencePiece model, llama.cpp's converter reads them only from those two files.
    """
    listing_path = folder / "added_tokens.json"
    needs_listing = (folder / "tokenizer.model").is_file() or listing_path.is_file()
    if not needs_listing or not (folder / "tokenizer.json").is_file():
        return
    tokenizer_json = _read_json(folder / "tokenizer.json")
    tokenizer_config = _read_json(folder / TOKENIZER_CONFIG)
    added_tokens = {}
    for token in tokenizer_json["added_tokens"]:
        token_id = token.pop("id")
        added_tokens[str(token_id)] = token
    if added_tokens.keys() <= tokenizer_config.get("added_tokens_decoder", {}).keys():
        return
    write_json(folder / TOKENIZER_CONFIG, tokenizer_config | {"added_tokens_decoder": added_tokens})

    vocab_size = len(tokenizer_json["model"]["vocab"])
    listing = _read_json(listing_path) if listing_path.is_file() else {}
    for token_id, token in added_tokens.items():
        if int(token_id) >= vocab_size:
            listing[token["content"]] = int(token_id)
    write_json(listing_path, listing)


def _add_processor(folder: Path, base: str) -> None:
    processor_files = fetch_files(base, PROCESSOR_FILES)
    write_files(folder, processor_files)
    if not processor_files:
        logger.warning(
            f"Found no processor files in {base}, so the exported model accepts only text. "
            "To include them, pass a copy of the base model that has them to `ulysft export --base`."
        )


def _set_pad_token(folder: Path, text_json: Json) -> int:
    """Choose the pad token for a score head, make the tokenizer in `folder` pad with it, and return its id.

    Such a model scores the last token that is not its config's pad token, so the config and the tokenizer must agree.
    """
    has_tokenizer = (folder / TOKENIZER_CONFIG).is_file()
    tokenizer = load_tokenizer(ModelSettings(name=str(folder))) if has_tokenizer else None
    vocab_size = min(text_json["vocab_size"], len(tokenizer)) if tokenizer else text_json["vocab_size"]
    pad_token_id = text_json.get("pad_token_id")
    if pad_token_id is None or not 0 <= pad_token_id < vocab_size:
        pad_token_id = _find_spare_token(tokenizer, text_json)
        logger.info(f"The base model has no pad token, so the exported model pads with token {pad_token_id}.")

    if tokenizer is not None and tokenizer.pad_token_id != pad_token_id:
        for path in (folder / TOKENIZER_CONFIG, folder / "special_tokens_map.json"):
            if path.is_file():
                write_json(path, _read_json(path) | {"pad_token": tokenizer.convert_ids_to_tokens(pad_token_id)})
    return pad_token_id


def _find_spare_token(tokenizer: Any, text_json: Json) -> int:
    """Return the id of a token that ends no example.

    The usual stand-in for a pad token is EOS, but training scored each example's last token, which is often EOS.
    """
    eos = text_json.get("eos_token_id")
    ending_ids = set(eos if isinstance(eos, list) else [eos])
    if tokenizer is None:
        candidates = [text_json.get("bos_token_id"), *range(text_json["vocab_size"])]
        return next(token_id for token_id in candidates if token_id is not None and token_id not in ending_ids)

    added_tokens = sorted(tokenizer.added_tokens_decoder.items())
    special_tokens = {token_id: token.content for token_id, token in added_tokens if token.special}
    ending_ids.add(tokenizer.eos_token_id)
    # Any token that the chat template writes may end a conversation.
    ending_ids |= {token_id for token_id, token in special_tokens.items() if token in str(tokenizer.chat_template)}

    vocab = tokenizer.get_vocab()
    longest_first = sorted(vocab, key=lambda token: (-len(token), vocab[token]))  # The longest tokens are the rarest.
    candidates = [
        tokenizer.pad_token_id,
        *(token_id for token_id, token in special_tokens.items() if "pad" in token),
        *(token_id for token_id, token in special_tokens.items() if re.search("reserved|unused", token)),
        tokenizer.bos_token_id,
        *special_tokens,
        *(vocab[token] for token in longest_first),
    ]
    return next(
        token_id
        for token_id in candidates
        if token_id is not None and token_id not in ending_ids and token_id < text_json["vocab_size"]
    )


def _read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())
