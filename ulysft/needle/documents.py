"""Builds the documents of a grid as token ids, each with its needles in place and its questions as branches."""

import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from ulysft.config import Config
from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import FieldUsage
from ulysft.data.formats.prompts import Preamble, PromptBuilder
from ulysft.data.tokenization.labels import count_common_tokens
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.needle.grid import Grid
from ulysft.needle.haystack import Haystack, Passage, sentence_ends
from ulysft.needle.needles import KINDS, Needle

# The needles, with their distractors and links, take up at most this share of a document.
_MAX_NEEDLE_SHARE = 0.5
# A needle goes between two sentences. Long sentences are cut, so that it moves at most this many tokens for that.
_MAX_SHIFT = 24
# The chat template gets this in place of a document, so that no word of the document can change what it writes.
_PLACEHOLDER = "\ue000"
# The tokens of a question depend on no more of the document than this many of its last characters.
_DOCUMENT_END = 200


class Question(NamedTuple):
    """One question about a document. Its prompt is the document's `shared_ids` and then its own `branch_ids`."""

    needle: Needle
    depth: float  # The depth of its cell.
    actual_depth: float  # The share of the document's other tokens that come before the needle.
    branch_ids: list[int]  # They end where the answer's value begins.
    value_ids: list[int]
    written_count: int = 0  # If it is asked again: how many of `value_ids` the model has chosen itself.


class Document(NamedTuple):
    kind: str
    length: int  # The length of its cells. No prompt has more tokens, together with its value.
    repeat: int
    shared_ids: np.ndarray  # The tokens that the prompts of all its questions begin with.
    questions: list[Question]


class _Prompt(NamedTuple):
    """The text that the model reads around a document. `after` ends with the opening of the answer."""

    before: str
    after: str
    value: str  # It has the space before it, if there is one, since that is a part of its first token.
    leading_ids: list[int]  # BOS, unless the tokenizer adds none or a chat template has written it.


class _Piece(NamedTuple):
    """A sentence, or a part of a very long one. Needles go between pieces."""

    text: str
    tokens: int


class DocumentBuilder:
    """Builds documents for one tokenizer. Each depends only on the grid's seed and depths, and on its own column."""

    def __init__(self, grid: Grid, config: Config, vocabulary: Vocabulary) -> None:
        self._grid = grid
        self._vocabulary = vocabulary
        self._prompts = PromptBuilder(config.data, vocabulary, find_context=False)
        self._haystack = Haystack(grid.haystack, config, vocabulary.backend, grid.lengths[-1])

    def build(self, length: int) -> list[Document]:
        """Return the documents of all kinds and repeats for one length."""
        documents = []
        for kind in self._grid.kinds:
            for repeat in range(self._grid.repeats):
                rng = random.Random(f"{self._grid.seed} {kind} {length} {repeat}")
                for needles in self._choose_needles(rng, kind, length):
                    documents.append(Document(kind, length, repeat, *self._build_document(rng, needles, length)))
        return documents

    def _choose_needles(self, rng: random.Random, kind: str, length: int) -> Iterator[dict[float, Needle]]:
        """Yield the needles of each document by their depths. There are several documents only if one is too small."""
        depths = self._grid.depths
        for document_count in range(1, len(depths) + 1):
            # Dealing the depths out in turn keeps the needles of a document far apart.
            dealt_depths = [depths[first::document_count] for first in range(document_count)]
            chosen = [dict(zip(own_depths, KINDS[kind](rng), strict=False)) for own_depths in dealt_depths]
            shortest_length = max(self._shortest_length(list(needles.values())) for needles in chosen)
            if sum(map(len, chosen)) == len(depths) and shortest_length <= length:
                return iter(chosen)
        raise UserError(
            f"The length {length:,} is too short for a needle of the kind {kind}, which needs about "
            f"{shortest_length:,} tokens with its question and some text around it.",
            "Remove it from --lengths. Write lengths without thousands separators, as in --lengths 4096,32Ki.",
        )

    def _shortest_length(self, needles: Sequence[Needle]) -> int:
        return round(self._count_needle_tokens(needles) / _MAX_NEEDLE_SHARE) + self._count_prompt_tokens(needles)

    def _count_needle_tokens(self, needles: Sequence[Needle]) -> int:
        sentences = [sentence for needle in needles for sentence in (needle.fact, *needle.other_sentences)]
        return sum(self._as_piece(sentence).tokens for sentence in sentences)

    def _as_piece(self, sentence: str) -> _Piece:
        return _Piece(sentence, len(self._encode(f" {sentence}")))

    def _count_prompt_tokens(self, needles: Sequence[Needle]) -> int:
        """Count the most tokens that a question adds to the document."""
        return max(len(self._prompt_ids(self._render(needle), "")) + needle.max_value_tokens for needle in needles)

    def _build_document(
        self, rng: random.Random, needles: dict[float, Needle], length: int
    ) -> tuple[np.ndarray, list[Question]]:
        needle_list = list(needles.values())
        haystack_tokens = length - self._count_prompt_tokens(needle_list) - self._count_needle_tokens(needle_list)
        passage = self._haystack.draw(rng, haystack_tokens)
        # Texts may have a few more tokens together than apart. The passage is then shortened by that many.
        while True:
            shared_ids, questions = self._tokenize(self._hide_needles(rng, passage, needles), needles)
            longest_branch = max(len(question.branch_ids) + question.needle.max_value_tokens for question in questions)
            excess = len(shared_ids) + longest_branch - length
            if excess <= 0:
                return shared_ids, questions
            passage = Passage(passage.text[: passage.token_starts[-excess]], passage.token_starts[:-excess])

    def _hide_needles(self, rng: random.Random, passage: Passage, needles: dict[float, Needle]) -> str:
        """Return the document's text. The facts go in last, so that nothing else can push them from their depths."""
        pieces = _cut_into_pieces(passage)
        for needle in needles.values():
            for sentence in needle.other_sentences:
                _insert_sentence(pieces, rng.randint(0, len(pieces)), self._as_piece(sentence))

        facts = {depth: self._as_piece(needle.fact) for depth, needle in needles.items()}
        document_tokens = sum(piece.tokens for piece in (*pieces, *facts.values()))
        earliest_index = 0
        for depth, fact in facts.items():
            boundaries = np.cumsum([0, *(piece.tokens for piece in pieces)])
            nearest_index = int(np.abs(boundaries - depth * (document_tokens - fact.tokens)).argmin())
            index = max(nearest_index, earliest_index)
            _insert_sentence(pieces, index, fact)
            earliest_index = index + 1
        return "".join(piece.text for piece in pieces).strip()

    def _tokenize(self, text: str, needles: dict[float, Needle]) -> tuple[np.ndarray, list[Question]]:
        """Give each question the tokens that its prompt would have alone, but tokenize the document only once."""
        prompts = [self._render(needle) for needle in needles.values()]
        abridged_text = text[-_DOCUMENT_END:]
        abridged_ids = [self._prompt_ids(prompt, abridged_text) for prompt in prompts]
        common_count = min(count_common_tokens(np.array(abridged_ids[0]), np.array(ids[:-1])) for ids in abridged_ids)

        first = prompts[0]
        encoding = self._encode(first.before + text + first.after)
        first_branch_count = len(abridged_ids[0]) - common_count
        shared_ids = np.array(first.leading_ids + encoding.ids[:-first_branch_count], np.int32)
        token_ends = [end - len(first.before) for _, end in encoding.offsets]

        questions = []
        for (depth, needle), prompt, ids in zip(needles.items(), prompts, abridged_ids, strict=True):
            answered_ids = self._prompt_ids(prompt._replace(after=prompt.after + prompt.value), abridged_text)
            actual_depth = _measure_depth(needle.fact, text, token_ends)
            questions.append(Question(needle, depth, actual_depth, ids[common_count:], answered_ids[len(ids) :]))
        return shared_ids, questions

    def _render(self, needle: Needle) -> _Prompt:
        """Write a question as training would write it, with the chat template or else with `data.marker`."""
        usage = FieldUsage()
        question = self._prompts.pop_question({"context": _PLACEHOLDER, "question": needle.question}, "question", usage)
        answer = Turn("assistant", needle.answer_opening + needle.value)
        (example,) = self._prompts.build_exchange(Preamble([], {}), question, answer, usage)
        before, _, after = example.text[: example.text.rindex(needle.value)].partition(_PLACEHOLDER)
        value = f" {needle.value}" if after.endswith(" ") else needle.value
        leading_ids = [] if example.templated else self._vocabulary.leading_ids
        return _Prompt(before, after.removesuffix(" "), value, leading_ids)

    def _prompt_ids(self, prompt: _Prompt, document: str) -> list[int]:
        return prompt.leading_ids + self._encode(prompt.before + document + prompt.after).ids

    def _encode(self, text: str) -> Encoding:
        return self._vocabulary.backend.encode(text, add_special_tokens=False)


def _cut_into_pieces(passage: Passage) -> list[_Piece]:
    text, token_starts = passage
    character_at = [0, *token_starts[1:], len(text)]
    pieces = []
    start = 0
    for sentence_stop in (*(bisect_left(token_starts, end) for end in sentence_ends(text)), len(token_starts)):
        while start < sentence_stop:
            stop = min(sentence_stop, start + 2 * _MAX_SHIFT)
            if stop < sentence_stop:  # A long sentence is cut before a word, if it has words.
                word_starts = [index for index in range(start + 1, stop) if text[character_at[index]].isspace()]
                stop = max(word_starts, default=stop)
            pieces.append(_Piece(text[character_at[start] : character_at[stop]], stop - start))
            start = stop
    return pieces


def _insert_sentence(pieces: list[_Piece], index: int, sentence: _Piece) -> None:
    """Insert a sentence, with white space on both of its sides."""
    space_follows = index == len(pieces) or pieces[index].text[:1].isspace()
    pieces.insert(index, sentence._replace(text=f" {sentence.text}" if space_follows else f" {sentence.text} "))


def _measure_depth(fact: str, text: str, token_ends: list[int]) -> float:
    """Return the share of a document's other tokens that precede a fact. `token_ends` are indexes into `text`."""
    fact_start = text.index(fact)
    document_first, fact_first, fact_last, document_last = (
        bisect_left(token_ends, end) for end in (1, fact_start + 1, fact_start + len(fact), len(text))
    )
    tokens_before, tokens_after = fact_first - document_first, document_last - fact_last
    return tokens_before / (tokens_before + tokens_after)
