"""Everything that exists only to open what earlier releases stored.

Today's format is 2. Release 0.1.0 wrote format 1, in two forms. The *first form* has no checksums and fewer keys.

Records are upgraded as they are read, so the rest of the code sees only today's keys. A run that *began* in format 1
must also resume with the examples and the parameters that it had. Its settings therefore have `began_in_format_1` set,
which turns off the rules that format 2 added and calls the functions here that reproduce the old ones.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.pretrained.weights import weights_digest

# Records

_MISSING_FROM_RUN: dict[str, Any] = {
    "first_format": 1,
    "warmup_ratio": None,
    "template_options": [],
    "base_revision": None,
    "changes_config": False,
    "base_vocab_size": None,
    "exports_base_keys": False,
}
# The values that a run had if it was stored before these settings existed.
_MISSING_FROM_IDENTITY: dict[str, dict[str, Any]] = {
    "data": {"data.weights": None},
    "model": {"adapter": None, "freeze": None, "added_tokens": []},
}


def upgrade_run(run: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade the values of run.json, or their copy in a checkpoint or an export, from the format `version`."""
    if version > 1:
        return run
    identity = {name: _MISSING_FROM_IDENTITY.get(name, {}) | section for name, section in run["identity"].items()}
    if identity["lora"]["r"]:
        identity["lora"].setdefault("use_rslora", False)
    in_first_form = "data.turns" not in identity["data"]
    return _MISSING_FROM_RUN | run | {"identity": identity, "in_first_form": in_first_form}


def upgrade_manifest(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade the values of a checkpoint's checkpoint.json."""
    return manifest | {"run": upgrade_run(manifest["run"], version)}


def upgrade_export(export: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade the values of an export's ulysft.json. In the first form it has neither the run nor a list of files."""
    if "run" not in export:
        return export
    return export | {"run": upgrade_run(export["run"], version)}


def unmarked_export_ends_run(*, is_stream: bool, has_checkpoints: bool) -> bool:
    """Tell whether an export before the last planned step ended its run, if its record is in the first form.

    That form did not mark the early end of a stream. A run removed its checkpoints only at its end, though.
    """
    return is_stream and not has_checkpoints


# Settings

FIRST_FORM_DATA_HINT = (
    " If the data is unchanged, this release has corrected how it is read: the run began without some field, row or "
    "flag. Name such a field in data.ignore_fields, or take the model with `ulysft export`."
)


def turns_of_run(fingerprint: dict[str, Any]) -> str:
    """Return a run's `data.turns`. The first form had no such setting, and rendered each conversation whole."""
    return fingerprint.get("data.turns", "whole")


def config_for_format_1_run(config: Config, *, rope_parameters: dict[str, Any] | None) -> Config:
    """Return the settings that continue a run which began in format 1, and recorded these `rope_parameters`."""
    config = config.for_format_1_run()
    # Release 0.1.0 took this length from Qwen3's config.
    key = "original_max_position_embeddings"
    length = (rope_parameters or {}).get(key)
    if config.model.rope and key not in config.model.rope and length:
        config = config.with_(model={"rope": config.model.rope | {key: length}})
    return config


# Weights
#
# Format 1 identified a model by samples of its weights. A run that began in it keeps those digests in its identity, so
# that its earlier checkpoints and exports still count as its own. From its next start on it has the full digests too.

_SAMPLED_DIGEST_LENGTH = 16
_SAMPLE_BYTES = 65536


def digest_for_identity(files: list[Path], config: Config) -> str:
    """Return the digest by which the run of these settings identifies weight files."""
    return _sampled_digest(files) if config.began_in_format_1 else weights_digest(files)


def have_digest(files: list[Path], recorded: str) -> bool:
    """Tell whether these are the weights for which a digest of either format was recorded."""
    is_sampled = len(recorded) == _SAMPLED_DIGEST_LENGTH
    return recorded == (_sampled_digest(files) if is_sampled else weights_digest(files))


def _sampled_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // 64)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:_SAMPLED_DIGEST_LENGTH]


def first_form_export_key(key: str) -> str:
    """Return the key that the first form exported a tensor under.

    It gave Gemma 3's vision tower its published name, which a base that Transformers 5 saved may lack.
    """
    return re.sub(r"^(model\.)?vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", key)
