"""What the data holds, in figures and as text."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ulysft.batch import IGNORE
from ulysft.config import Config
from ulysft.data.cache.token_cache import TokenCache, describe_drops
from ulysft.data.chat.turns import LOST_THINKING, SPLIT
from ulysft.data.corpus import Corpus
from ulysft.data.formats.reading_notes import describe_reading
from ulysft.data.packing.rows import TRUNK
from ulysft.data.row_plan import RowPlan
from ulysft.data.sources.records import EVAL, TRAIN
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.log import logger
from ulysft.redaction import public_url
from ulysft.tasks import Task

# Sharing is worth a line of advice from this share of the tokens up.
WORTH_SHARING = 0.1
KEPT = 48  # tokens shown at each end of a long run
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def split_figures(store: TokenCache, layout: RowPlan, side: int) -> dict[str, Any]:
    table, kept = store.table, layout.sides == side
    rows = layout.train if side == TRAIN else layout.eval
    lengths, pieces = table["length"][kept], rows.pieces
    spans = (pieces["stop"] - pieces["start"]).astype(np.int64)
    tokens = int(spans.sum())
    shared = pieces["start"][pieces["kind"] > TRUNK].sum(dtype=np.int64) - spans[pieces["kind"] == TRUNK].sum()
    powers = np.bincount(np.ceil(np.log2(lengths)).astype(np.int64))
    return {
        "examples": len(lengths),
        "records": int(np.count_nonzero(table["part"][kept] == 0)),
        "rows": rows.size,
        "seq_len": layout.seq_len,
        "tokens": tokens,
        "supervised_tokens": int(pieces["targets"].sum(dtype=np.int64)),
        "saved_by_sharing": int(shared),
        "repeated_tokens": 0 if rows.owners is None else int(table["targets"][kept].sum() - pieces["targets"].sum()),
        "repeated_examples": 0 if rows.owners is None else len(lengths) - len(pieces),
        "fill": tokens / max(1, rows.size * layout.seq_len),
        "trimmed": int(np.count_nonzero(table["trimmed"][kept])),
        "shortest": int(lengths.min()),
        "median": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "histogram": [
            {"up_to": 2**power, "examples": int(powers[power])} for power in range(powers.nonzero()[0][0], len(powers))
        ],
    }


def figures(corpus: Corpus) -> dict[str, Any]:
    """For a stream, `train` describes its first window."""
    found: dict[str, Any] = {"train": None, "eval": None}
    if corpus.stream is not None:
        found["train"] = split_figures(corpus.stream.first.store, corpus.stream.first.layout, TRAIN)
    elif corpus.training is not None and corpus.training.layout.train.size:
        found["train"] = split_figures(corpus.training.store, corpus.training.layout, TRAIN)
    if corpus.evaluation is not None:
        found["eval"] = split_figures(corpus.evaluation.store, corpus.evaluation.layout, EVAL)
    drops = sum((one.drop_counts() for one in corpus.prepared), Counter[str]())
    unused, notes = _accounts(corpus)
    could = corpus.stream.could_save if corpus.stream else corpus.training.meta if corpus.training else {}
    saved = found["train"]["saved_by_sharing"] if found["train"] else 0
    return found | {
        "weights": _weights(corpus),
        "unused_fields": dict(unused.most_common()),
        "split_conversations": notes[SPLIT],
        "turns_that_lose_thinking": notes[LOST_THINKING],
        "could_save_by_sharing": could.get("could_save", 0),
        "could_save_by_tree": max(0, could.get("tree_saving", 0) - saved),
        "left_out": {reason: count for reason, count in drops.most_common() if count},
    }


def _weights(corpus: Corpus) -> list[dict[str, Any]] | None:
    """Each source's part of an epoch. Its tokens are a mean, where the epochs take different rows."""
    if corpus.mixture is None or corpus.training is None:
        return None
    data, stored, found = corpus.config.data, corpus.training.layout.train, list[dict[str, Any]]()
    for name, weight, (rows, taken) in zip(
        data.sources("train"), data.weights or (), corpus.mixture.shares, strict=True
    ):
        supervised = stored.pieces["targets"][stored.starts[rows.start] : stored.starts[rows.stop]].sum(dtype=np.int64)
        own = {"source": public_url(name), "weight": weight, "rows": len(rows), "rows_per_epoch": taken}
        found.append(own | {"supervised_tokens_per_epoch": round(int(supervised) * taken / len(rows))})
    total = sum(one["supervised_tokens_per_epoch"] for one in found)
    return [one | {"supervised_share": one["supervised_tokens_per_epoch"] / total} for one in found]


def _weighted(one: dict[str, Any]) -> str:
    rows = f"has {_count(one['rows'], 'row')}, and gives an epoch {one['rows_per_epoch']:,}"
    return f"{one['source']} {rows}, with {one['supervised_share']:.1%} of its supervised tokens"


def _accounts(corpus: Corpus) -> tuple[Counter[str], Counter[str]]:
    """The unused fields and the notes of both splits."""
    unused, notes = Counter[str](), Counter[str]()
    for one in [*([corpus.stream.first._asdict()] if corpus.stream else []), *(one.meta for one in corpus.prepared)]:
        unused.update(one.get("unused", {}))
        notes.update(one.get("notes", {}))
    return unused, notes


def template_options(corpus: Corpus) -> list[str]:
    """The chat template's variables that were turned on for training, and that inference needs too."""
    return sorted(_accounts(corpus)[1].keys() - {SPLIT, LOST_THINKING})


def warn_of_reading(corpus: Corpus) -> None:
    for warning in describe_reading(*_accounts(corpus), corpus.config.data):
        logger.warning(warning)


def summary(corpus: Corpus) -> list[str]:
    found, task, lines = figures(corpus), corpus.config.get_task(), []
    train, evaluation = found["train"], found["eval"]
    if train and not corpus.eval_only:
        stream = corpus.stream and f"a stream of {_count(len(corpus.stream.files), 'file')}; its first window has "
        lines.append(f"Data: {stream or ''}{_examples(train, task)}")
        tree = corpus.config.data.share_context == "tree"
        lines += [f"Rows: {_rows(train, task, tree)}", *(f"Sharing: {line}" for line in _sharing(found, tree))]
        lines += [f"Weight {one['weight']:g}: {_weighted(one)}" for one in found["weights"] or ()]
    if split := found["split_conversations"]:
        lines.append(
            f"Turns: {_count(split, 'conversation')} made several examples: the template rewrites earlier turns"
        )
    if evaluation:
        lines.append(f"Evaluation: {_examples(evaluation, task)}, in {_count(evaluation['rows'], 'row')}")
    return lines + dropped_and_trimmed(found)


def reference_pass(config: Config) -> list[str]:
    """What comes before the steps, and is in neither their count nor their memory."""
    if not config.get_task().has_reference:
        return []
    model = f"{config.dpo.reference}, which is loaded alone," if config.dpo.reference else "the starting model"
    return [f"Reference: {model} scores each pair once, before the first step; no second model is held"]


def _sharing(found: dict[str, Any], tree: bool) -> Iterator[str]:
    train, by_trunks, by_tree = found["train"], found["could_save_by_sharing"], found["could_save_by_tree"]
    tokens, saved = train["tokens"], train["saved_by_sharing"]
    if saved or tree:
        yield f"{saved:,} tokens are saved{' by the tree' * tree}, {(saved + tokens) / tokens:.1f}x fewer"
    if train["repeated_tokens"]:
        whole = f", and {_count(count, 'example')} with no other" if (count := train["repeated_examples"]) else ""
        yield f"each turn counts once, which leaves out {train['repeated_tokens']:,} repeated supervised tokens{whole}"
    if by_trunks >= WORTH_SHARING * tokens:
        cost = "and put a document's questions in one step"
        yield f"data.share_context=true would save up to {by_trunks:,} tokens, {cost}"
    if by_tree - by_trunks >= WORTH_SHARING * (tokens - by_trunks):
        yield f"data.share_context=tree would save up to {by_tree:,} {'more ' * bool(saved)}tokens"


def dropped_and_trimmed(found: dict[str, Any]) -> list[str]:
    """What was cut or left out, from `figures`."""
    lines = []
    if trimmed := sum(one["trimmed"] for one in (found["train"], found["eval"]) if one):
        lines.append(f"Trimmed: {_count(trimmed, 'example')} lost the beginning of their context")
    if found["left_out"]:
        lines.append(f"Left out: {describe_drops(found['left_out'])}; `ulysft prepare` lists them")
    return lines


def histogram(found: dict[str, Any], width: int = 40) -> list[str]:
    """The examples' lengths, from `figures`."""
    bins = (found["train"] or found["eval"])["histogram"]
    most, lines = max(one["examples"] for one in bins), ["Lengths:"]
    for one in bins:
        bar = "#" * -(-one["examples"] * width // most)
        lines.append(f"  up to {one['up_to']:>10,} tokens {one['examples']:>11,} {bar}".rstrip())
    return lines


def _examples(split: dict[str, Any], task: Task) -> str:
    count = _count(*task.describe_data(split["examples"], split["records"]))
    return f"{count} of {split['shortest']:,} to {split['longest']:,} tokens (median {split['median']:,})"


def _rows(split: dict[str, Any], task: Task, tree: bool) -> str:
    tokens, supervised = split["tokens"], split["supervised_tokens"]
    text = f"{split['rows']:,} of up to {split['seq_len']:,} tokens, {split['fill']:.1%} full; {tokens:,} tokens"
    share = "" if tree else f" ({supervised / tokens:.1%})"  # in a tree, one token may be supervised many times
    return text if task.has_score_head else f"{text}, {supervised:,} supervised{share}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def sample(corpus: Corpus) -> str:
    first = corpus.stream.first if corpus.stream else corpus.prepared[0]
    sides = first.layout.sides
    example = int(np.argmax(sides == TRAIN if TRAIN in sides else sides == EVAL))
    return render(first.store, example, corpus.vocabulary, in_brackets)


def in_brackets(text: str) -> str:
    return f"[[{text}]]"


def render(
    store: TokenCache, example: int, vocabulary: Vocabulary, mark: Callable[[str], str], keep: int | None = KEPT
) -> str:
    """The example's text with `mark` around what is supervised. Of a long run, `keep` tokens at each end are shown."""
    return marked(store.ids(example), store.labels_of(example) != IGNORE, vocabulary, mark, keep)


def marked(
    ids: np.ndarray, learned: np.ndarray, vocabulary: Vocabulary, mark: Callable[[str], str], keep: int | None
) -> str:
    edges = [0, *(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(ids)]

    def text_of(start: int, stop: int) -> str:
        # Alone, a run would lose its leading space to SentencePiece's decoder.
        before = vocabulary.decode(ids[max(0, start - 1) : start].tolist())
        text = vocabulary.decode(ids[max(0, start - 1) : stop].tolist())
        text = text.removeprefix(before) if text.startswith(before) else vocabulary.decode(ids[start:stop].tolist())
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)

    runs = []
    for start, stop in pairwise(edges):
        if keep is None or stop - start <= 3 * keep:
            text = text_of(start, stop)
        else:
            hidden = stop - start - 2 * keep
            text = f"{text_of(start, start + keep)} ... {hidden:,} tokens ... {text_of(stop - keep, stop)}"
        runs.append(mark(text) if learned[start] else text)
    return "".join(runs)
