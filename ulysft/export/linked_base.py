"""A base for an adapter whose run changed what PEFT's files cannot carry: the config, stop tokens or a pad token.

Loaders take all of those from the base that adapter_config.json names. So it names a small folder that has the run's
own config, generation config and tokenizer, and symbolic links to the base's weights. That folder lies beside the
adapter and not in it, because uploading or copying the adapter would follow the links. Its name is a hash of its
content, so exports share it, and an adapter never finds another run's config under that name.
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
from ulysft.pretrained.model_config import Pretrained, stop_tokens
from ulysft.runtime import disk

_COPIED = ("config.json", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)


def needs_linked_base(folder: Path, base: str) -> bool:
    """Whether the adapter in `folder` is a reward model, or has stop tokens that the base is not known to have."""
    if not (folder / "generation_config.json").is_file():
        return True  # A reward model needs its number of labels and its pad token.
    try:
        known = set(stop_tokens(Pretrained.read(ModelSettings(name=base)).generation_config()))
    except UserError:  # The base is out of reach, but the adapter's config is a copy of the base's.
        known = _stop_tokens_in(folder / "config.json")
    return not _stop_tokens_in(folder / "generation_config.json") <= known


def _stop_tokens_in(path: Path) -> set[int]:
    values = json.loads(path.read_bytes())
    stops = values.get("text_config", {}).get("eos_token_id", values.get("eos_token_id"))
    return {stops} if isinstance(stops, int) else set(stops or ())


def link_base(checkpoint: Checkpoint, folder: Path, base: str) -> Path:
    """Make the linked base for the adapter in `folder`, and return its path."""
    files = {name: (folder / name).read_bytes() for name in _COPIED if (folder / name).is_file()}
    weights = _weights_to_link(checkpoint, base)
    digest = hashlib.sha256(b"\0".join([*files.values(), *map(os.fsencode, weights)])).hexdigest()
    path = folder.with_name(f"adapter-base-{digest[:12]}")
    made = folder / path.name
    made.mkdir()
    write_files(made, files)
    try:
        for file in weights:
            (made / file.name).symlink_to(file)
    except OSError as error:
        logger.warning(f"Cannot link the base's weights into {path}: {error.strerror}. Merge the adapter to use it.")
    for name in files:
        disk.sync(made / name)
    with contextlib.suppress(OSError):  # An earlier export has made it, and a server may be reading it.
        made.rename(path)
        logger.info(f"Wrote {path}, the base that PEFT loads this adapter onto.")
    if made.exists():
        for file in made.iterdir():
            if not os.path.lexists(path / file.name):
                file.rename(path / file.name)
        shutil.rmtree(made)
    return path


def _weights_to_link(checkpoint: Checkpoint, base: str) -> list[Path]:
    weights = [file.absolute() for file in verified_base_files(checkpoint, base)]
    kind = "model.safetensors" if weights[0].suffix == ".safetensors" else "pytorch_model.bin"
    index = weights[0].with_name(f"{kind}.index.json")
    return weights if weights[0].name == kind else [*weights, index]
