"""Builds a base for an adapter whose run changed what PEFT's files cannot carry: the config, stop or pad tokens.

Loaders take all of those from the base that adapter_config.json names. So it names a small folder, the *linked base*,
which has the run's own config, generation config and tokenizer, and symbolic links to the base's weights.

That folder is beside the adapter and not in it, because uploading or copying the adapter would follow the links. Its
name is a hash of its content, so exports share it, and an adapter never finds another run's config under that name.
"""

import contextlib
import hashlib
import json
import os
import shutil
from pathlib import Path

from ulysft.checkpoint.format import Checkpoint
from ulysft.config.schema import ModelSettings
from ulysft.errors import UserError
from ulysft.export.tokenizer_files import PROCESSOR_FILES, TOKENIZER_FILES, write_files
from ulysft.export.verification import verified_base_files
from ulysft.log import logger
from ulysft.pretrained.model_config import Pretrained, get_eos_token_ids
from ulysft.runtime import disk

_COPIED_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)


def needs_linked_base(folder: Path, base: str) -> bool:
    """Whether the adapter in `folder` has a score head, or has stop tokens that the base is not known to have."""
    if not (folder / "generation_config.json").is_file():
        return True  # A score head needs its labels and its pad token.
    try:
        pretrained = Pretrained.read(ModelSettings(name=base))
        base_stops = set(get_eos_token_ids(pretrained.generation_config()))
    except UserError:  # The base is out of reach, but the adapter's config is a copy of the base's.
        base_stops = _read_stop_tokens(folder / "config.json")
    adapter_stops = _read_stop_tokens(folder / "generation_config.json")
    return not adapter_stops.issubset(base_stops)


def link_base(checkpoint: Checkpoint, folder: Path, base: str) -> Path:
    """Make the linked base for the adapter in `folder`, and return its path."""
    files = {name: (folder / name).read_bytes() for name in _COPIED_FILES if (folder / name).is_file()}
    weight_paths = _weight_paths_to_link(checkpoint, base)
    digest = hashlib.sha256(b"\0".join([*files.values(), *map(os.fsencode, weight_paths)])).hexdigest()
    destination = folder.with_name(f"adapter-base-{digest[:12]}")

    temporary = folder / destination.name
    temporary.mkdir()
    write_files(temporary, files)
    try:
        for path in weight_paths:
            (temporary / path.name).symlink_to(path)
    except OSError as error:
        logger.warning(
            f"Cannot link the base model's weights into {destination}: {error.strerror}. "
            "To use the adapter, merge it with `ulysft export --merge`."
        )
    for name in files:
        disk.sync(temporary / name)
    _move_into_place(temporary, destination)
    return destination


def _move_into_place(temporary: Path, destination: Path) -> None:
    """Rename `temporary` to `destination`. If an earlier export has made that folder, only add the files that it lacks.

    The existing folder is not replaced, because a server may be reading it.
    """
    with contextlib.suppress(OSError):
        temporary.rename(destination)
        logger.info(
            f"Wrote {destination}, which PEFT loads as the adapter's base model. "
            "That folder holds the run's config and tokenizer, and links to the base model's weights."
        )
    if temporary.exists():
        for path in temporary.iterdir():
            if not os.path.lexists(destination / path.name):
                path.rename(destination / path.name)
        shutil.rmtree(temporary)


def _read_stop_tokens(config_path: Path) -> set[int]:
    config_json = json.loads(config_path.read_bytes())
    eos = config_json.get("text_config", {}).get("eos_token_id", config_json.get("eos_token_id"))
    return {eos} if isinstance(eos, int) else set(eos or ())


def _weight_paths_to_link(checkpoint: Checkpoint, base: str) -> list[Path]:
    """Return the absolute paths of the base's weight files, and of their index if they are shards."""
    paths = [path.absolute() for path in verified_base_files(checkpoint, base)]
    unsharded_name = "model.safetensors" if paths[0].suffix == ".safetensors" else "pytorch_model.bin"
    if paths[0].name == unsharded_name:
        return paths
    return [*paths, paths[0].with_name(f"{unsharded_name}.index.json")]
