"""Finds out what greedy decoding would answer, from forward passes in which the right answer is given.

If each token of the value is the model's first choice after the tokens before it, greedy decoding writes the value. At
the first token that is not, greedy decoding writes the model's choice, which nearly always makes the answer wrong. But
that token may also be markup, such as a quote, or spell the right value in other tokens, as "Li" does in place of "L"
and "is". Only then is the question asked again, with the model's own tokens.
"""

import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.data.packing.slicing import slice_rows
from ulysft.data.tokenization.labels import count_common_tokens
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.needle.documents import Document, Question
from ulysft.needle.needles import MAX_MARKUP
from ulysft.training.run import Run

# For each question of a document: the model's first choice at each token of the value, and after the last of them.
Predictions = list[list[int]]
# The data's own batches carry the totals of a training step. Nothing that only predicts reads them.
_NO_STEP = StepInfo(number=1, examples=0, tokens=0, supervised_tokens=0, attended=0, position={})
# Every target needs a label, but any token may follow the value, and the loss is not used.
_UNUSED_LABEL = 0
_LEADING_MARKUP = re.compile(rf"""^[ *_`:"'\u201c]{{0,{MAX_MARKUP}}}""")


class Answer(NamedTuple):
    document: Document
    question: Question
    predicted: str  # What greedy decoding writes, up to the first token that is wrong or that follows the value.
    correct: bool


def answer_questions(
    documents: Sequence[Document], vocabulary: Vocabulary, predict: Callable[[Sequence[Document]], list[Predictions]]
) -> list[Answer]:
    """Return the answer to each question. `predict` makes one forward pass for each document that it is given."""
    answers = []
    while documents:
        undecided_documents = []
        for document, predictions in zip(documents, predict(documents), strict=True):
            outcomes = [
                _judge(document, question, predicted_ids, vocabulary)
                for question, predicted_ids in zip(document.questions, predictions, strict=True)
            ]
            answers += [outcome for outcome in outcomes if isinstance(outcome, Answer)]
            undecided = [outcome for outcome in outcomes if isinstance(outcome, Question)]
            if undecided:
                undecided_documents.append(document._replace(questions=undecided))
        documents = undecided_documents
    return answers


def is_correct(text: str, value: str) -> bool:
    """Whether a text begins with the value, apart from markup and case, and no further letter or digit follows."""
    text = _LEADING_MARKUP.sub("", text)
    return text.lower().startswith(value.lower()) and not text[len(value) :][:1].isalnum()


def _judge(
    document: Document, question: Question, predicted_ids: list[int], vocabulary: Vocabulary
) -> Answer | Question:
    """Return the answer, or the question with other tokens for its value if the predictions do not decide it."""

    def text_of(ids: list[int]) -> str:
        # Some tokenizers drop a space at the beginning of a text, so the tokens are decoded after the prompt's.
        return vocabulary.decode(question.branch_ids + ids)[len(vocabulary.decode(question.branch_ids)) :]

    # A choice of an earlier pass stands. Rounding might otherwise undo it, and the passes would never end.
    predicted_ids = question.value_ids[: question.written_count] + predicted_ids[question.written_count :]
    agreeing_count = count_common_tokens(np.array(predicted_ids), np.array(question.value_ids))
    written_ids = predicted_ids[: agreeing_count + 1]
    text, value = text_of(written_ids), question.needle.value
    bare_text = _LEADING_MARKUP.sub("", text)
    may_become_value = value.lower().startswith(bare_text.lower())
    # With fewer characters than tokens, the model has written a token without text, and might do so forever.
    if may_become_value and len(text) >= len(written_ids):
        remaining_ids = vocabulary.backend.encode(value[len(bare_text) :], add_special_tokens=False).ids
        value_ids = (written_ids + remaining_ids)[: question.needle.max_value_tokens]
        return question._replace(value_ids=value_ids, written_count=len(written_ids))
    return Answer(document, question, text.removeprefix(" "), is_correct(text, value))


def predict_on_ranks(run: Run, documents: Sequence[Document]) -> list[Predictions]:
    """Pass each document through the model once. All ranks call this, and all get the predictions for all documents.

    The sequence-parallel groups take the documents in turn. A group without one takes part too, as ZeRO-3 requires.
    """
    topology = run.spec.topology
    predictions: list[Predictions] = []
    for start in range(0, len(documents), topology.dp):
        round_documents = documents[start : start + topology.dp]
        batch = slice_rows([], run.spec.task, topology, _NO_STEP, chosen_tokens=0, ends_step=True)
        if topology.dp_rank < len(round_documents):
            batch = _with_document(batch, round_documents[topology.dp_rank], topology.sp, topology.sp_rank)
        with torch.no_grad(), run.explaining_out_of_memory():
            _, outputs = run.engine(batch=batch, scale=1.0)
        ids_by_group = dict(run.ranks.gather((topology.dp_rank, outputs["predictions"].long().tolist())))
        for group, document in enumerate(round_documents):
            ids = iter(ids_by_group[group])
            predictions.append([list(islice(ids, len(question.value_ids) + 1)) for question in document.questions])
    return predictions


def _with_document(empty_batch: MicroBatch, document: Document, sp: int, sp_rank: int) -> MicroBatch:
    """Return this rank's slice of a micro-batch that has the shared tokens once, and then a branch for each question.

    The token cache is of no use here: as records, every question would bring its own copy of the document.
    """
    shared_count = len(document.shared_ids)
    segments = [Segment(0, shared_count)]
    input_ids, position_ids = [document.shared_ids], [np.arange(shared_count)]
    labels = [np.full(shared_count, IGNORE)]
    for question in document.questions:
        ids = question.branch_ids + question.value_ids
        segments.append(Segment(segments[-1].stop, len(ids), trunk=0))
        input_ids.append(np.array(ids))
        position_ids.append(shared_count + np.arange(len(ids)))
        labels.append(np.array([IGNORE] * (len(question.branch_ids) - 1) + [*question.value_ids, _UNUSED_LABEL]))

    def own_slice(arrays: list[np.ndarray], padding: int) -> torch.Tensor:
        padded = np.concatenate([*arrays, np.full(-segments[-1].stop % sp, padding)], dtype=np.int64)
        return torch.from_numpy(padded).chunk(sp)[sp_rank][None]

    targets = torch.from_numpy(np.flatnonzero(np.concatenate(labels) != IGNORE))
    examples = torch.arange(len(document.questions))
    target_counts = torch.tensor([len(question.value_ids) + 1 for question in document.questions])
    target_stops = target_counts.cumsum(0)
    return empty_batch | {
        "input_ids": own_slice(input_ids, 0),
        "position_ids": own_slice(position_ids, 0),
        "shift_labels": own_slice(labels, IGNORE),
        "segments": tuple(segments),
        "targets": targets,
        "target_examples": examples.repeat_interleave(target_counts),
        "target_weights": torch.ones_like(targets),
        "examples": tuple(ExampleInfo(document.kind, shared_count + branch.length) for branch in segments[1:]),
        "example_targets": torch.stack([examples, target_stops - target_counts, target_stops], dim=1),
    }
