"""The log-probability of each example's answer under the reference model, as DPO needs it."""

from typing import Any

import numpy as np
import torch

from ulysft.batch import MicroBatch
from ulysft.tasks.base import sum_by_example
from ulysft.tasks.reference.entries import ReferenceValues
from ulysft.training.run import Run


class LogProbs(ReferenceValues):
    """An entry's key is the digest of its example."""

    name = "reference-log-probs"
    entry_dtype = np.dtype([("key", "<i8"), ("log_prob", "<f8"), ("check", "<i8")])
    description = "each answer's log-probability under the reference model"

    def find(self, digests: np.ndarray) -> np.ndarray | None:
        """Return the log-probabilities, or None unless all are known."""
        places = self.keys.searchsorted(digests)
        if (places < len(self.keys)).all() and (self.keys[places] == digests).all():
            return self.entries["log_prob"][places]
        return None

    def is_known(self, batch: MicroBatch) -> bool:
        return self.find(batch["digests"].numpy()) is not None

    def compute(self, scorer: Run, batch: MicroBatch) -> list[tuple[Any, ...]]:
        _, outputs = scorer.engine(batch=batch, scale=1.0)
        losses = sum_by_example(batch, outputs["losses"].tolist())
        if scorer.spec.topology.sp_rank > 0:  # All ranks that share the micro-batch have the same values.
            return []
        return [(digest, -loss) for digest, loss in zip(batch["digests"].tolist(), losses, strict=True)]

    def fill_in(self, batch: MicroBatch) -> None:
        values = self.find(batch["digests"].numpy())
        if values is None:
            raise KeyError
        batch["reference"] = torch.from_numpy(values)
