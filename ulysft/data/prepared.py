"""One source, tokenized into the cache and planned into rows. Planning has its own key: it needs no second pass."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from ulysft.config import Config
from ulysft.data.cache.checked_array import SUMS, CheckedArray, mapped, write_sums
from ulysft.data.cache.encoder import Encoder, batched
from ulysft.data.cache.folders import built, key_of, repair
from ulysft.data.cache.parallel import map_in_order
from ulysft.data.cache.token_cache import ALSO_EVALUATED, EXAMPLE, LINK, TURN, Drop, TokenCache, Tree, content_of
from ulysft.data.cache.tree import write_tree
from ulysft.data.cache.unchecked import seems_whole
from ulysft.data.cache.usage import hold
from ulysft.data.packing import sharing
from ulysft.data.packing.rows import PIECE, Rows
from ulysft.data.row_plan import UNUSED, RowPlan, copies_of_evaluation, plan_rows
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import Record
from ulysft.data.splitting import format_1_split
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.redaction import public_url

EXAMPLE_SETTINGS = ("columns", "marker", "prompt_marker", "bad_records", "share_context")
# Raise it when the same file gives other examples. A store of an earlier reading is then made again, beside the old.
READING = 3
ROW_SETTINGS = ("seq_len", "packing", "shuffle", "overlong", "stride", "eval_fraction")
_ARRAYS = ("tokens.bin", "labels.bin")


@dataclass(frozen=True)
class Prepared:
    store: TokenCache
    layout: RowPlan
    meta: dict[str, Any]
    folder: Path
    copies: np.ndarray  # whether each example is left out because the evaluation data has it too

    def drops(self) -> Iterator[Drop]:
        with (self.folder / "drops.jsonl").open() as lines:
            yield from (Drop(*json.loads(line)) for line in lines)
        yield from self.store.too_long(self._too_long)
        yield from self.store.also_evaluated(self.copies)

    def drop_counts(self) -> Counter[str]:
        unused = {"too long": int(self._too_long.sum()), ALSO_EVALUATED[0]: int(self.copies.sum())}
        return Counter(self.meta["drops"]) + Counter(unused)

    @property
    def _too_long(self) -> np.ndarray:
        return (self.layout.sides == UNUSED) & ~self.copies


def prepare(
    encoder: Encoder,
    config: Config,
    pretrained: Pretrained,
    side: int,
    *,
    progress: bool,
    avoids_leaks: bool = False,
    evaluation: TokenCache | None = None,
) -> Prepared:
    """With `avoids_leaks`, copies of evaluation examples are left out: this source's own, and those in `evaluation`."""
    data = config.data
    settings = [config.task, encoder.only, *(getattr(data, name) for name in EXAMPLE_SETTINGS)]
    if any(file.format not in ("mock", "megatron") for file in encoder.files):  # those have no fields to misread
        settings += [READING, data.turns, sorted(encoder.shapes.columns.ignored)]
    if config.began_in_format_1:
        settings.append("format 1")
    lengths = [pretrained.max_positions, *([pretrained.rope_switch] if pretrained.rope_switch else [])]
    key = key_of(
        [file.identity() for file in encoder.files],
        encoder.vocabulary.identity(),
        settings,
        encoder.trims and [data.seq_len, *lengths],
    )
    folder = data.cache_root() / key
    meta = built(folder, build := partial(_write_store, encoder=encoder, progress=progress))
    if "checksums" not in meta and not seems_whole(_open_store(folder, encoder), meta["content"]):
        meta = built(folder, build, damaged=meta)
    for number, warning in meta.get("warnings", ()):  # they are as true of a store that an earlier command made
        encoder.files[number].warn(warning)
    hold(folder, store := _open_store(folder, encoder))
    if f"tokens{SUMS}" in meta["sizes"]:  # release 0.1.0 wrote none
        store.tokens, store.labels = (CheckedArray(folder / name, partial(repair, meta, build)) for name in _ARRAYS)

    copies = np.zeros(len(store.table), bool)
    if avoids_leaks:
        copies = copies_of_evaluation(store, evaluation, config)

    def write_rows(new: Path) -> dict[str, Any]:
        layout = plan_rows(store, config, pretrained, side, excluded=copies, vocabulary=encoder.vocabulary)
        layout.sides.tofile(new / "sides.bin")
        for name, rows in (("train", layout.train), ("eval", layout.eval)):
            rows.pieces.tofile(new / f"{name}-pieces.bin")
            rows.starts.astype("<i8").tofile(new / f"{name}-rows.bin")
        if layout.train.owners is not None:
            layout.train.owners.astype("<i8").tofile(new / "owners.bin")
        return {"seq_len": layout.seq_len}

    once = ["once"] * (data.repeated_turns == "once")  # left out otherwise, so that earlier plans are still found
    entries = [[file.entry for file in encoder.files]] * bool(data.weights)
    excluded = [xxhash.xxh3_64_hexdigest(copies.tobytes())] if copies.any() else []
    row_settings = [getattr(data, name) for name in ROW_SETTINGS]
    plan = folder / f"rows-{key_of(side, *lengths, row_settings, *once, *entries, *excluded)}"
    seq_len = built(plan, write_rows)["seq_len"]
    train, held_out = (
        Rows(mapped(plan / f"{name}-pieces.bin", PIECE), mapped(plan / f"{name}-rows.bin", "<i8"))
        for name in ("train", "eval")
    )
    train = train._replace(owners=mapped(plan / "owners.bin", "<i8") if once else None)
    return Prepared(store, RowPlan(seq_len, mapped(plan / "sides.bin", "u1"), train, held_out), meta, folder, copies)


def batch_size(batch: list[Record]) -> int:
    return sum(record.size for record in batch)


def _open_store(folder: Path, encoder: Encoder, *, writable: bool = False) -> TokenCache:
    table = mapped(folder / "examples.bin", EXAMPLE, writable=writable)
    tokens, labels = (mapped(folder / name, "<i4") for name in _ARRAYS)
    vocabulary = encoder.vocabulary
    store = TokenCache(
        table, tokens, labels, encoder.files, encoder.shapes.columns, vocabulary.bos_id, vocabulary.eos_id
    )
    if encoder.makes_tree and not writable:
        store.tree = Tree(mapped(folder / "links.bin", LINK), mapped(folder / "turns.bin", TURN))
    return store


def _write_store(folder: Path, encoder: Encoder, progress: bool) -> dict[str, Any]:
    meta = _tokenize(folder, encoder, progress)
    store, shares = _open_store(folder, encoder, writable=True), encoder.data.share_context
    groups = sharing.find_groups(store, every_record=bool(shares))
    if encoder.began_in_format_1:
        format_1_split.mark_documents(store.table, groups)
    meta |= could_save(store, groups, encoder)
    if encoder.makes_tree:
        with (folder / "tokens.new").open("wb") as tokens, (folder / "labels.new").open("wb") as labels:
            tree = write_tree(store, tokens, labels)
        if encoder.began_in_format_1:
            format_1_split.mark_documents(store.table, format_1_split.groups_without_prompts(store.table, tree.links))
        tree.links.tofile(folder / "links.bin")
        tree.turns.tofile(folder / "turns.bin")
    elif shares and groups:
        sharing.join_groups(store.table, groups)
        with (folder / "tokens.new").open("wb") as out:
            sharing.write_once(store, out)
    del store  # NFS keeps a replaced file under another name for as long as it is mapped
    for new in list(folder.glob("*.new")):
        new.replace(new.with_suffix(".bin"))
    for name in _ARRAYS:
        write_sums(folder / name)
    return meta


def could_save(store: TokenCache, groups: list[sharing.Group], encoder: Encoder) -> dict[str, int]:
    """The tokens that `true` would save beyond a record's own trunk, and `tree` against each example alone."""
    idle = encoder.makes_tree or encoder.task.cuts_documents
    return {
        "could_save": 0 if encoder.data.share_context else sum(group.saving for group in groups),
        "tree_saving": 0 if idle else sharing.tree_saving(store),
    }


def _tokenize(folder: Path, encoder: Encoder, progress: bool) -> dict[str, Any]:
    files, content = encoder.files, xxhash.xxh3_128()
    drops, unused, notes = Counter[str](), Counter[str](), Counter[str]()
    stops: set[int] = set()
    first_drop, tokenized = None, False
    sizes = [file.size for file in files]
    total = sum(sizes) if all(file.is_text and not file.compressed for file in files) else None
    with ExitStack() as stack:
        table, tokens, labels, dropped = (
            stack.enter_context((folder / name).open("wb"))
            for name in ("examples.bin", "tokens.bin", "labels.bin", "drops.jsonl")
        )
        bar = tqdm(
            desc="Tokenizing", total=total, unit="B", unit_scale=True, disable=not progress, delay=1, leave=False
        )
        stack.enter_context(bar)
        chunks = map_in_order(encoder, batched(read_records(files, encoder.shapes.columns)), batch_size)
        for batch, chunk in stack.enter_context(closing(chunks)):
            table.write(
                chunk.placed(table.tell() // EXAMPLE.itemsize, tokens.tell() // 4, labels.tell() // 4).tobytes()
            )
            tokens.write(chunk.tokens.data)
            labels.write(chunk.labels.data)
            dropped.writelines(json.dumps(drop).encode() + b"\n" for drop in chunk.drops)
            content.update(content_of(chunk.table))
            drops.update(drop.reason for drop in chunk.drops)
            unused.update(chunk.unused)
            notes.update(chunk.notes)
            stops |= chunk.stops
            tokenized |= chunk.tokenized
            first_drop = first_drop or next(iter(chunk.drops), None)
            bar.update(batch_size(batch))
        if not table.tell():
            raise no_examples(encoder, drops, first_drop)
    return {
        "files": [public_url(file.url) for file in files],
        "content": content.hexdigest(),
        "tokenizer": encoder.vocabulary.digest() if tokenized else None,
        "stops": sorted(stops),
        "drops": dict(drops),
        "unused": dict(unused),
        "notes": dict(+notes),
        "warnings": [[number, warning] for number, file in enumerate(files) for warning in file.warnings],
    }


def no_examples(encoder: Encoder, drops: Counter[str], first: Drop | None) -> UserError:
    files = encoder.files
    name = files[0].name + (f" and {len(files) - 1:,} more files" if len(files) > 1 else "")
    if first is None:
        return UserError(f"There are no records in {name}.", "Give a file that has some.")
    return UserError(
        f"All {drops.total():,} records of {name} were left out. The first is {files[first.file].place(first.line)}, "
        f"{first.reason}: {first.message}"
    )
