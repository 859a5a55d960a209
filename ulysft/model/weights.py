"""A pretrained model's weight files: fetching them, checking them, and telling one model's from another's."""

import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ulysft.errors import UserError, brief


def weight_files(name: str) -> list[Path]:
    """Downloads them if need be. A broken one is found here, by all ranks, before loading starts its collectives."""
    from transformers.utils import cached_file

    def fetch(file: str) -> Path | None:
        try:
            found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            raise UserError(f"Cannot fetch {file} of {name}: {brief(error)}") from None
        return Path(found) if found else None

    for kind in ("model.safetensors", "pytorch_model.bin"):
        if single := fetch(kind):
            return [_whole(single, name)]
        if index := fetch(f"{kind}.index.json"):
            parts = sorted(set(json.loads(index.read_text())["weight_map"].values()))
            return [_whole(fetch(part) or Path(part), name) for part in parts]
    raise UserError(f"{name} has no weights.", "Name a model that has, or set model.init=random to train from scratch.")


def weights_digest(files: list[Path]) -> str:
    """From samples all over each file: reading 140 GB to resume would take minutes."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(65536, size // 64)):
                file.seek(start)
                digest.update(file.read(65536))
    return digest.hexdigest()[:16]


def _whole(path: Path, name: str) -> Path:
    try:
        path.stat()
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                pass
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path.name} of {name} is missing or cut short ({error}).", "Fetch it again.") from None
    return path
