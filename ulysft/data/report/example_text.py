"""Decodes examples to text in which the supervised tokens are highlighted."""

import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.corpus import Corpus
from ulysft.data.sources.records import EVAL, TRAIN
from ulysft.data.tokenization.vocabulary import Vocabulary

EDGE_TOKENS = 48  # This many tokens are shown at each end of a long span.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# A function that marks text as supervised, such as `in_brackets`.
Highlighter = Callable[[str], str]


def render_first_example(corpus: Corpus) -> str:
    """Return the text of the first training example, or else of the first evaluation example."""
    first_part = corpus.first_parts[0]
    splits = first_part.row_plan.splits
    split = TRAIN if TRAIN in splits else EVAL
    example = int(np.argmax(splits == split))
    return render_example(first_part.cache, example, corpus.vocabulary, in_brackets)


def in_brackets(text: str) -> str:
    """Mark text as supervised where there are no colours."""
    return f"[[{text}]]"


def render_example(
    cache: TokenCache,
    example: int,
    vocabulary: Vocabulary,
    highlight: Highlighter,
    edge_tokens: int | None = EDGE_TOKENS,
) -> str:
    """Return an example's text with its supervised spans highlighted. See `render_tokens`."""
    return render_tokens(cache.ids(example), cache.labels_of(example) != IGNORE, vocabulary, highlight, edge_tokens)


def render_tokens(
    ids: np.ndarray, is_supervised: np.ndarray, vocabulary: Vocabulary, highlight: Highlighter, edge_tokens: int | None
) -> str:
    """Decode tokens, and highlight each supervised span.

    Of a long span, supervised or not, only `edge_tokens` at each end are shown. With None, all are.
    """
    span_starts = np.flatnonzero(np.diff(is_supervised)) + 1
    spans = []
    for start, stop in pairwise([0, *span_starts.tolist(), len(ids)]):
        if edge_tokens is None or stop - start <= 3 * edge_tokens:
            text = _decode_span(ids, start, stop, vocabulary)
        else:
            beginning = _decode_span(ids, start, start + edge_tokens, vocabulary)
            ending = _decode_span(ids, stop - edge_tokens, stop, vocabulary)
            text = f"{beginning} ... {stop - start - 2 * edge_tokens:,} tokens not shown ... {ending}"
        spans.append(highlight(text) if is_supervised[start] else text)
    return "".join(spans)


def _decode_span(ids: np.ndarray, start: int, stop: int, vocabulary: Vocabulary) -> str:
    """Decode a span of the tokens, and escape the characters that a terminal would obey."""
    # The span is decoded with the token before it, or SentencePiece's decoder would drop its leading space.
    context_start = max(0, start - 1)
    context = vocabulary.decode(ids[context_start:start].tolist())
    text = vocabulary.decode(ids[context_start:stop].tolist())
    text = text.removeprefix(context) if text.startswith(context) else vocabulary.decode(ids[start:stop].tolist())
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
