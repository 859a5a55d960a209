"""Finds the model that `ulysft eval` and `ulysft generate` are to load, which may be a checkpoint."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ulysft.checkpoint.export_record import export_record_or_none
from ulysft.checkpoint.finding import find_checkpoint
from ulysft.config import Config
from ulysft.export.exporter import export
from ulysft.log import logger
from ulysft.pretrained.adapter import ADAPTER_CONFIG_FILE, SavedAdapter
from ulysft.pretrained.model_name import is_adapter_or_run
from ulysft.runtime import disk, locks

_TEMPORARY_PREFIX = ".export-"


def without_superseded_adapter(config: Config) -> Config:
    """Drop `model.adapter` if `model.name` is a later result that already includes it.

    The settings of a second stage name the first stage's adapter. To evaluate the second stage, people keep those
    settings and point `model.name` at its result. The other functions here expect settings that have passed this one.
    """
    name, adapter = config.model.name, config.model.adapter
    if not (name and adapter):
        return config
    record = export_record_or_none(Path(name))
    is_merged_adapter = record is not None and record.run is not None and record.run.identity.lora.r > 0
    if is_adapter_or_run(name) or (is_merged_adapter and not SavedAdapter.read(adapter, {}).was_trained_on(name)):
        return config.with_(model={"adapter": None})
    return config


def model_path(config: Config) -> Path:
    """Return what the user named as the model: its adapter, if it has one."""
    return Path(config.model.adapter or config.model.name or "model")


@contextlib.contextmanager
def as_model_folder(config: Config) -> Iterator[Config]:
    """Yield settings that Transformers can load. A checkpoint is exported for that, to where all nodes see it."""
    path = model_path(config)
    is_model = any((path / file).exists() for file in ("config.json", ADAPTER_CONFIG_FILE))
    checkpoint = None if is_model else find_checkpoint(path)
    if checkpoint is None:
        yield _with_split_of_its_run(config)
        return
    logger.info(f"Exporting the checkpoint {checkpoint.path} to a temporary folder, in order to load it.")
    with _temporary_folder(Path(config.output_dir)) as folder:
        export(checkpoint, folder / "model", for_ulysft=True)
        setting = "adapter" if config.model.adapter else "name"
        yield _with_split_of_its_run(config.with_(model={setting: str(folder / "model")}))


@contextlib.contextmanager
def _temporary_folder(output_dir: Path) -> Iterator[Path]:
    """Yield a new folder, which is locked while in use. Those that killed commands have left are deleted first."""
    for leftover in {model.parent for model in output_dir.glob(f"{_TEMPORARY_PREFIX}*/*model*")}:
        with contextlib.suppress(locks.LockTaken, OSError), locks.locked(leftover / ".lock"):
            shutil.rmtree(leftover)
    with contextlib.ExitStack() as stack:
        with disk.writing(output_dir):
            output_dir.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX, dir=output_dir))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(locks.locked(folder / ".lock"))
        yield folder


def _with_split_of_its_run(config: Config) -> Config:
    """Have `data.eval_fraction` hold out the examples that the model's own run did, since it trained on the rest."""
    record = export_record_or_none(model_path(config))
    if config.data.eval_fraction and record and record.began_in_format_1:
        return config.for_format_1_run()
    return config
