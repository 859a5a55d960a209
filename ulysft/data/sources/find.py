"""Turns the sources that `data.train` and `data.eval` name into the lists of files that a run reads.

Throughout, `key` is "train" or "eval", and says which of the two settings is meant.
"""

import os
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.config.data_settings import DataSettings, Source
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.documents import AsDocuments, list_source
from ulysft.data.sources.files import SourceFile, SourceOptions
from ulysft.data.sources.listing import Listing
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.readers.mock import mock_file
from ulysft.data.sources.records import EVAL, BadRecord, parse_json
from ulysft.data.sources.remote import Listings, is_remote
from ulysft.data.sources.selection import OutputFolders
from ulysft.data.sources.splits import (
    files_named_for_evaluation,
    format_file_names,
    select_for_evaluation,
    select_for_training,
)
from ulysft.data.sources.transform import Transform
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.migrations import was_skipped_in_format_1
from ulysft.pretrained.model_config import Pretrained
from ulysft.redaction import public_url
from ulysft.remote.hub import Commits


def list_remote(config: Config, commits: Commits, *, eval_only: bool = False) -> Listings:
    """List all remote sources now, so that the ranks that are given the result need not ask any server.

    The commits of the Hub datasets are added to `commits`.
    """
    listings = Listings(_output_folders(config), commits)
    keys = ("eval",) if eval_only and config.data.eval else ("train", "eval")
    for key in keys:
        for source in config.data.sources(key):
            if is_remote(source.path):
                as_documents = _as_documents(source, config)
                listings.list_source(source.path, key, as_documents, for_token_cache=_uses_token_cache(config, key))
    return listings


def find_files(config: Config, pretrained: Pretrained, key: str, listings: Listings | None = None) -> list[SourceFile]:
    """Return the files of data.train or data.eval, in the order in which they are read."""
    data = config.data
    listings = listings or Listings(_output_folders(config))
    entries = data.sources(key)
    sources = [_list_source(entry, key, config, pretrained, listings) for entry in entries]
    options_by_settings: dict[str, SourceOptions] = {}  # Entries with equal settings share them, and so a parser.
    has_eval_setting = bool(data.eval or data.eval_fraction)

    # One source can ask for a file that another would leave out because of its name.
    explicit_urls: set[str] = set()
    trained_urls: set[str] = set()
    for source in sources:
        held_out = files_named_for_evaluation(source.files) if source.searched else set()
        trained_urls.update(file.url for file in source.files if file not in held_out)
        if not source.searched:
            explicit_urls.update(file.url for file in source.files)

    all_files = []
    for entry_index, (entry, source) in enumerate(zip(entries, sources, strict=True)):
        files = source.files
        if source.searched:
            setting = f"data.{key}={public_url(entry.path)}"
            if key == "eval":
                is_training_data = partial(_is_in_sources, source_names=data.paths("train"))
                files = select_for_evaluation(files, setting, explicit_urls, is_training_data)
            else:
                files = select_for_training(files, setting, trained_urls, evaluates_held_out=not has_eval_setting)
        # A dataset's own evaluation split is used unless the settings give another. No source is left without files.
        if key == "eval":
            files = [file for file in files if file.split == EVAL] or files
        elif has_eval_setting:
            files = [file for file in files if file.split != EVAL] or files
        _warn_of_unfinished_results(files)
        own_settings = entry.model_dump_json(exclude={"path", "weight", "name"})
        if own_settings not in options_by_settings:
            options_by_settings[own_settings] = source_options(data.for_source(entry), config)
        options = options_by_settings[own_settings]
        all_files += [
            replace(
                file,
                entry=entry_index,
                options=options,
                encoding=options.data.encoding,
                began_in_format_1=config.began_in_format_1,
            )
            for file in files
        ]
    return all_files


def _warn_of_unfinished_results(files: list[SourceFile]) -> None:
    for file in files:
        if file.is_local and file.format == "json" and os.path.exists(f"{file.url}.progress"):
            logger.warning(f"{file.name} is incomplete. To finish it, run the command that was writing it again.")


def first_local_record(path: str) -> dict[str, Any]:
    """Return the fields of a source's first record. There are none if the source is remote, or cannot be read."""
    if is_remote(path):
        return {}
    with suppress(UserError, BadRecord), closing(read_records(list_source(path, "train", "never").files)) as records:
        for record in islice(records, 1):
            content = parse_json(record.data) if isinstance(record.data, str) else record.data
            if isinstance(content, dict):
                return content
    return {}


def source_options(data: DataSettings, config: Config) -> SourceOptions:
    """Prepare the reading of a source whose settings are `data`. This imports the source's transform."""
    transform = Transform(data.transform) if data.transform else None
    task = config.get_task()
    task_fields = {column.name: data.columns.get(column.name, column.name) for column in task.columns}
    columns = Columns(
        data.columns | task_fields,
        data.ignore_fields,
        needs_all=transform is not None or task.keeps_records,
        began_in_format_1=config.began_in_format_1,
    )
    return SourceOptions(data, columns, transform)


def hold_out_evaluated_files(train_files: list[SourceFile], eval_files: list[SourceFile]) -> list[SourceFile]:
    """Mark the training files that data.eval names too, so that only their records marked `train` are trained on."""
    evaluated = {_canonical_location(file) for file in eval_files}
    shared_files = [file for file in train_files if _canonical_location(file) in evaluated]
    if shared_files:
        logger.info(
            f"These files are also in data.eval, so they are left out of data.train: {format_file_names(shared_files)}."
        )
    return [replace(file, split=EVAL) if _canonical_location(file) in evaluated else file for file in train_files]


def are_same_files(train_files: list[SourceFile], eval_files: list[SourceFile]) -> bool:
    """Whether both lists lead to the same files, by whichever paths and in whichever order."""
    return set(map(_canonical_location, train_files)) == set(map(_canonical_location, eval_files))


def _list_source(source: Source, key: str, config: Config, pretrained: Pretrained, listings: Listings) -> Listing:
    name = source.path
    if name.startswith("mock:"):
        return Listing([mock_file(name, config, pretrained, key)], searched=False)
    listing = listings.list_source(
        name, key, _as_documents(source, config), for_token_cache=_uses_token_cache(config, key)
    )
    if config.data.for_source(source).documents == "repository":  # A repository's test/ folder is a part of it.
        return listing._replace(searched=False)
    if config.began_in_format_1 and listing.searched:
        return listing._replace(files=[file for file in listing.files if not was_skipped_in_format_1(file.name, name)])
    return listing


def _as_documents(source: Source, config: Config) -> AsDocuments:
    if config.data.for_source(source).documents != "auto":
        return "always"
    return "unless it holds records" if config.get_task().record_formats == "documents" else "never"


def _uses_token_cache(config: Config, key: str) -> bool:
    """Whether a setting's files are tokenized into the cache. Evaluation data is never streamed."""
    return key == "eval" or not config.data.streaming


def _output_folders(config: Config) -> OutputFolders:
    return OutputFolders(Path(config.output_dir), config.data.cache_root())


def _canonical_location(file: SourceFile) -> str:
    """Return a string that is the same for all the paths, links and signed URLs that lead to one file."""
    if file.format == "mock":
        return file.stamp
    location = os.path.realpath(file.url) if file.is_local else file.stable_url
    # Two transforms may take different records from one file. Any examples that both give are found later.
    return f"{location} {file.options.transform.digest}" if file.options.transform else location


def _is_in_sources(file: SourceFile, source_names: list[str]) -> bool:
    """Whether any of the sources covers the file. They are not listed: an evaluation may run where they are not."""
    locations = (name.rstrip("/") if "://" in name else os.path.abspath(name) for name in source_names)
    return any(file.url.startswith(f"{location}/") or fnmatchcase(file.url, location) for location in locations)
