"""Divides the files of a folder or a glob into training and evaluation data, as their names say."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.records import EVAL, SPLITS, TRAIN, UNMARKED
from ulysft.log import logger

_SPLIT_BY_WORD = {
    **SPLITS,
    **dict.fromkeys(("training", "trainset"), TRAIN),
    **dict.fromkeys(("valid", "val", "dev", "testing", "devtest", "holdout", "heldout"), EVAL),
    **dict.fromkeys(("testset", "testdata", "devset", "valset", "validset", "evalset"), EVAL),
}
# These words surround a split's name without changing its meaning, as in test_set_v2-00000-of-00004.
_FILLER_WORDS = {"set", "data", "dataset", "split", "part", "shard", "chunk", "of", "v", "text", "document"}
_EXTENSION = re.compile(r"\.\w+(\.(gz|gzip|zst|zstd|bz2|xz))?$", re.IGNORECASE)
_MANUAL_PAGE = re.compile(r"\.(md|rst)(\.\w+)?$", re.IGNORECASE)  # testing.md and dev/setup.rst are no splits.
_SHARD_HASH = re.compile(r"-[0-9a-f]{16}\b")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_HELD_OUT = re.compile(r"(h[oe]ld)[-_ ]out", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]+")
_MAX_NAMES_SHOWN = 5


class _Mention(NamedTuple):
    """A split's word in the name of a file, or of a folder above it."""

    split: int
    words_before: tuple[str, ...]
    words_after: tuple[str, ...]
    in_title: bool  # Whether the name has spaces, as "blood test results" has.

    @property
    def context(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.words_before, self.words_after


def files_named_for_evaluation(files: list[SourceFile]) -> set[SourceFile]:
    """Return the files that are named for an evaluation split.

    If all of them are, the result is empty, since the user must then have meant to train on them.
    """
    splits = _splits_from_mentions(_find_mentions(files))
    eval_files = {file for file, split in splits.items() if split == EVAL}
    return eval_files if len(eval_files) < len(files) else set()


def are_named_for_splits(files: list[SourceFile]) -> bool:
    """Whether most files are named for a split, and some for each. A repository's train.py and test/ are not splits."""
    mentions = _find_mentions(files).values()
    splits = {mention.split for file_mentions in mentions for mention in file_mentions}
    return splits == {TRAIN, EVAL} and 2 * sum(map(bool, mentions)) > len(files)


def select_for_training(
    files: list[SourceFile], setting: str, trained_urls: set[str], evaluates_held_out: bool
) -> list[SourceFile]:
    """Return the files of a source in data.train, with those that are named for evaluation marked as EVAL.

    `trained_urls` are the files that any source of data.train trains on. If such a file would be marked here, it is
    left to that source instead. `setting` and `evaluates_held_out` are for the messages.
    """
    mentions = _find_mentions(files)
    splits = _splits_from_mentions(mentions)
    eval_files = files_named_for_evaluation(files)

    held_out = [file for file in files if file in eval_files and file.url not in trained_urls]
    if held_out:
        use = "evaluated, and not trained on" if evaluates_held_out else "not trained on"
        _log_omission(
            f"{setting} holds files that are named for a test or validation split: {format_file_names(held_out)}. "
            f"They are {use}. To train on one of them, add its path to data.train.",
            splits,
        )
    unclear = [file for file in files if splits[file] == UNMARKED and mentions[file] and not file.is_document]
    if unclear:
        names = format_file_names(unclear)
        logger.info(f"{setting} also trains on {names}. If that is test data, move it into a subfolder called test/.")

    selected = []
    for file in files:
        if file not in eval_files:
            selected.append(file)
        elif file.url not in trained_urls:
            selected.append(replace(file, split=EVAL))
    return selected


def select_for_evaluation(
    files: list[SourceFile], setting: str, explicit_urls: set[str], is_training_data: Callable[[SourceFile], bool]
) -> list[SourceFile]:
    """Return the files of a source in data.eval, without those that are for training.

    `explicit_urls` are the files that data.eval also names by themselves, which need no message if they are left out
    here. `is_training_data` says whether data.train covers a file.
    """
    splits = _splits_from_mentions(_find_mentions(files))
    named_splits = set(splits.values())
    if named_splits >= {TRAIN, EVAL}:
        selected = [replace(file, split=EVAL) for file in files if splits[file] == EVAL]
    elif EVAL in named_splits:
        selected = [file for file in files if splits[file] == EVAL or not is_training_data(file)]
    else:  # Neither rule applies if it would leave no file.
        selected = [file for file in files if splits[file] != TRAIN] or files
        selected = [file for file in selected if not is_training_data(file)] or selected

    evaluated_urls = explicit_urls | {file.url for file in selected}
    omitted = [file for file in files if file.url not in evaluated_urls]
    if omitted:
        _log_omission(
            f"{setting} holds files that look like training data: {format_file_names(omitted)}. They are not "
            "evaluated. To evaluate one of them, add its path to data.eval.",
            splits,
        )
    return selected


def format_file_names(files: list[SourceFile]) -> str:
    """Name the first few files for a message, and count the others."""
    names = ", ".join(file.name for file in files[:_MAX_NAMES_SHOWN])
    hidden_count = len(files) - _MAX_NAMES_SHOWN
    return f"{names} and {hidden_count:,} more" if hidden_count > 0 else names


def _log_omission(message: str, splits: dict[SourceFile, int]) -> None:
    """Log that files are left out. It is a warning unless every file is named for a split, which shows intent."""
    if UNMARKED in splits.values():
        logger.warning(message)
    else:
        logger.info(message)


def _splits_from_mentions(mentions: dict[SourceFile, list[_Mention]]) -> dict[SourceFile, int]:
    """Return each file's split: the one that it has already, or else the one that its path clearly names."""
    contexts: dict[int, set] = {TRAIN: set(), EVAL: set()}
    every_file_mentions_split = True
    for file_mentions in mentions.values():
        for mention in file_mentions:
            contexts[mention.split].add(mention.context)
        if all(mention.in_title for mention in file_mentions):
            every_file_mentions_split = False
    is_organized_by_split = every_file_mentions_split and bool(contexts[TRAIN])
    paired_contexts = contexts[TRAIN] & contexts[EVAL]  # wiki.train.raw and wiki.test.raw are such a pair.

    def named_split(file: SourceFile) -> int:
        if not is_organized_by_split and _MANUAL_PAGE.search(file.name):
            return UNMARKED
        is_document = file.is_document
        # A name that is only a split comes first. `datasets` saves a lone test split as test/train-00000.parquet.
        bare_splits = {
            mention.split
            for mention in mentions[file]
            if not mention.words_before and not mention.words_after and not (is_document and mention.in_title)
        }
        if bare_splits:
            return EVAL if EVAL in bare_splits else TRAIN
        for mention in mentions[file]:
            # A word in the middle is not enough, as in unit_test_traces.jsonl. A document is named for its subject.
            is_prominent = not is_document and not (mention.words_before and mention.words_after)
            if is_organized_by_split or is_prominent or mention.context in paired_contexts:
                return mention.split
        return UNMARKED

    return {file: named_split(file) if file.split == UNMARKED else file.split for file in mentions}


def _find_mentions(files: list[SourceFile]) -> dict[SourceFile, list[_Mention]]:
    """Find the splits' words in each file's path, from the outermost folder to the file's own name."""
    paths = [_EXTENSION.sub("", file.name.partition("::")[0]).split("/") for file in files]
    # The folders above all of the files tell none from another, and may be called anything, such as /home/dev/test/.
    common_depth = 0
    for folder_names in zip(*(path[:-1] for path in paths), strict=False):
        if len(set(folder_names)) > 1:
            break
        common_depth += 1
    mentions: dict[SourceFile, list[_Mention]] = {}
    for file, path in zip(files, paths, strict=True):
        mentions[file] = []
        for name in path[common_depth:]:
            mentions[file] += _mentions_in_name(name)
    return mentions


def _mentions_in_name(name: str) -> list[_Mention]:
    text = _SHARD_HASH.sub("", name)
    text = _CAMEL_CASE_BOUNDARY.sub(" ", text)
    text = _HELD_OUT.sub(r"\1out", text)
    words = tuple(word for word in _WORD.findall(text.lower()) if word not in _FILLER_WORDS)
    return [
        _Mention(_SPLIT_BY_WORD[word], words[:index], words[index + 1 :], in_title=" " in name)
        for index, word in enumerate(words)
        if word in _SPLIT_BY_WORD
    ]
