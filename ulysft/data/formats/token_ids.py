"""The formats of records that are tokenized already."""

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.field_usage import Fields, FieldUsage, is_empty
from ulysft.data.formats.prompts import PromptBuilder
from ulysft.data.raw_examples import RawTokenExample
from ulysft.data.sources.records import BadRecord
from ulysft.data.sources.values import as_ids
from ulysft.units import format_count

_LOSS_MASKS = ("completion_mask", "assistant_masks")  # A token is learned only where these are not 0.


def build_labeled_ids(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTokenExample]:
    """Read `input_ids` or `token_ids`, with any `labels`, loss masks and `attention_mask`."""
    name = "input_ids" if "input_ids" in fields else "token_ids"
    ids = as_ids(fields.pop(name), name)
    per_token = _pop_per_token_fields(fields, name, len(ids))

    labels = per_token.get("labels")
    for mask_name in _LOSS_MASKS:
        if mask_name in per_token:
            unmasked_labels = ids if labels is None else labels
            labels = np.where(per_token[mask_name], unmasked_labels.astype(np.int64), IGNORE)

    attention_mask = per_token.get("attention_mask")
    if attention_mask is None or attention_mask.all():
        return [RawTokenExample(ids, labels, ids_as_in_file=True)]
    not_padding = attention_mask != 0
    return [RawTokenExample(ids[not_padding], None if labels is None else labels[not_padding])]


def build_document_ids(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTokenExample]:
    """Read a document whose every token is learned. `token_ids` get BOS and EOS, and `input_ids` are complete."""
    needs_special_tokens = "input_ids" not in fields
    (example,) = build_labeled_ids(prompts, fields, usage)
    if example.labels is not None and not np.array_equal(example.labels[1:], example.ids[1:]):
        raise BadRecord(
            "labels in pretraining",
            "The record has labels that differ from its token ids, but pretraining trains on every token.",
            "To use these labels, set task=sft.",
        )
    return [example._replace(labels=None, is_document=needs_special_tokens)]


def _pop_per_token_fields(fields: Fields, ids_name: str, length: int) -> dict[str, np.ndarray]:
    """Return the record's labels and masks by name, after checking that each has a value for every token."""
    arrays = {}
    for name in ("labels", *_LOSS_MASKS, "attention_mask"):
        value = fields.pop(name, None)
        if is_empty(value):
            continue
        arrays[name] = as_ids(value, name)
        if len(arrays[name]) != length:
            problem = (
                f"The field {ids_name} has {format_count(length, 'item')}, but the field {name} has "
                f"{len(arrays[name]):,}."
            )
            raise BadRecord("lengths differ", problem, "Both must have one item for each token.")
    return arrays
