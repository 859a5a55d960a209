"""What the data hands to the model: one rank's part of a micro-batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

if TYPE_CHECKING:
    from torch import Tensor

IGNORE = -100


class Segment(NamedTuple):
    """A run of tokens that attends causally to itself, and fully to its trunk and that one's ancestors.

    `start` counts from the beginning of the whole micro-batch. `trunk` is an index into the micro-batch's segments.
    A trunk's descendants follow it directly, depth first, and their positions continue from its end. Only with
    data.share_context=tree does a trunk have targets, or a trunk of its own.
    """

    start: int
    length: int
    trunk: int | None = None

    @property
    def stop(self) -> int:
        return self.start + self.length


class ExampleInfo(NamedTuple):
    source: str  # file:line
    tokens: int  # its length alone, trunk included
    part: int = 0  # which of the record's examples this is: its question, or 0 for chosen and 1.. for rejected


class StepInfo(NamedTuple):
    """The whole step, over all ranks and micro-batches. Every rank works it out alone, to the same figures."""

    number: int  # from 1
    examples: int  # or pairs, if the task is paired
    tokens: int  # computed: a trunk once a row, and no padding
    supervised_tokens: int  # the sum of the targets' weights; under a score head, the scored examples
    attended: int  # (query, key) pairs of full causal attention
    position: dict[str, Any]  # small and JSON: a RowStream given this resumes at the next step


class MicroBatch(TypedDict):
    """The micro-batch is its rows end to end, padded to a multiple of `sp`: `sp` tokens of padding if it has no rows.

    Padding lies in no segment. The first three tensors are this rank's slice, int64 [1, padded length / sp]; all else
    describes the whole micro-batch, and is the same on the ranks that share it.
    """

    input_ids: Tensor
    position_ids: Tensor
    shift_labels: Tensor  # the token that each position predicts, or IGNORE; all IGNORE under a score head
    segments: tuple[Segment, ...]
    targets: Tensor  # int64 [n], ascending: positions that have a label, or a score (an example's last token)
    target_examples: Tensor  # int64 [n]: each target's index into `examples`; in a tree, one of those that have it
    target_weights: Tensor  # int64 [n]: how often each counts in the loss; 1, but for data.share_context=tree
    examples: tuple[ExampleInfo, ...]
    example_targets: Tensor  # int64 [r, 3]: (example, start, stop), for each run of `targets` that an example has
    digests: Tensor  # int64 [examples]: a hash of each one's tokens and labels
    reference: Tensor  # float64 [examples]: a reference model's log-probabilities; zeros until a run fills them in
    columns: dict[str, Tensor]  # float64: each `Task.columns` entry, [examples] or [supervised tokens of all examples]
    pairs: Tensor  # int64 [p, 2]: (chosen, rejected) indexes into `examples`; empty unless the task is paired
    step: StepInfo
    step_chosen_tokens: int  # the supervised tokens of the chosen answers of all the step's pairs
    ends_step: bool  # this is the step's last micro-batch
