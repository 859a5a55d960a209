"""Tokenize a run's data into the store ahead of time. It needs no GPU, and uses every core."""

import argparse
import json
from collections.abc import Iterator

from ulysft.cli import options
from ulysft.data import report
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    config = options.read_settings(args)
    if config.data.streaming and not config.data.eval:
        raise UserError("With data.streaming=true a run uses no store.", "Set it to false, or train without preparing.")
    eval_only = bool(config.data.eval) and not config.data.train
    corpus = open_corpus(config, progress=True, eval_only=eval_only)
    statistics = report.corpus_statistics(corpus)
    cache_folders = [str(prepared.folder) for prepared in corpus.prepared]
    report.log_reading_warnings(corpus)
    if args.json:
        print(json.dumps(statistics | {"drops": list(_dropped_records(corpus)), "stores": cache_folders}))
        return
    for drop in _dropped_records(corpus):
        print(f"{drop['source']}: left out, {drop['reason']}: {drop['message']}")
    for line in [*report.describe_data(corpus), *report.draw_histogram(statistics)]:
        print(line)
    for folder in cache_folders:
        print(f"Store: {folder}")


def _dropped_records(corpus: Corpus) -> Iterator[dict[str, str]]:
    """Yield the place of each record that was left out, and why, as `--json` lists them."""
    for prepared in corpus.prepared:
        for drop in prepared.drops():
            source = prepared.cache.files[drop.file].record_location(drop.line)
            yield {"source": source, "reason": drop.reason, "message": drop.message}
