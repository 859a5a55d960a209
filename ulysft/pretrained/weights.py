"""A pretrained model's weight files: fetching them, checking them, and telling one model's from another's."""

import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ulysft.errors import UserError
from ulysft.remote import hub
from ulysft.runtime.checksums import sha256_of_files

_INDEX = ".index.json"


def weight_files(name: str) -> list[Path]:
    """Downloads them if need be. A broken one is found here, by all ranks, before loading starts its collectives."""
    unknown = None
    for file in (f"{kind}{index}" for kind in ("model.safetensors", "pytorch_model.bin") for index in ("", _INDEX)):
        try:
            found = hub.model_file(name, file, cached_only=unknown is not None)
        except UserError as error:  # the cache may have the weights under a later name
            unknown = error
            continue
        if found and file.endswith(_INDEX):
            return [whole_file(hub.model_file(name, part) or Path(part), name) for part in _parts(found, name)]
        if found:
            return [whole_file(found, name)]
    hint = "Name a model that has, or set model.init=random to train from scratch."
    raise unknown or UserError(f"{name} has no weights.", hint)


def _parts(index: Path, name: str) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{index.name} of {name} is damaged.", "Fetch it again.") from None


def weights_digest(files: list[Path]) -> str:
    """Return a digest that changes with any byte of the files, and is the same wherever they lie."""
    return hashlib.sha256(" ".join(sha256_of_files(files)).encode()).hexdigest()[:32]


def whole_file(path: Path, name: str) -> Path:
    try:
        path.stat()
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                pass
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path.name} of {name} is missing or cut short ({error}).", "Fetch it again.") from None
    return path
