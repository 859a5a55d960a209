"""Checks and stores what a Python program passes to `Trainer`, `evaluate` and `generate`."""

from functools import partial
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.config.validation import check_settings
from ulysft.data.sources.dataset import save_dataset
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError


def require_config(config: object) -> None:
    if not isinstance(config, Config):
        problem = f"The config argument must be a ulysft.Config, but its type is {type(config).__name__}."
        raise UserError(problem, "Create the config with ulysft.load_config.")


def with_datasets(config: Config, ranks: Ranks | None, *, data: Any = None, eval_data: Any = None) -> Config:
    """Save each `datasets.Dataset` that is given as a file in `output_dir`, and return settings that name the files."""
    for setting, argument, dataset in (("train", "data", data), ("eval", "eval_data", eval_data)):
        if dataset is None:
            continue
        save = partial(save_dataset, dataset, argument, Path(config.output_dir, "data"))
        config = config.with_(data={setting: ranks.run_on_rank0(save) if ranks else save()})
        if ranks:
            ranks.run_on_all_ranks(partial(check_settings, config))
        else:
            check_settings(config)
    return config
