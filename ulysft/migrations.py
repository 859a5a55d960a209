"""Everything that exists only to open what earlier releases stored.

Today's format is 2. Release 0.1.0 wrote format 1. Its *early* builds wrote fewer keys, and few checksums.

Records are upgraded as they are read, so the rest of the code sees only today's keys. A run that *began* in format 1
must also resume with the examples and the parameters that it had. Its settings therefore have `began_in_format_1` set.
Where format 1 worked differently, that flag selects a function of this module. Where format 2 only added a rule, such
as a refusal, the rule tests the flag and is left out.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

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
    "data": {"data.weights": None, "data.min_length": None},
    "model": {"adapter": None, "freeze": None, "added_tokens": []},
    "optimizer": {"router_aux_loss": 0.0},
}


def upgrade_run(run: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade the values of run.json, or their copy in a checkpoint or an export, from the format `version`."""
    if version > 1:
        return run
    identity = {name: _MISSING_FROM_IDENTITY.get(name, {}) | section for name, section in run["identity"].items()}
    if identity["lora"]["r"]:
        identity["lora"].setdefault("use_rslora", False)
    if identity["model"]["load_in_4bit"]:
        identity["model"].setdefault("quantize_experts", False)
    is_early_format_1 = "data.turns" not in identity["data"]
    return _MISSING_FROM_RUN | run | {"identity": identity, "is_early_format_1": is_early_format_1}


def upgrade_manifest(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade the values of a checkpoint's checkpoint.json."""
    return manifest | {"run": upgrade_run(manifest["run"], version)}


def upgrade_export(export: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade the values of an export's ulysft.json. An early one has neither the run nor a list of files."""
    if "run" not in export:
        return export
    return export | {"run": upgrade_run(export["run"], version)}


def unmarked_export_ends_run(*, is_stream: bool, has_checkpoints: bool) -> bool:
    """Tell whether an export before the last planned step ended its run, if an early build wrote its record.

    Those builds did not mark the early end of a stream. A run removed its checkpoints only at its end, though.
    """
    return is_stream and not has_checkpoints


# Settings

EARLY_DATA_HINT = (
    " If you have not changed the data, this release of ulysft reads a field, row or flag that was skipped when the "
    "run began. Add such a field to data.ignore_fields to resume, or export the model so far with `ulysft export`."
)


def turns_of_run(fingerprint: dict[str, Any]) -> str:
    """Return a run's `data.turns`. Early builds had no such setting, and rendered each conversation once."""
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


def early_export_key(key: str) -> str:
    """Return the key under which early builds exported a tensor.

    They gave Gemma 3's vision tower its published name, which a base that Transformers 5 saved may lack.
    """
    return re.sub(r"^(model\.)?vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", key)


# Reading the data

_SKIPPED_NAMES = re.compile(r"^(__|_SUCCESS$|(readme|licen[cs]e)(\.\w+)?$|thumbs\.db$)", re.IGNORECASE)


def was_skipped_in_format_1(file_name: str, source_name: str) -> bool:
    """Tell whether format 1 skipped this file of a folder or a glob for its name, whatever it held."""
    discovered_parts = set(file_name.split("/")) - set(source_name.split("/"))
    return any(_SKIPPED_NAMES.search(part) for part in discovered_parts)


class Format1Decoder:
    """Decodes one file as format 1 did without `data.encoding`.

    If the first text beyond ASCII is UTF-8, the whole file must be. Otherwise, all that is not UTF-8 is cp1252.
    """

    def __init__(self) -> None:
        self._allows_cp1252: bool | None = None

    def decode(self, data: bytes) -> str:
        """Decode a piece of the file that is not all ASCII."""
        is_utf8 = data.decode(errors="ignore").encode() == data
        if self._allows_cp1252 is None:
            self._allows_cp1252 = not is_utf8
        return data.decode("cp1252" if self._allows_cp1252 and not is_utf8 else "utf-8")


# The evaluation split
#
# `data.eval_fraction` keeps the records about one document on one side. Format 1 found them by their shared prefixes.
# These functions take the token cache's table of examples, and change its `document` column.

_MIN_SHARED_PREFIX = 4
# A prefix counted as a common preamble if more than this many records, and more than this share of all, had it.
_MANY_QUESTIONS = 100
_MANY_QUESTIONS_SHARE = 0.05


def mark_documents(table: np.ndarray, groups: Iterable[tuple[int, list[int]]]) -> None:
    """Give one document to each group of records whose prompts are mostly their shared prefix.

    A group is the length of that prefix, and the first example of each of its records.
    """
    record_starts = np.append(np.flatnonzero(table["part"] == 0), len(table))
    record_count = len(record_starts) - 1
    max_questions = min(record_count - 1, max(_MANY_QUESTIONS, _MANY_QUESTIONS_SHARE * record_count))
    for prefix_length, records in groups:
        if len(records) <= max_questions and 2 * prefix_length >= table["record_prefix"][records].mean():
            stops = record_starts[record_starts.searchsorted(records, side="right")]
            examples = np.concatenate([np.arange(start, stop) for start, stop in zip(records, stops, strict=True)])
            table["document"][examples] = table["document"][examples].min()


def mark_documents_without_prompts(table: np.ndarray, links: np.ndarray) -> None:
    """Give one document to the records of a tree that have no prompt, but are mostly one shared prefix.

    Such records are supervised from their start. Each is compared with the one before it in the order by tokens.
    """
    order = np.argsort(links["place"])
    lengths = table["length"][order]
    has_no_prompt = (table["record_prefix"][order] < _MIN_SHARED_PREFIX) & (table["part"][order] == 0)
    is_mostly_shared = 2 * links["common"][order] >= np.minimum(lengths, np.roll(lengths, 1))
    joins_previous = has_no_prompt & np.roll(has_no_prompt, 1) & is_mostly_shared
    joined_ranges = np.flatnonzero(np.diff(joins_previous, prepend=False, append=False)).reshape(-1, 2)
    mark_documents(table, [(_MIN_SHARED_PREFIX, order[start - 1 : stop].tolist()) for start, stop in joined_ranges])
