"""The output head, as a task's loss sees it. A loss is a sum times a weight, never a mean over what one rank holds."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ulysft.batch import MicroBatch, targets_by_example_token
from ulysft.errors import UserError
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.base import accum_dtype
from ulysft.model.loss import Divergence
from ulysft.tasks import Task


class HeadAtTargets:
    """Implements `tasks.base.Head`, which documents the methods, for one micro-batch.

    Make it before the layers run. It copies what the loss needs to the device, and a later copy would have to wait for
    them. Set `hidden_states` once they have run.
    """

    hidden_states: Tensor  # The last layer's output at this rank's targets.

    def __init__(
        self,
        module: Any,
        batch: MicroBatch,
        scale: float,
        labels: Tensor,
        first_target: int,
        sp_group: SequenceParallelGroup,
    ) -> None:
        """`scale` multiplies the summed loss. `first_target` counts the targets that are on earlier ranks."""
        device = labels.device
        self._module = module
        self._scale = scale
        self._has_gathered = False
        self._has_given_share = False
        self._first_target = first_target
        self._sp_group = sp_group
        self._num_targets = len(batch["targets"])
        self._num_examples = len(batch["examples"])
        self._target_weights = batch["target_weights"].to(device)
        self._host_example_targets = batch["example_targets"]
        self._example_targets = batch["example_targets"].to(device)
        self.labels = labels
        self.pairs = batch["pairs"].to(device)
        self.reference = batch["reference"].to(device)
        self.columns: Mapping[str, Tensor] = {name: values.to(device) for name, values in batch["columns"].items()}
        self._token_order: Tensor | None = None
        self._teacher = batch.get("teacher")  # A user's own batches may lack the key.
        if self._teacher is not None:
            self._teacher = self._teacher._replace(hidden_states=self._teacher.hidden_states.to(device))
        self.outputs: dict[str, Tensor] = {}  # What has been computed for this rank's targets, for `Task.results`.

    def prepare_token_order(self) -> Tensor:
        """Copy the indexes for `by_example_token` to the device, unless they are there already, and return them."""
        if self._token_order is None:
            self._token_order = targets_by_example_token(self._host_example_targets).to(self.labels.device)
        return self._token_order

    def compute_loss(self, task: Task, batch: MicroBatch) -> Tensor:
        """Call the task's loss. Refuse the mistakes in it that would otherwise give wrong values without an error."""
        loss = task.loss(self, batch)
        subject = f"{type(task).__name__}.loss"
        hint = "Collect the values of all targets with head.gather, sum them, and return head.share(total)."
        if not isinstance(loss, Tensor) or loss.ndim:
            returned = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(f"{subject} returned {returned}, but it must return a scalar tensor.", hint)
        if not self._has_given_share:
            raise UserError(
                f"{subject} does not call head.gather and then head.share, so its value would depend on the number of "
                "ranks and micro-batches.",
                hint,
            )
        if self.hidden_states.requires_grad and not loss.requires_grad:
            raise UserError(
                f"{subject} returned a tensor without a gradient.",
                "Compute the loss from the values that the head returns, and do not detach them.",
            )
        return loss

    def cross_entropy(self) -> Tensor:
        return self._share_of_mean_loss()

    def divergence_from_teacher(self, *, reverse: bool) -> Tensor:
        if self._teacher is None:
            raise UserError("The loss asks for a teacher, but the task has none.", "Use head.cross_entropy instead.")
        return self._share_of_mean_loss(Divergence(self._teacher, reverse))

    def _share_of_mean_loss(self, divergence: Divergence | None = None) -> Tensor:
        self._has_given_share = True
        # In a tree, a target counts once for each example that supervises it.
        counts = self._target_weights[self._first_target : self._first_target + len(self.hidden_states)]
        weights = counts.to(accum_dtype(self.hidden_states.dtype)) * self._scale
        total, losses, predictions = self._module(
            self.hidden_states, labels=self.labels, weights=weights, divergence=divergence
        )
        self.outputs |= {"losses": losses, "predictions": predictions, "labels": self.labels}
        return total

    def token_losses(self) -> Tensor:
        losses, predictions = self._module(self.hidden_states, labels=self.labels, weights=None)
        self.outputs |= {"losses": losses, "predictions": predictions, "labels": self.labels}
        return losses

    def scores(self) -> Tensor:
        self.outputs["scores"] = self._module(self.hidden_states)[:, 0]
        return self.outputs["scores"]

    def logits(self) -> Tensor:
        self.outputs["logits"] = self._module(self.hidden_states)
        return self.outputs["logits"]

    def gather(self, local_values: Tensor) -> Tensor:
        self._has_gathered = True
        # Each rank puts its values in their places among zeros, so that the sum over the ranks joins them.
        padding: tuple[int, ...] = (self._first_target, self._num_targets - self._first_target - len(local_values))
        padding = (0, 0) * (local_values.ndim - 1) + padding  # `pad` takes the last dimension first.
        placed = nn.functional.pad(local_values.to(accum_dtype(self.hidden_states.dtype)), padding)
        if not self._num_targets:
            return placed
        # The second term is zero, and carries the gradient back to this rank's values.
        return self._sp_group.sum(placed.detach().clone()) + (placed - placed.detach())

    def sum_by_example(self, gathered: Tensor) -> Tensor:
        # A loss may subtract nearly equal sums over thousands of tokens, so these are in float64.
        running_total = nn.functional.pad(gathered.double().cumsum(0), (1, 0))
        examples, starts, stops = self._example_targets.T
        sums = running_total.new_zeros(self._num_examples)
        return sums.index_add(0, examples, running_total[stops] - running_total[starts])

    def by_example_token(self, gathered: Tensor) -> Tensor:
        return gathered[self.prepare_token_order()]

    def share(self, loss: Tensor) -> Tensor:
        self._has_given_share |= self._has_gathered
        loss = loss * self._scale
        # The value is divided among the ranks. The gradient is not, since each rank's reaches only its own targets.
        return loss.detach() / self._sp_group.size + (loss - loss.detach())
