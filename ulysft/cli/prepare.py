"""Tokenize a run's data into the store ahead of time. It needs no GPU, and uses every core."""

import argparse
import json

from ulysft.cli import options
from ulysft.data import report
from ulysft.data.corpus import open_corpus
from ulysft.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    config = options.read_settings(args)
    if config.data.streaming and not config.data.eval:
        raise UserError("With data.streaming=true a run uses no store.", "Set it to false, or train without preparing.")
    corpus = open_corpus(config, progress=True, eval_only=not config.data.train and bool(config.data.eval))
    figures, stores = report.figures(corpus), [str(one.folder) for one in corpus.prepared]
    drops = (
        {"source": one.store.files[drop.file].place(drop.line), "reason": drop.reason, "message": drop.message}
        for one in corpus.prepared
        for drop in one.drops()
    )
    report.warn_of_reading(corpus)
    if args.json:
        print(json.dumps(figures | {"drops": list(drops), "stores": stores}))
        return
    for drop in drops:
        print("{source}: left out, {reason}: {message}".format(**drop))
    print(*report.summary(corpus), *report.histogram(figures), *(f"Store: {folder}" for folder in stores), sep="\n")
