"""Turns the arguments of `datasets.load_dataset`, which both trainers take, into our sources of data."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from ulysft.recipes.translation import RecipeSection, Translation
from ulysft.redaction import public_url

Source = dict[str, Any]  # An entry of `data.train` or `data.eval`, in the form of a mapping.
DataFiles = str | list[str] | dict[str, str | list[str]]

# As a dataset's path, these names only choose the reader for `data_files`.
_READER_NAMES = ("json", "csv", "parquet", "arrow", "text")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_OR_GLOB = re.compile(r".*(\.(jsonl?|ndjson|parquet|arrow|csv|tsv|txt)(\.\w+)?|\*.*)", re.IGNORECASE)
_TEXT_FILE = re.compile(r".*\.txt(\.\w+)?", re.IGNORECASE)
_SLICED_SPLIT = re.compile(r"(?P<split>[^\[]+)\[(?P<slice>.*)\].*", re.DOTALL)
_PERCENT_SLICE = re.compile(r"(?:(?P<start>-?\d+)%|0)?:(?:(?P<stop>-?\d+)%)?")


@dataclass
class Dataset:
    """Where one dataset of the recipe is, and how its records are read."""

    section: RecipeSection
    path: str
    split: str  # This is in the syntax of `datasets`, which has slices and sums, as in `train[:10%]+extra`.
    split_key: str = "split"  # The key of `section` that gives the split.
    subset: str | None = None
    revision: str | None = None
    data_files: DataFiles | None = None
    data_dir: str | None = None
    settings: Source = field(default_factory=dict)  # The source's own settings, such as `columns`.

    def to_sources(self, *, for_training: bool) -> list[Source]:
        """Return a source for each split or file of the dataset."""
        sources = []
        for part in self.split.split("+"):
            split, weight = self._parse_split(part.strip(), for_training=for_training)
            for path in self._paths(split):
                if _TEXT_FILE.fullmatch(path):
                    self.section.translation.note_difference(
                        "A text file is one document, and not a record for each line. To keep the lines apart, convert "
                        "the file to JSONL."
                    )
                if weight != 1:
                    self._refuse_second_slice(path)
                source = {"path": without_secrets(path, self.section.translation), **self.settings}
                sources.append(source if weight == 1 else source | {"weight": weight})
        return sources

    def _refuse_second_slice(self, path: str) -> None:
        sliced_paths = self.section.translation.sliced_paths
        if path in sliced_paths:
            reason = "The recipe takes two slices of one split. Each would become a random sample, and those overlap."
            self.section.refuse(self.split_key, reason, "Save each slice to a file, and use those files.")
        sliced_paths.add(path)

    def _paths(self, split: str) -> list[str]:
        is_on_hub = _HUB_ID.fullmatch(self.path) and not _FILE_OR_GLOB.fullmatch(self.path)
        is_on_hub = is_on_hub and not os.path.exists(self.path)
        if self.data_files or self.data_dir:
            folder = "" if self.path in _READER_NAMES else self.path
            if is_on_hub:
                revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
                folder = f"hf://datasets/{self.path}{revision}"
            folder = posixpath.join(folder, self.data_dir or "")
            files = self._files_of_split(split)
            return [file if "://" in file else posixpath.join(folder, file) for file in files] or [folder]

        if "://" in self.path or _FILE_OR_GLOB.fullmatch(self.path):
            return [self.path]
        if not is_on_hub and split == "train" and not self.subset:
            return [self.path]
        # The split is always named, or ulysft would evaluate on a `test` split that the recipe does not use.
        revision = f"@{self.revision}" if is_on_hub and self.revision else ""
        return [f"{self.path}{revision}:{self.subset or ''}:{split}"]

    def _files_of_split(self, split: str) -> list[str]:
        files = self.data_files or []
        if isinstance(files, dict):
            if split not in files:
                self.section.refuse("data_files", f"It has no files for the split {split}.", "Add them, or set split.")
            files = files.get(split, [])
        return [files] if isinstance(files, str) else files

    def _parse_split(self, text: str, *, for_training: bool) -> tuple[str, float]:
        """Return the name of a split, and the weight that stands for its slice."""
        sliced = _SLICED_SPLIT.fullmatch(text)
        if not sliced:
            return text, 1
        translation = self.section.translation
        fraction = _fraction_of_slice(sliced["slice"])
        if fraction == 1:
            return sliced["split"], 1
        if not fraction or not for_training or translation.settings.get("data.streaming"):
            reason = "ulysft cannot read a slice of a split, so it would read the entire split."
            fix = "Save the slice to a file, and use that file."
            if not for_training:
                fix = "Save the slice to a file, or remove this dataset and hold out a fraction of the training data."
            self.section.refuse(self.split_key, reason, fix)
            return sliced["split"], 1

        approximation = (
            f"The slice {text} becomes a weight of {fraction:g}, which takes that share of the split at random"
        )
        if "train.max_steps" in translation.settings or translation.settings.get("train.epochs", 1) > 1:
            reason = f"{approximation}, so each epoch would train on different records."
            self.section.refuse(self.split_key, reason, "Save the slice to a file, and use that file.")
        else:
            translation.note_difference(f"{approximation}.")
        return sliced["split"], fraction


def _fraction_of_slice(text: str) -> float | None:
    """Return the fraction that a slice such as `:20%` selects, or None if the slice counts records."""
    match = _PERCENT_SLICE.fullmatch(text.replace(" ", ""))
    if not match:
        return None
    percents = range(100)[int(match["start"] or 0) : int(match["stop"] or 100)]
    return len(percents) / 100


def without_secrets(path: str, translation: Translation) -> str:
    """Return a path or URL without its password and its query, and tell the user if it had either."""
    public_path = public_url(path)
    if public_path != path:
        translation.note_difference(
            f"The credentials and the query of {public_path} are not copied, because they may be secret. If the server "
            "needs them, pass the full URL on the command line."
        )
    return public_path


def set_sources(translation: Translation, train: list[Source], evaluation: list[Source]) -> None:
    """Set `data.train` and `data.eval`. A setting that all sources share goes into the `data` section instead."""
    sources = [*train, *evaluation]
    for name in ("columns", "transform", "marker"):
        if sources and all(name in source and source[name] == sources[0][name] for source in sources):
            translation.settings[f"data.{name}"] = sources[0][name]
            for source in sources:
                del source[name]
    for setting, mappings in (("data.train", train), ("data.eval", evaluation)):
        entries = [source if len(source) > 1 else source["path"] for source in mappings]
        if entries:
            is_one_path = len(entries) == 1 and isinstance(entries[0], str)
            translation.settings[setting] = entries[0] if is_one_path else entries


def translate_holdout(recipe: RecipeSection, name: str) -> None:
    """Translate the key that says how much of the training data is held out for evaluation."""
    size = recipe.get(name, float, 0)
    if size >= 1:
        fix = "Write the fraction of the records instead, such as 0.05."
        recipe.refuse(name, "ulysft holds out a fraction of the data, and not a number of records.", fix)
    elif size:
        recipe.translate(name, "data.eval_fraction", size)
        recipe.translation.note_difference(
            "Other records are held out for evaluation, because ulysft keeps those about one document together."
        )
    else:
        recipe.leave_out(name, "Nothing is held out by default.")


def translate_length_limit(recipe: RecipeSection, name: str, default: int) -> None:
    """Translate the key that limits the tokens of an example."""
    translation = recipe.translation
    recipe.copy(name, "data.seq_len", int, default=default)
    if translation.trains_on_pairs and "data.seq_len" in translation.settings:
        translation.settings["data.seq_len"] *= 2
        translation.note_difference(
            f"data.seq_len is twice {name}, because a row holds the prompt and both answers. Every pair that fits "
            f"{translation.trainer}'s limit is therefore kept, and so are some longer ones."
        )


def refuse_overlong_examples(translation: Translation) -> None:
    """Have the run stop at an example that the other trainer would cut, since ulysft cannot cut it in the same way."""
    translation.settings["data.overlong"] = "error"
    translation.note_difference(
        f"{translation.trainer} cuts an example that is too long, but ulysft never cuts an answer. If there is such an "
        "example, the run stops before training. You can then raise data.seq_len, or set data.overlong=drop."
    )
