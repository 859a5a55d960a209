"""Which of the files that a folder or a glob holds are for training, and which for evaluation, as their names say."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.records import EVAL, SPLITS, TRAIN, UNMARKED
from ulysft.log import logger

_WORDS = {
    **SPLITS,
    **dict.fromkeys(("training", "trainset"), TRAIN),
    **dict.fromkeys(("valid", "val", "dev", "testing", "devtest", "holdout", "heldout"), EVAL),
    **dict.fromkeys(("testset", "testdata", "devset", "valset", "validset", "evalset"), EVAL),
}
# What a split's name is padded with, as in my_test_set_v2-00000-of-00004.
_PADDING = {"set", "data", "dataset", "split", "part", "shard", "chunk", "of", "v", "text", "document"}
_ENDING = re.compile(r"\.\w+(\.(gz|gzip|zst|zstd|bz2|xz))?$", re.I)
_MANUAL_PAGE = re.compile(r"\.(md|rst)(\.\w+)?$", re.I)  # testing.md and dev/setup.rst are no splits
_HASH = re.compile(r"-[0-9a-f]{16}\b")


class _Mention(NamedTuple):
    """A split's word in the name of a file, or of a folder above it."""

    side: int
    before: tuple[str, ...]
    after: tuple[str, ...]
    in_title: bool  # the name has spaces, as "blood test results" has


def held_out(files: list[SourceFile]) -> set[SourceFile]:
    """Those that are named for a test split; none if all are, since nothing else can have been meant."""
    held = {file for file, side in _sides(files, _mentions(files)).items() if side == EVAL}
    return held if len(held) < len(files) else set()


def for_training(files: list[SourceFile], setting: str, wanted: set[str], evaluates: bool) -> list[SourceFile]:
    """The files, with those of a test split marked. `wanted` are the URLs that any part of data.train trains on."""
    mentions, held = _mentions(files), held_out(files)
    sides = _sides(files, mentions)
    if unwanted := [file for file in files if file in held and file.url not in wanted]:
        say = logger.info if all(sides.values()) else logger.warning
        say(
            f"{setting} holds files that are named for a test or validation split: {listed(unwanted)}. They are "
            f"{'evaluated, and ' if evaluates else ''}not trained on. To train on one, list it in data.train too."
        )
    if doubtful := [file for file in files if not sides[file] and mentions[file] and file.format != "text"]:
        logger.info(f"{setting} trains on {listed(doubtful)} too. If that is test data, move it to a folder test/.")
    kept = (file for file in files if not (file in held and file.url in wanted))
    return [replace(file, split=EVAL) if file in held else file for file in kept]


def for_evaluation(
    files: list[SourceFile], setting: str, wanted: set[str], in_train: Callable[[SourceFile], bool]
) -> list[SourceFile]:
    """The files, less those that are for training.

    `wanted` are the URLs that data.eval also gives by themselves. `in_train` says whether data.train takes in a file.
    """
    sides = _sides(files, _mentions(files))
    found = set(sides.values())
    if found >= {TRAIN, EVAL}:
        kept = [replace(file, split=EVAL) for file in files if sides[file] == EVAL]
    elif EVAL in found:
        kept = [file for file in files if sides[file] == EVAL or not in_train(file)]
    else:
        kept = [file for file in files if sides[file] != TRAIN] or files
        kept = [file for file in kept if not in_train(file)] or kept
    urls = wanted | {file.url for file in kept}
    if left := [file for file in files if file.url not in urls]:
        say = logger.info if all(sides.values()) else logger.warning
        say(
            f"{setting} holds files that are taken for training data: {listed(left)}. They are not evaluated. "
            "To evaluate one, list it in data.eval too."
        )
    return kept


def _sides(files: list[SourceFile], mentions: dict[SourceFile, list[_Mention]]) -> dict[SourceFile, int]:
    every = [one for some in mentions.values() for one in some]
    trained, held = ({(one.before, one.after) for one in every if one.side == side} for side in (TRAIN, EVAL))
    twins = trained & held  # as wiki.train.raw and wiki.test.raw are
    all_named = bool(trained) and all(any(not one.in_title for one in some) for some in mentions.values())

    def side_of(file: SourceFile) -> int:
        is_document, some = file.format == "text", mentions[file]
        if not all_named and _MANUAL_PAGE.search(file.name):
            return UNMARKED
        # A whole name comes first: test/train-00000.parquet is how `datasets` saves a test split by itself.
        if whole := {one.side for one in some if not (one.before or one.after or (is_document and one.in_title))}:
            return EVAL if EVAL in whole else TRAIN
        for one in some:
            # Not unit_test_traces.jsonl, and not a document, which is named for its subject.
            at_an_end = not (is_document or (one.before and one.after))
            if all_named or at_an_end or (one.before, one.after) in twins:
                return one.side
        return UNMARKED

    return {file: file.split or side_of(file) for file in files}


def _mentions(files: list[SourceFile]) -> dict[SourceFile, list[_Mention]]:
    paths = [_ENDING.sub("", file.name.partition("::")[0]).split("/") for file in files]
    # The folders above all files tell none from another, and may be called anything: /home/dev/test/.
    shared = len([*takewhile(lambda names: len(set(names)) == 1, zip(*(path[:-1] for path in paths), strict=False))])
    each = zip(files, paths, strict=True)
    return {file: [one for name in path[shared:] for one in _mentions_in(name)] for file, path in each}


def _mentions_in(name: str) -> list[_Mention]:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _HASH.sub("", name))
    parted = re.sub(r"(?i)(h[oe]ld)[-_ ]out", r"\1out", parted)
    words = tuple(word for word in re.findall(r"[^\W\d_]+", parted.lower()) if word not in _PADDING)
    places = (at for at, word in enumerate(words) if word in _WORDS)
    return [_Mention(_WORDS[words[at]], words[:at], words[at + 1 :], " " in name) for at in places]


def listed(files: list[SourceFile]) -> str:
    return ", ".join(file.name for file in files[:5]) + (f" and {len(files) - 5:,} more" if len(files) > 5 else "")
