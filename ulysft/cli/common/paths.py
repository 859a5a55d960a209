"""Refuses a wrong local path before a command spends ten seconds on importing torch, DeepSpeed and Transformers.

These checks only bring an error forward. They refuse nothing that the command would not refuse later, and they leave
any doubtful case to the command. So each command checks only the paths that it is sure to read.

The imports are inside the functions, because a command imports this module before it has checked the libraries'
versions or installed its signal handlers.
"""

from __future__ import annotations

import contextlib
import glob
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ulysft.errors import missing_path_error

if TYPE_CHECKING:
    from ulysft.config import Config


def check_for_training(config: Config) -> None:
    check_model(config)
    check_reference(config)
    check_data(config)
    _check_resume(config)


def check_for_evaluation(config: Config) -> None:
    check_for_generation(config)
    check_reference(config)


def check_for_generation(config: Config) -> None:
    check_finished_model(config)
    check_data(config, eval_only=True)


def check_finished_model(config: Config) -> None:
    """Check a model that may also be an adapter, a checkpoint or a run's folder."""
    from ulysft.pretrained.model_name import is_adapter_or_run, refuse_mistyped_path

    model = config.model
    refuse_mistyped_path("model.name", model.name)
    if not (model.name and is_adapter_or_run(model.name)):  # Such a model overrides model.adapter.
        refuse_mistyped_path("model.adapter", model.adapter)


def check_model(config: Config) -> None:
    from ulysft.pretrained.model_name import refuse_mistyped_path, refuse_run_folder

    for key, name in (("model.adapter", config.model.adapter), ("model.name", config.model.name)):
        refuse_run_folder(key, name)
        refuse_mistyped_path(key, name)


def check_reference(config: Config) -> None:
    from ulysft.pretrained.model_name import refuse_mistyped_path, refuse_run_folder

    task = config.get_task()
    if task.reference_setting:
        refuse_run_folder(task.reference_setting, task.reference_name)
        refuse_mistyped_path(task.reference_setting, task.reference_name)


def check_data(config: Config, *, eval_only: bool = False) -> None:
    """Check the data's files, and the tokenizer and the chat template that turn them into examples."""
    from ulysft.pretrained.model_name import refuse_mistyped_path
    from ulysft.pretrained.tokenizer import read_chat_template

    keys = ("eval",) if eval_only and config.data.eval else ("train", "eval")
    for key in keys:
        for source in config.data.paths(key):
            _check_source(source, key)
    refuse_mistyped_path("model.tokenizer", config.model.tokenizer)
    if config.model.chat_template:
        read_chat_template(config.model.chat_template)


def _check_source(source: str, key: str) -> None:
    """Have the data's own code refuse a local source that leads to no file."""
    # A source that plainly leads somewhere is not listed here, since listing a large folder twice would be slow.
    without_split = source.partition(":")[0]
    is_found = os.path.exists(source) or os.path.isdir(without_split) or any(glob.iglob(source, recursive=True))
    if is_found or source.startswith("mock:"):
        return
    from ulysft.data.sources.listing import SourceLister
    from ulysft.data.sources.remote import is_remote

    if not is_remote(source):
        SourceLister(source, key).list_files()


def _check_resume(config: Config) -> None:
    resume = config.train.resume
    if resume in ("auto", "never") or os.path.exists(resume):
        return
    if not _may_have_resumed_before(Path(config.output_dir), resume):
        raise missing_path_error("train.resume", resume, "auto, never, or the path of a checkpoint")


def _may_have_resumed_before(output_dir: Path, resume: str) -> bool:
    """Return whether `output_dir` may hold a run that is past the checkpoint `resume`, and so no longer needs it."""
    from ulysft.checkpoint.records import RunRecord, read_record
    from ulysft.runtime.checksummed_json import Damaged

    if os.path.exists(output_dir / "final"):
        return True
    with contextlib.suppress(OSError, Damaged):
        return read_record(output_dir / "run.json", RunRecord).resume == resume
    return os.path.exists(output_dir / "checkpoints")  # Each checkpoint has a copy of the run's record.
