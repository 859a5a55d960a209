"""Fetches a pretrained model's weight files, checks that they are complete, and computes their digest."""

import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ulysft.errors import UserError
from ulysft.remote import hub
from ulysft.runtime.checksums import sha256_of_files

# A model's weights are in, or are listed by, the first of these files that it has.
_WEIGHTS_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DIGEST_LENGTH = 32


def weight_files(name: str) -> list[Path]:
    """Return the weight files of a model's folder or hub id, and download them if need be.

    Each file is checked here, so that all ranks find a broken one before loading starts its collectives.
    """
    hub_error = None
    for file_name in _WEIGHTS_FILE_NAMES:
        try:
            path = hub.model_file(name, file_name, cached_only=hub_error is not None)
        except UserError as error:  # The hub cannot be asked, but the cache may have the weights under a later name.
            hub_error = error
            continue
        if path is None:
            continue
        if file_name.endswith(".index.json"):
            shard_names = _read_shard_names(path, name)
            return [require_complete_file(hub.model_file(name, shard) or Path(shard), name) for shard in shard_names]
        return [require_complete_file(path, name)]
    if hub_error is not None:
        raise hub_error
    raise UserError(
        f"{name} has no weights.",
        "Set model.name to a model that has weight files. To train from scratch, set model.init=random.",
    )


def weights_digest(files: list[Path]) -> str:
    """Return a digest that changes with any byte of the files, and is the same wherever they are stored."""
    file_digests = " ".join(sha256_of_files(files))
    return hashlib.sha256(file_digests.encode()).hexdigest()[:_DIGEST_LENGTH]


def require_complete_file(path: Path, model_name: str) -> Path:
    """Return `path`, or raise `UserError` if the file is missing or is a safetensors file that is truncated."""
    try:
        path.stat()
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):  # Opening it compares the file's size with its header.
                pass
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The file {path.name} of {model_name} is missing or truncated ({error}).",
            "Download or copy the file again.",
        ) from None
    return path


def _read_shard_names(index: Path, model_name: str) -> list[str]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return sorted(set(weight_map.values()))
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"The file {index.name} of {model_name} is damaged.", "Download or copy the file again."
        ) from None
