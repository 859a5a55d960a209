"""What the data hands to the model: one rank's part of a micro-batch. `ulysft.RowStream` yields these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

if TYPE_CHECKING:
    from torch import Tensor

IGNORE = -100  # The label of a position that is not learned, as in Transformers.


class Segment(NamedTuple):
    """Consecutive tokens that attend causally to each other, and fully to their shared prefix, if they have one.

    The segments that continue a shared prefix follow it directly, depth first, and their positions continue from its
    end. Only in a tree (see data.share_context) can a shared prefix have targets, or a shared prefix of its own.
    """

    start: int  # This counts from the beginning of the whole micro-batch.
    length: int
    trunk: int | None = None  # The index of the segment that is this one's shared prefix.

    @property
    def stop(self) -> int:
        return self.start + self.length


def position_offsets(segments: Sequence[Segment]) -> list[int]:
    """Return, for each segment, what to add to a token's index to get the number of keys that precede it."""
    prefix_lengths: list[int] = []
    for segment in segments:
        parent = segment.trunk
        prefix_lengths.append(0 if parent is None else prefix_lengths[parent] + segments[parent].length)
    return [length - segment.start for length, segment in zip(prefix_lengths, segments, strict=True)]


class ExampleInfo(NamedTuple):
    """Where an example of a micro-batch comes from."""

    source: str  # Its record's file and line.
    tokens: int  # The length that it would have alone, with its shared prefix.
    part: int = 0  # Which of its record's examples it is: the question's number, or 0 for chosen and more for rejected.


class StepInfo(NamedTuple):
    """The totals of a whole step, over all ranks and micro-batches. Every rank works out the same values by itself."""

    number: int  # The first step is 1.
    examples: int  # For a paired task, this counts pairs.
    tokens: int  # The tokens that are computed. A shared prefix counts once in each row, and padding does not count.
    supervised_tokens: int  # The sum of the targets' weights. Under a score head, this is the number of examples.
    attended: int  # The (query, key) pairs of full causal attention.
    position: dict[str, Any]  # A small JSON value. A `RowStream` that is given it resumes at the next step.


class Teacher(NamedTuple):
    """All that it takes to compute a teacher's logits at this rank's targets."""

    hidden_states: Tensor  # [this rank's targets, the teacher's hidden size]
    weight: Tensor  # This and the bias are those of the teacher's output head.
    bias: Tensor | None
    # The logits are `softcap * tanh(scale * output / softcap)`, or without a cap `scale * output`.
    scale: float
    softcap: float | None


class MicroBatch(TypedDict):
    """A micro-batch is its rows laid end to end, and padded to a multiple of `sp`, the sequence-parallel size.

    Padding belongs to no segment. A micro-batch without rows has `sp` tokens of padding. A *target* is a position with
    a label, or under a score head the last token of an example. Tensors are int64 unless a comment says otherwise.
    """

    # This rank's slice. Each has the shape [1, padded length / sp].
    input_ids: Tensor
    position_ids: Tensor
    shift_labels: Tensor  # The token that each position should predict, or IGNORE. A score head has no labels.

    # The rest describes the whole micro-batch, and is the same on all ranks that share it.
    segments: tuple[Segment, ...]
    targets: Tensor  # [targets]: their offsets in the micro-batch, in ascending order.
    target_examples: Tensor  # [targets]: an index into `examples`. In a tree it is one of those that have the target.
    target_weights: Tensor  # [targets]: how often each counts in the loss. This is 1 except in a tree.
    examples: tuple[ExampleInfo, ...]
    example_ends: Tensor  # [examples]: the offset after each example's last token.
    cache_indexes: Tensor  # [examples]: the number of each example in its token cache, which is in the files' order.
    example_targets: Tensor  # [ranges, 3]: (example, start, stop) for each range of `targets` that an example has.
    digests: Tensor  # [examples]: a hash of each example's tokens and labels.
    # The values of each of the task's columns, in float64. A per-example column has the shape [examples]. A per-token
    # column has a value for each supervised token of each example, example by example.
    columns: dict[str, Tensor]
    # [examples], in float64: the log-probabilities under the task's reference model. They are zero until a run fills
    # them in.
    reference: Tensor
    teacher: Teacher | None  # A run fills this in for a task that has a teacher.
    pairs: Tensor  # [pairs, 2]: the indexes of a chosen and a rejected example. It is empty unless the task is paired.
    step: StepInfo
    step_chosen_tokens: int  # The supervised tokens of the chosen answers of all the step's pairs.
    ends_step: bool  # Whether this is the step's last micro-batch.


def targets_by_example_token(example_targets: Tensor) -> Tensor:
    """Return the index of the target at each supervised token of each example, in the order of a per-token column."""
    examples, starts, stops = example_targets.T
    by_start = starts.argsort(stable=True)
    order = by_start[examples[by_start].argsort(stable=True)]
    starts, lengths = starts[order], (stops - starts)[order]
    tokens_before = lengths.cumsum(0) - lengths
    shifts = (starts - tokens_before).repeat_interleave(lengths)
    return shifts + shifts.new_ones(len(shifts)).cumsum(0) - 1
