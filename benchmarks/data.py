"""How fast the data is prepared: against the bare tokenizer and `datasets.map`, at ten times the size, and planning.

    python benchmarks/data.py

Exits with status 1 if a target is missed. Imports and loading the tokenizer are outside the timings.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import psutil

from ulysft import load_config
from ulysft.batch import IGNORE
from ulysft.data.cache.encoder import Encoder
from ulysft.data.cache.token_cache import EXAMPLE
from ulysft.data.packing.rows import Grouping, plan_examples
from ulysft.data.prepared import prepare
from ulysft.data.sources.find import find_files
from ulysft.data.sources.records import TRAIN
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.tokenizer import load_tokenizer
from ulysft.runtime.host import usable_cores

MARKER = "### Answer:"
CHARACTERS = {"long": 20_000, "short": 500}  # in a record, on average


def write_data(path: Path, kind: str, megabytes: float) -> list[str]:
    """Passages of Python's own documentation, each with a short answer."""
    prose, rng, texts = " ".join(" ".join(topics.values()).split()), random.Random(0), []
    for number in range(int(megabytes * 1e6 / CHARACTERS[kind])):
        length = int(CHARACTERS[kind] * rng.uniform(0.8, 1.2))
        start = rng.randrange(len(prose) - length)
        texts.append(f"{number} {prose[start : start + length]}\n{MARKER} passage {start}")
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def preparer(model: str, path: Path) -> Callable[[], None]:
    """The work of `ulysft prepare`, into an empty cache each time."""
    config = load_config(None, {"model.name": model, "data.train": str(path), "data.overlong": "drop"})
    pretrained = Pretrained.read(config.model)
    files, vocabulary = find_files(config, pretrained, "train"), Vocabulary(config.model, pretrained)

    def run() -> None:
        fresh = config.with_(data={"cache_dir": tempfile.mkdtemp(dir=path.parent)})
        prepare(Encoder(fresh, vocabulary, pretrained, files), fresh, pretrained, TRAIN, progress=False)

    return run


def with_datasets(tokenizer: Any, path: Path, batch_size: int, processes: int | None) -> None:
    """The same ids and labels, as a careful user of `datasets` would make them."""
    import datasets

    def label(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        found = tokenizer([text + tokenizer.eos_token for text in batch["text"]], return_attention_mask=False)
        labels = []
        for row, (text, ids) in enumerate(zip(batch["text"], found["input_ids"], strict=True)):
            first = found.char_to_token(row, text.rindex(MARKER) + len(MARKER) + 1)
            labels.append([IGNORE] * first + ids[first:])
        return {"input_ids": found["input_ids"], "labels": labels}

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_json(str(path), cache_dir=tempfile.mkdtemp(dir=path.parent))
    rows.map(label, batched=True, batch_size=batch_size, num_proc=processes, remove_columns="text", new_fingerprint="x")


def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def speeds(model: str, folder: Path, kind: str, megabytes: float, rounds: int) -> dict[str, float]:
    """Megabytes a second. The arms take turns, so that a drift of the machine's speed meets them all."""
    path = folder / f"{kind}.jsonl"
    texts, tokenizer = write_data(path, kind, megabytes), load_tokenizer(load_config(None, {"model.name": model}).model)
    size = 500_000 // CHARACTERS[kind]

    def bare() -> None:
        for start in range(0, len(texts), size):
            tokenizer(texts[start : start + size], return_attention_mask=False)

    arms = {
        "prepare": preparer(model, path),
        "tokenizer": bare,
        "map": lambda: with_datasets(tokenizer, path, size, None),
        "map in processes": lambda: with_datasets(tokenizer, path, size, len(usable_cores())),
    }
    seconds = [[timed(arm) for arm in arms.values()] for _ in range(rounds)]
    return {name: megabytes / statistics.median(one[at] for one in seconds) for at, name in enumerate(arms)}


def _prepare_and_tell(model: str, path: Path, pipe: Any) -> None:
    run = preparer(model, path)
    pipe.send(None)
    pipe.send(timed(run))


def scaled(model: str, folder: Path, megabytes: float) -> tuple[float, float, float]:
    """Seconds, and peak MiB of a fresh process and of its largest worker. Pages of mapped files do not count."""
    write_data(path := folder / "scaled.jsonl", "long", megabytes)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_prepare_and_tell, args=(model, path, theirs))
    child.start()
    theirs.close()
    ours.recv()
    main, peaks = psutil.Process(child.pid), [0, 0]
    while not ours.poll(0.05):
        with suppress(psutil.NoSuchProcess):
            for process in (main, *main.children()):
                memory, at = process.memory_info(), int(process is not main)
                peaks[at] = max(peaks[at], memory.rss - memory.shared)
    seconds = ours.recv()
    child.join()
    return seconds, peaks[0] / 2**20, peaks[1] / 2**20


def planning(count: int = 10**6, seq_len: int = 2048) -> tuple[float, float]:
    """Seconds, and how full the rows are."""
    table = np.zeros(count, EXAMPLE)
    table["length"] = np.random.RandomState(0).lognormal(5, 0.7, count).clip(8, seq_len)
    table["group"], table["targets"] = np.arange(count), 1
    began = time.perf_counter()
    rows = plan_examples(table, np.arange(count), Grouping(), seq_len, packing=True, mix=True)
    return time.perf_counter() - began, table["length"].sum() / (rows.size * seq_len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=8, help="of text in each timing")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    missed = []

    def check(name: str, figure: str, target: str, holds: bool) -> None:
        print(f"{name:48} {figure:>8}   target {target}{'' if holds else '   MISSED'}", flush=True)
        missed.extend([] if holds else [name])

    print(f"{len(usable_cores())} cores, {args.model}, {args.megabytes:g} MB, median of {args.rounds}")
    with tempfile.TemporaryDirectory() as name:
        for kind in CHARACTERS:
            rates = speeds(args.model, Path(name), kind, args.megabytes, args.rounds)
            print(f"{kind} records, MB/s: " + ", ".join(f"{arm} {rate:.2f}" for arm, rate in rates.items()))
            bare = rates["prepare"] / rates["tokenizer"]
            mapped = rates["prepare"] / max(rates["map"], rates["map in processes"])
            check("  prepare against the tokenizer", f"{bare:.2f}x", "0.8x or more", bare >= 0.8)
            check("  prepare against the faster datasets.map", f"{mapped:.2f}x", "1x or more", mapped >= 1)
        small, large = (scaled(args.model, Path(name), args.megabytes * times) for times in (1, 10))
    for times, (seconds, memory, worker) in ((1, small), (10, large)):
        print(f"{args.megabytes * times:g} MB: {seconds:.1f} s, peak {memory:.0f} MiB, largest worker {worker:.0f} MiB")
    slower, larger = large[0] / small[0], large[1] / small[1]
    check("  time for ten times the data", f"{slower:.1f}x", "11x or less", slower <= 11)
    check("  memory for ten times the data", f"{larger:.2f}x", "1.2x or less", larger <= 1.2)
    seconds, fill = planning()
    check("planning a million short examples", f"{seconds:.1f} s", "under 15 s", seconds < 15)
    check("  rows are full to", f"{fill:.2%}", "98% or more", fill >= 0.98)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
