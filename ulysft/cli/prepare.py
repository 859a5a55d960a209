"""Tokenize the data of a run, and save it in the token cache.

A run builds the token cache by itself when it is missing. Use this command to build it ahead of time, so that no GPU
waits for the tokenizer. The command needs no GPU, and uses every CPU core. It prints each record that was left out and
the reason, a summary of the data, and the folder of the token cache.

    ulysft prepare --config run.yaml
"""

import argparse
import json
from collections.abc import Iterator

from ulysft.cli.common import options, paths
from ulysft.data import report
from ulysft.data.cache.token_cache import describe_drop_reason
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    config = options.read_settings(args)
    if config.data.streaming and not config.data.eval:
        raise UserError(
            "There is nothing to prepare, because a run with data.streaming=true uses no token cache.",
            "Set data.streaming=false to build one, or run `ulysft train` directly.",
        )
    paths.check_model(config)
    paths.check_data(config)
    eval_only = bool(config.data.eval) and not config.data.train
    corpus = open_corpus(config, progress=True, eval_only=eval_only)
    statistics = report.corpus_statistics(corpus)
    cache_folders = [str(prepared.folder) for prepared in corpus.prepared]
    report.log_reading_warnings(corpus)
    if args.json:
        result = statistics | {"drops": list(_dropped_records(corpus)), "stores": cache_folders}
        print(json.dumps(result), file=args.stdout)
        return
    for drop in _dropped_records(corpus):
        print(f"{drop['source']}: left out ({describe_drop_reason(drop['reason'])}): {drop['message']}")
    summary = [
        *report.describe_data(corpus, drops_are_listed=True),
        *(f"Token cache: {folder}" for folder in cache_folders),
    ]
    print(*report.align_labels(summary), "", *report.draw_histogram(statistics, config.get_task()), sep="\n")


def _dropped_records(corpus: Corpus) -> Iterator[dict[str, str]]:
    """Yield the place of each record that was left out, and why, as `--json` lists them."""
    for prepared in corpus.prepared:
        for drop in prepared.drops():
            source = prepared.cache.files[drop.file].record_location(drop.line)
            yield {"source": source, "reason": drop.reason, "message": drop.message}
