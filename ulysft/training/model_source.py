"""What `ulysft eval` and `ulysft generate` share: the model that the settings name, and a file for the results."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from ulysft.checkpoint import evaluations
from ulysft.checkpoint.finding import find_checkpoint
from ulysft.checkpoint.format import MANIFEST
from ulysft.checkpoint.format_1 import began_in_format_1, have_digest
from ulysft.checkpoint.log_probs import read_record
from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.export.exporter import export
from ulysft.log import logger
from ulysft.model.hf.frozen_model import saved_reference
from ulysft.pretrained.adapter import CONFIG, SavedAdapter
from ulysft.runtime import disk, locks
from ulysft.tasks.base import Result
from ulysft.training import best_export


def chosen(config: Config) -> Config:
    """A later stage's settings have `model.adapter`. That gives way to a `model.name` that is a later result."""
    name, adapter = Path(config.model.name or ""), config.model.adapter
    if not (config.model.name and adapter):
        return config
    made = any((name / file).exists() for file in (CONFIG, MANIFEST, "run.json"))
    merged = best_export.record_of(name).get("run", {}).get("identity", {}).get("lora", {}).get("r")
    if made or (merged and not SavedAdapter.read(adapter, {}).is_for(config.model.name)):
        return config.with_(model={"adapter": None})
    return config


def model_path(config: Config) -> Path:
    """This and the others take settings that are `chosen`."""
    return Path(config.model.adapter or config.model.name or "model")


@contextlib.contextmanager
def as_folder(config: Config) -> Iterator[Config]:
    """Inside, a checkpoint is named by an export of it, which lies in `output_dir` for all nodes to see."""
    path, out = model_path(config), Path(config.output_dir)
    is_model = any((path / file).exists() for file in ("config.json", CONFIG))
    if is_model or not (checkpoint := find_checkpoint(path)):
        yield _with_format_1_split(config)
        return
    logger.info(f"Reading {checkpoint.path} through a temporary export.")
    for left in {model.parent for model in out.glob(".export-*/*model*")}:  # by a command that was killed
        with contextlib.suppress(locks.Taken, OSError), locks.locked(left / ".lock"):
            shutil.rmtree(left)
    with contextlib.ExitStack() as stack:
        with disk.writing(out):
            out.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=".export-", dir=out))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(locks.locked(folder / ".lock"))
        export(checkpoint, folder / "model", for_ulysft=True)
        key = "adapter" if config.model.adapter else "name"
        yield _with_format_1_split(config.with_(model={key: str(folder / "model")}))


def _with_format_1_split(config: Config) -> Config:
    """Release 0.1.0 held out other examples for `data.eval_fraction`, and its models were trained on all the rest."""
    record = best_export.record_of(model_path(config))
    if config.data.eval_fraction and record and began_in_format_1(record.get("run", {})):
        return config.for_format_1_run()
    return config


def reference_of_run(config: Config) -> str:
    """The reference of the run in whose folder the model lies, if that is still as the run saw it."""
    path, problem = model_path(config), "is not known"
    place = path.resolve()
    folder = place.parents[1] if place.parent.name == "checkpoints" else place.parent
    record = read_record(place) or read_record(folder)
    if weights := record and (record["model"]["adapter"] or record["model"]["weights"]):
        if have_digest(saved_reference(config.with_(dpo={"reference": record["name"]})).files(), weights):
            return record["name"]
        problem = f"was {record['name']}, which has other weights now"
    raise UserError(
        f"Rewards are measured against a reference model, and that of {path} {problem}.",
        "Set dpo.reference to the model that its training began with.",
    )


def new_file(config: Config, output: Path | None, folder: str) -> Path:
    """`output`, or a file in that folder of `output_dir`. That it can be written is seen before the work."""
    if output is not None and output.exists():
        raise UserError(f"{output} exists.", "Name a new file with --output, or remove that one.")
    name = model_path(config).name
    name = f"checkpoint-{name}" if name.startswith("step-") else name  # a run's own evaluations have those names
    options = (Path(config.output_dir, folder, f"{name}{f'-{n}' if n > 1 else ''}.jsonl") for n in count(1))
    path = output or next(path for path in options if not path.exists())
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.", "Name another file with --output.") from None
    return path


def write_results(path: Path, results: Sequence[Result]) -> None:
    with disk.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_text(path, evaluations.as_lines(results))
