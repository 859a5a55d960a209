"""Makes `Example`s, which are token ids with some of them supervised, and aligns and trims the examples of a record."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.raw_examples import NO_SPAN, RawTextExample, RawTokenExample, Span
from ulysft.data.sources.records import BadRecord
from ulysft.data.tokenization.offsets import Tokenized
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.tasks import Task
from ulysft.units import format_count


@dataclass(slots=True)
class Example:
    """A tokenized example. All of its supervised tokens are in `ids[first:stop]`.

    Labels are not shifted: a supervised token is predicted by the position before it. For a task with a score head,
    the range is the last token, where the score is read.

    For example, the ids [1, 7, 8, 9, 2] with first=2, stop=5 and labels=[8, IGNORE, 2] learn the tokens 8 and 2.
    """

    own_ids: np.ndarray  # The ids that follow `shared_ids`, in int32.
    first: int
    stop: int
    labels: np.ndarray | None = None  # The labels of `ids[first:stop]`, or None if they are those ids themselves.
    context: Span = NO_SPAN  # The tokens that may be trimmed.
    # Whether BOS and EOS were added, if the other ids are the file's own cell. It is None if they are not.
    added_bos_eos: tuple[bool, bool] | None = None
    trimmed_tokens: int = 0  # How many tokens were cut from the context.
    shared_ids: tuple[np.ndarray, ...] = ()  # The ids that it begins with, as views, so that a document is held once.
    stop_token_ids: Sequence[int] = ()  # The id of the last token of each answer.

    @property
    def ids(self) -> np.ndarray:
        """All token ids. For an example with a shared prefix, each call makes a copy."""
        return np.concatenate([*self.shared_ids, self.own_ids]) if self.shared_ids else self.own_ids

    @property
    def length(self) -> int:
        return sum(map(len, self.shared_ids)) + len(self.own_ids)

    @property
    def target_count(self) -> int:
        """The number of supervised tokens. Nothing predicts the example's first token, whatever its label."""
        unpredicted = 1 if self.first == 0 else 0
        if self.labels is None:
            return self.stop - self.first - unpredicted
        return int(np.count_nonzero(self.labels[unpredicted:] != IGNORE))


def example_from_text(
    raw: RawTextExample, tokenized: Tokenized, task: Task, vocabulary: Vocabulary, find_context: bool
) -> Example:
    """Make the example of a text that has been tokenized. With `find_context`, it also gets its trimmable span."""
    leading_ids = _missing_leading_ids(raw, tokenized, vocabulary)
    ids = _join_ids(leading_ids, tokenized, _missing_trailing_ids(raw, tokenized, task, vocabulary))
    if vocabulary.has_ids_outside_model:
        _require_in_vocabulary(ids, vocabulary)

    def token_span(characters: Span) -> Span:
        first, stop = tokenized.tokens_overlapping(characters)
        return first + len(leading_ids), stop + len(leading_ids)

    if task.has_score_head:
        example = _scored_example(ids, vocabulary)
    elif raw.answers:
        example = _example_with_answers(ids, [token_span(answer) for answer in raw.answers])
    else:
        example = Example(ids, first=0 if raw.is_document else len(leading_ids), stop=len(ids))
    if find_context:
        example.context = _trimmable_span(example, token_span(raw.context), vocabulary)

    if len(tokenized.shared_ids):
        # The copy lets go of the joined array, so that the record's examples hold their prefix only once.
        example.shared_ids = (np.array(leading_ids, np.int32), tokenized.shared_ids)
        example.own_ids = example.own_ids[len(leading_ids) + len(tokenized.shared_ids) :].copy()
    if not task.has_score_head:
        _require_target(example)
    return example


def _missing_leading_ids(raw: RawTextExample, tokenized: Tokenized, vocabulary: Vocabulary) -> list[int]:
    """Return the ids to put before a text, which are usually BOS, unless the text begins with them already."""
    if raw.templated:
        return []
    leading_ids = vocabulary.leading_ids
    if raw.is_document:
        leading_ids = [] if vocabulary.bos_id is None else [vocabulary.bos_id]
    first_ids = tokenized.shared_ids if len(tokenized.shared_ids) else tokenized.ids
    return [] if list(first_ids[: len(leading_ids)]) == leading_ids else leading_ids


def _missing_trailing_ids(raw: RawTextExample, tokenized: Tokenized, task: Task, vocabulary: Vocabulary) -> list[int]:
    """Return [EOS] if a text needs it. A chat template, or a format that marks answers, has written the end itself."""
    if not task.adds_eos and not raw.templated:
        return vocabulary.trailing_ids
    if raw.templated or raw.answers or list(tokenized.ids[-1:]) == [vocabulary.eos_id]:
        return []
    # Asking for `eos` raises UserError if the tokenizer has no such token.
    return [vocabulary.eos_id] if vocabulary.eos and vocabulary.eos_id is not None else []


def _join_ids(leading_ids: list[int], tokenized: Tokenized, trailing_ids: list[int]) -> np.ndarray:
    ids = tokenized.ids
    if len(tokenized.shared_ids) or isinstance(ids, np.ndarray):
        parts = (leading_ids, tokenized.shared_ids, ids, trailing_ids)
        return np.concatenate([np.asarray(part, np.int32) for part in parts])
    # For the usual short text, it is quicker to join the lists and make a single array.
    if leading_ids or trailing_ids:
        ids = leading_ids + ids + trailing_ids
    return np.array(ids, np.int32)


def _example_with_answers(ids: np.ndarray, answers: list[Span]) -> Example:
    """Return the example that supervises these spans of tokens."""
    first = answers[0][0]
    stop = answers[-1][1]
    labels = None
    if len(answers) > 1:
        labels = np.full(stop - first, IGNORE, np.int32)
        for answer_start, answer_stop in answers:
            labels[answer_start - first : answer_stop - first] = ids[answer_start:answer_stop]
    return Example(ids, first, stop, labels, stop_token_ids=[int(ids[answer_stop - 1]) for _, answer_stop in answers])


def example_from_tokens(raw: RawTokenExample, task: Task, vocabulary: Vocabulary) -> Example:
    """Check an example that came as token ids, and add BOS and EOS to a document that lacks them."""
    if not len(raw.ids):
        raise BadRecord("nothing supervised", "The attention_mask hides every token.", "Remove the record.")
    _require_in_vocabulary(raw.ids, vocabulary)
    ids = raw.ids.astype(np.int32, copy=False)
    bos_id, eos_id = vocabulary.bos_id, vocabulary.eos_id
    leading_ids = [bos_id] if raw.is_document and bos_id is not None and ids[0] != bos_id else []
    trailing_ids = [eos_id] if raw.is_document and eos_id is not None and ids[-1] != eos_id else []
    if leading_ids or trailing_ids:
        ids = np.concatenate([np.array(leading_ids, np.int32), ids, np.array(trailing_ids, np.int32)])

    if task.has_score_head:
        example = _scored_example(ids, vocabulary)
    elif raw.labels is None:
        example = Example(ids, 0, len(ids))
        _require_target(example)
    else:
        example = _example_with_labels(ids, raw.labels, vocabulary)
    example.context = _trimmable_span(example, (0, len(ids)), vocabulary)
    if raw.ids_as_in_file:
        example.added_bos_eos = (bool(leading_ids), bool(trailing_ids))
    return example


def _example_with_labels(ids: np.ndarray, labels: np.ndarray, vocabulary: Vocabulary) -> Example:
    """Return the example for a record's own labels, of which there is one for each token."""
    supervised = np.flatnonzero(labels != IGNORE)
    first, stop = (int(supervised[0]), int(supervised[-1]) + 1) if len(supervised) else (0, 0)
    example = Example(ids, first, stop)
    if not np.array_equal(labels[first:stop], ids[first:stop]):
        example.labels = labels[first:stop].astype(np.int32)
    _require_target(example)
    _require_in_vocabulary(labels[supervised], vocabulary, "label")
    return example


def _scored_example(ids: np.ndarray, vocabulary: Vocabulary) -> Example:
    """Return the example for a score head, which ends at the token that Transformers would score.

    That is the last token that is not the config's padding token. The padding token is often EOS, which is then cut.
    """
    length = len(ids)
    while length > 1 and ids[length - 1] == vocabulary.pad_id:
        length -= 1
    return Example(ids[:length], first=length - 1, stop=length)


def _trimmable_span(example: Example, context: Span, vocabulary: Vocabulary) -> Span:
    """Narrow the context's tokens, so that BOS stays, and so does the token that predicts the answer's first."""
    after_bos = 1 if example.own_ids[0] == vocabulary.bos_id else 0
    return max(context[0], after_bos), min(context[1], example.first - 1)


def _require_target(example: Example) -> None:
    if example.target_count < 1:
        hint = "Set the label of at least one later token, or remove the record."
        raise BadRecord("nothing supervised", "No token after the first is supervised.", hint)


def _require_in_vocabulary(ids: np.ndarray, vocabulary: Vocabulary, noun: str = "token id") -> None:
    # On a short example, this is twice as quick as `min` and `max`.
    smallest, largest = ids[ids.argmin()], ids[ids.argmax()]
    if smallest < 0:
        bad_id = smallest
        hint = f"Token ids cannot be negative, and the only negative label allowed is {IGNORE}."
    elif largest >= vocabulary.size:
        bad_id = largest
        hint = "The data was probably tokenized for a different model. Tokenize it with this model's tokenizer."
    else:
        return
    problem = (
        f"The {noun} {bad_id} is outside the vocabulary of {vocabulary.model_name}, which has {vocabulary.size:,} "
        "tokens."
    )
    raise BadRecord("outside the vocabulary", problem, hint)


def count_common_tokens(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the prefix that two arrays of token ids have in common."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    first_difference = int(differs.argmax())
    return first_difference if differs[first_difference] else length


def _common_prefix_of_all(examples: list[Example], limit: int) -> int:
    """Return how many tokens all examples begin with, up to `limit`."""
    first_ids = examples[0].ids
    length = limit
    for example in examples[1:]:
        length = count_common_tokens(first_ids[:length], example.ids)
    return length


def align_answers(examples: list[Example]) -> None:
    """Make the answers of a pair begin at the same token, so that they are compared after the same prompt.

    That is the first token that any of them supervises, or the token at which they part if that is earlier. It matters
    where the prompt's last token merges with only one answer's first, and where the record gives no prompt.
    """
    first = _common_prefix_of_all(examples, limit=min(example.first for example in examples))
    for example in examples:
        if example.labels is not None:
            example.labels = np.concatenate([example.ids[first : example.first], example.labels])
        example.first = first


def cut_document(document: Example, max_length: int) -> list[Example]:
    """Cut a document into examples. Each begins with the last token of the one before, so all tokens are learned."""
    ids = document.ids
    if len(ids) <= max_length or max_length < 2:
        return [document]
    pieces = (ids[start : start + max_length] for start in range(0, len(ids) - 1, max_length - 1))
    return [Example(piece, first=1, stop=len(piece)) for piece in pieces]


def find_shared_prefix_length(examples: list[Example], task: Task) -> int:
    """Return the length of the shared prefix of a record's examples, which has to be computed only once.

    It stops short of any position that is scored, or that predicts a supervised token.
    """
    first_target = min([example.first for example in examples])
    if not task.has_score_head:
        first_target = max(0, first_target - 1)
    return _common_prefix_of_all(examples, limit=first_target) if len(examples) > 1 else first_target


def trim_context(
    examples: list[Example], task: Task, seq_len: int | None, max_positions: int, rope_switch: int | None
) -> None:
    """Cut tokens from the beginning of the context until a record's examples fit. Raise BadRecord if they cannot.

    All examples lose the same tokens, and so still share the rest. `rope_switch` is the length beyond which the model
    uses other RoPE frequencies, if it has one.
    """
    prefix_length = find_shared_prefix_length(examples, task) if len(examples) > 1 else examples[0].length
    excess = _count_excess_tokens(examples, prefix_length, task, seq_len, max_positions, rope_switch)
    if not excess:
        return
    start = max(example.context[0] for example in examples)
    stop = min(prefix_length, *(example.context[1] for example in examples))
    trimmable = max(0, stop - start)
    if excess > trimmable:
        raise BadRecord(
            "too long even without its context",
            f"The example is {format_count(excess, 'token')} too long, but has only "
            f"{format_count(trimmable, 'token')} of context to trim.",
            "An answer is never cut, so increase data.seq_len, or set data.overlong=drop to skip long examples.",
        )

    removed = slice(start, start + excess)
    base = np.delete(examples[-1].ids, removed)
    for example in examples:
        ids = np.delete(example.ids, removed)
        shared_length = count_common_tokens(ids, base)
        example.shared_ids = (base[:shared_length],)
        example.own_ids = ids[shared_length:].copy()
        example.first -= excess
        example.stop -= excess
        example.added_bos_eos = None
        example.trimmed_tokens = excess


def _count_excess_tokens(
    examples: list[Example],
    prefix_length: int,
    task: Task,
    seq_len: int | None,
    max_positions: int,
    rope_switch: int | None,
) -> int:
    """Return how many tokens the shared prefix must lose for the examples to fit both the model and a row."""
    lengths = [example.length for example in examples]
    longest = max(lengths)
    excess = max(0, longest - max_positions)
    if not seq_len:
        return excess
    if not task.paired:
        return max(excess, longest - seq_len)

    # The chosen example and any one rejected example must be in the same row, where they share their prefix.
    unshared_pair_length = lengths[0] + max(lengths[1:])
    excess = max(excess, unshared_pair_length - prefix_length - seq_len)
    if rope_switch and min(lengths) - excess <= rope_switch < longest - excess:
        # Examples on different sides of `rope_switch` cannot share a prefix. So cut until they fit with the prompt
        # twice, where each token that is cut saves two, or until all are short enough to share it again.
        to_fit_unshared = (unshared_pair_length - seq_len + 1) // 2
        to_share_again = longest - rope_switch
        excess = max(excess, min(to_fit_unshared, to_share_again))
    return excess
