"""The log-probability of each supervised token under the reference model, as GRPO needs it."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulysft.batch import MicroBatch, targets_by_example_token
from ulysft.tasks.base import Column, count_by_example
from ulysft.tasks.reference.target_values import BatchTree, TargetValues, trees_of
from ulysft.training.run import Run


class TokenLogProbs(TargetValues):
    """Fills in `column`. The rollouts that have values in the column `unless_given` need none, and may get NaN."""

    name = "reference-token-log-probs"
    description = "each token's log-probability under the reference model"

    def __init__(self, run: Run, folder: Path | None, column: Column, unless_given: Column | None) -> None:
        super().__init__(run, folder, width=1, dtype=torch.float32)
        self._column = column
        self._unless_given = unless_given

    def further_identity(self) -> dict[str, Any]:
        return {"temperature": self.run.spec.task.temperature, "of_all_rollouts": self._unless_given is None}

    def needed_trees(self, batch: MicroBatch) -> list[BatchTree]:
        trees = trees_of(batch)
        if self._unless_given is None or not trees:
            return trees
        last_tokens = np.cumsum(count_by_example(batch)) - 1
        lacks_values = np.isnan(batch["columns"][self._unless_given.name].numpy()[last_tokens])
        return [tree for tree in trees if lacks_values[tree.examples].any()]

    def compute(self, scorer: Run, batch: MicroBatch) -> list[tuple[Any, ...]]:
        losses, _ = scorer.engine(batch=batch, scale=1.0, read_head=lambda head: head.token_losses())
        return scorer.ranks.run_on_all_ranks(partial(self.write, batch, -losses[:, None]))

    def fill_in(self, batch: MicroBatch) -> None:
        log_probs = self.read(batch, range(len(batch["targets"])))[:, 0].double()
        batch["columns"][self._column.name] = log_probs[targets_by_example_token(batch["example_targets"])]
