"""From drafts to examples: token ids, and which of them are supervised."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.raw_examples import RawTextExample, RawTokenExample, Span
from ulysft.data.sources.records import BadRecord
from ulysft.data.tokenization.offsets import Tokenized
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.tasks import Task


@dataclass(slots=True)
class Example:
    """Tokens `first` to `stop` hold all that is supervised. Of a scored example that is the last token."""

    own: np.ndarray  # int32; its ids, but for those in `shared`
    first: int
    stop: int
    labels: np.ndarray | None = None  # of first..stop; None where they are the ids themselves
    context: Span = (0, 0)  # the tokens that may be trimmed
    added: tuple[bool, bool] | None = None  # BOS and EOS, where the rest is the file's own cell
    trimmed: int = 0
    shared: tuple[np.ndarray, ...] = ()  # the ids that it begins with, as views: a document is held once
    stops: Sequence[int] = ()  # the tokens that end its answers

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([*self.shared, self.own]) if self.shared else self.own

    @property
    def length(self) -> int:
        return sum(map(len, self.shared), len(self.own))

    @property
    def targets(self) -> int:
        """Nothing predicts the first token, whatever its label."""
        skipped = int(self.first == 0)
        if self.labels is None:
            return self.stop - self.first - skipped
        return int(np.count_nonzero(self.labels[skipped:] != IGNORE))


def from_text(
    draft: RawTextExample, tokenized: Tokenized, task: Task, vocabulary: Vocabulary, find_context: bool
) -> Example:
    ids, shared = tokenized.ids, tokenized.shared
    lead = vocabulary.lead
    if draft.document:
        lead = [] if vocabulary.bos_id is None else [vocabulary.bos_id]
    if draft.templated or list((shared if len(shared) else ids)[: len(lead)]) == lead:
        lead = []
    trail: list[Any] = []
    if not draft.templated and not draft.answers and list(ids[-1:]) != [vocabulary.eos_id] and vocabulary.eos:
        trail = [vocabulary.eos_id]
    if len(shared) or isinstance(ids, np.ndarray):
        tokens = np.concatenate([np.asarray(part, np.int32) for part in (lead, shared, ids, trail)])
    else:
        tokens = np.array(lead + ids + trail if lead or trail else ids, np.int32)
    if vocabulary.exceeds_model:
        _require_known(tokens, vocabulary)

    def overlapping(span: Span) -> Span:
        first, stop = tokenized.overlapping(span)
        return first + len(lead), stop + len(lead)

    if task.has_score_head:
        example = _scored(tokens, vocabulary)
    elif not draft.answers:
        example = Example(tokens, 0 if draft.document else len(lead), len(tokens))
    else:
        spans = [overlapping(span) for span in draft.answers]
        example = Example(tokens, spans[0][0], spans[-1][1], stops=[int(tokens[stop - 1]) for _, stop in spans])
        if len(spans) > 1:
            example.labels = np.full(example.stop - example.first, IGNORE, np.int32)
            for start, stop in spans:
                example.labels[start - example.first : stop - example.first] = tokens[start:stop]
    if find_context:
        example.context = _trimmable(example, overlapping(draft.context), vocabulary)
    if len(shared):
        example.shared, example.own = (np.array(lead, np.int32), shared), example.own[len(lead) + len(shared) :].copy()
    return example if task.has_score_head else _require_target(example)


def from_tokens(draft: RawTokenExample, task: Task, vocabulary: Vocabulary) -> Example:
    if not len(draft.ids):
        raise BadRecord("nothing supervised", "The attention_mask hides every token.", "Remove the record.")
    _require_known(draft.ids, vocabulary)
    ids, bos, eos = draft.ids.astype(np.int32, copy=False), vocabulary.bos_id, vocabulary.eos_id
    lead = [bos] if draft.document and bos is not None and ids[0] != bos else []
    trail = [eos] if draft.document and eos is not None and ids[-1] != eos else []
    if lead or trail:
        ids = np.concatenate([np.array(lead, np.int32), ids, np.array(trail, np.int32)])
    if task.has_score_head:
        example = _scored(ids, vocabulary)
    elif draft.labels is None:
        example = _require_target(Example(ids, 0, len(ids)))
    else:
        supervised = np.flatnonzero(draft.labels != IGNORE)
        first, stop = (int(supervised[0]), int(supervised[-1]) + 1) if len(supervised) else (0, 0)
        labels = draft.labels[first:stop]
        example = Example(
            ids, first, stop, None if np.array_equal(labels, ids[first:stop]) else labels.astype(np.int32)
        )
        _require_target(example)
        _require_known(draft.labels[supervised], vocabulary, "label")
    example.context = _trimmable(example, (0, len(ids)), vocabulary)
    example.added = (bool(lead), bool(trail)) if draft.untouched else None
    return example


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    at = int(differs.argmax()) if length else 0
    return at if length and differs[at] else length


def align_answers(examples: list[Example]) -> None:
    """A pair's answers are compared after the same tokens: from the first that any of them has, or at which they part.

    That matters where a prompt's last token merges with only one answer's first, and where no prompt is given.
    """
    first, lead = min(example.first for example in examples), examples[0].ids
    for example in examples[1:]:
        first = common_prefix(lead[:first], example.ids)
    for example in examples:
        if example.labels is not None:
            example.labels = np.concatenate([example.ids[first : example.first], example.labels])
        example.first = first


def trunk_length(examples: list[Example], task: Task) -> int:
    """The tokens that all begin with, short of any position that is scored or predicts a supervised token."""
    trunk = max(0, min(example.first for example in examples) - (not task.has_score_head))
    lead = examples[0].ids
    for example in examples[1:]:
        trunk = common_prefix(lead[:trunk], example.ids)
    return trunk


def trim_context(
    examples: list[Example], task: Task, seq_len: int | None, max_positions: int, rope_switch: int | None
) -> None:
    """Cut the context's beginning until all fit. A record's examples lose the same tokens, and still share the rest."""
    longest = max(example.length for example in examples)
    shared = trunk_length(examples, task) if len(examples) > 1 else longest
    in_row = longest
    if task.paired:
        in_row = examples[0].length + max(example.length for example in examples[1:]) - shared
    excess = max(0, longest - max_positions, in_row - (seq_len or in_row))
    shortest = min(example.length for example in examples)
    if task.paired and seq_len and rope_switch and shortest - excess <= rope_switch < longest - excess:
        # These have no trunk: cut until they fit with the prompt twice, or until all are short and share it again.
        excess = max(excess, min(-(-(in_row + shared - seq_len) // 2), longest - rope_switch))
    if not excess:
        return
    start = max(example.context[0] for example in examples)
    room = max(0, min(shared, *(example.context[1] for example in examples)) - start)
    if excess > room:
        raise BadRecord(
            "too long even without its context",
            f"The example is {excess:,} tokens too long, and has only {room:,} tokens of context to trim.",
            "An answer is never cut: raise data.seq_len, or set data.overlong=drop.",
        )
    base = np.delete(examples[-1].ids, slice(start, start + excess))
    for example in examples:
        ids = np.delete(example.ids, slice(start, start + excess))
        same = common_prefix(ids, base)
        example.shared, example.own = (base[:same],), ids[same:].copy()
        example.first, example.stop = example.first - excess, example.stop - excess
        example.added, example.trimmed = None, excess


def _trimmable(example: Example, context: Span, vocabulary: Vocabulary) -> Span:
    """BOS stays, and so does the token that predicts the answer's first."""
    return max(context[0], int(example.own[0] == vocabulary.bos_id)), min(context[1], example.first - 1)


def _scored(ids: np.ndarray, vocabulary: Vocabulary) -> Example:
    """Transformers scores the last token that is not the config's padding, which is often EOS. So that one ends it."""
    length = len(ids)
    while length > 1 and ids[length - 1] == vocabulary.pad_id:
        length -= 1
    return Example(ids[:length], length - 1, length)


def _require_target(example: Example) -> Example:
    if example.targets < 1:
        hint = "Label one, or remove the record."
        raise BadRecord("nothing supervised", "No token after the first is supervised.", hint)
    return example


def _require_known(ids: np.ndarray, vocabulary: Vocabulary, what: str = "token id") -> None:
    low, high = ids[ids.argmin()], ids[ids.argmax()]  # twice as quick as `min` on a short example
    if low < 0 or high >= vocabulary.size:
        cause = "It was probably made with another tokenizer: use the model's own."
        if low < 0:
            cause = f"Only labels may be negative, and only {IGNORE}."
        known = f"the {vocabulary.size:,} tokens of {vocabulary.model}"
        raise BadRecord("outside the vocabulary", f"The {what} {low if low < 0 else high} is outside {known}.", cause)
