"""Checks weights before they are used: an export must be undamaged, and an adapter must be on its own base."""

from pathlib import Path

from ulysft import migrations
from ulysft.checkpoint.export_record import read_export_record, verify_weights
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint
from ulysft.checkpoint.records import ExportRecord
from ulysft.errors import UserError
from ulysft.pretrained.adapter import EXPORT_RECORD_FILE
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files
from ulysft.remote import hub


def verify_model(pretrained: Pretrained) -> None:
    """Check a model and its adapter against the records that ulysft exported them with.

    A model or adapter from elsewhere has no such record, and passes.
    """
    base_files = weight_files(pretrained.source)
    _verify_export(pretrained.source)
    adapter = pretrained.adapter
    if adapter is None:
        return
    record = _verify_export(adapter.source)
    if record is None or record.run is None:
        return
    digest = record.run.identity.base_digest
    if digest and not migrations.have_digest(base_files, digest):
        if adapter.was_trained_on(pretrained.name):
            problem = f"The weights of {pretrained.name} have changed since {adapter.source} was trained on them."
            hint = "Set model.name to a copy of the original weights, and model.adapter to the adapter."
        else:
            problem = f"{adapter.source} was trained on {record.base}, but {pretrained.name} has different weights."
            hint = (
                "Set model.name to the adapter's base model. "
                f"To use {pretrained.name} without the adapter, set model.adapter=null."
            )
        raise UserError(problem, hint)


def verified_base_files(checkpoint: Checkpoint, base: str) -> list[Path]:
    """Return the weight files of `base`, which must be those that the checkpoint's run began with."""
    try:
        files = weight_files(base)
    except UserError as error:
        hint = "If the base model has moved, pass its new location to `ulysft export --base`."
        raise UserError(f"The export needs the base model's weights. {error.problem}", hint) from None
    digest = checkpoint.run.identity.base_digest
    if digest and not migrations.have_digest(files, digest):
        problem = f"The weights of {base} differ from the weights that the run began with."
        raise UserError(problem, "Pass the location of the original weights to `ulysft export --base`.")
    return files


def _verify_export(source: str) -> ExportRecord | None:
    """Check that an export's weights are as they were written. Return its record, if it has one."""
    path = hub.optional_file(source, EXPORT_RECORD_FILE)
    if path is None:
        return None
    try:
        record = read_export_record(path.parent)
        verify_weights(path.parent, record)
    except DamagedCheckpoint as damage:
        hint = f"Copy or export the model again. If you changed the weights on purpose, delete {path}."
        raise UserError(damage.problem, hint) from None
    return record
