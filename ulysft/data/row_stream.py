"""The dataset that a rank iterates over."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from torch.utils.data import IterableDataset, get_worker_info

from ulysft.batch import MicroBatch
from ulysft.config import Config
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.data.packing.order import assign_rows, check_position
from ulysft.data.packing.slicing import slice_rows
from ulysft.errors import UserError
from ulysft.steps import StepPlan
from ulysft.topology import Launch, Topology
from ulysft.units import format_count


class RowStream(IterableDataset[MicroBatch]):
    """This rank's slice of each micro-batch of a run: `plan.grad_accum` of them for each of `plan.max_steps` steps.

    It never communicates: every rank works out the same steps, and takes its own part. Given the `position` of a step,
    it resumes at the next step, on any number of ranks. `split="eval"` makes one pass over the evaluation rows, in
    order. `rank`, `world_size` and `gpus_per_node` default to the launcher's. In a `DataLoader`, set `batch_size=None`.
    """

    def __init__(
        self,
        config: Config,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        gpus_per_node: int | None = None,
        split: Literal["train", "eval"] = "train",
        position: dict[str, Any] | None = None,
        corpus: Corpus | None = None,
        plan: StepPlan | None = None,
    ) -> None:
        if split not in ("train", "eval"):
            raise UserError(f"split is {split!r}.", 'Pass "train" or "eval".')
        launch = Launch.from_environment()
        if rank is None:
            rank = launch.rank
        if world_size is None and plan is None:
            world_size = launch.world_size
            gpus_per_node = gpus_per_node or launch.ranks_per_node
        self.config = config
        self.split = split
        self.position = position
        self.corpus = corpus or open_corpus(config, eval_only=split == "eval" and config.data.train is None)
        self.plan = plan or self.corpus.plan(
            world_size=world_size or 1,
            gpus_per_node=gpus_per_node,
            resumed_rows_per_step=position.get("rows_per_step") if position else None,
        )
        if world_size not in (None, self.plan.world_size):
            raise UserError(
                f"The plan is for {format_count(self.plan.world_size, 'rank')}, but world_size is {world_size}.",
                "Pass a plan that was computed for this world size.",
            )
        self.topology = Topology(rank, self.plan.world_size, self.plan.sequence_parallel)
        if position is not None:
            check_position(position, self.plan.rows_per_step, streaming=config.data.streaming and split == "train")

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.micro_batches(empty=True)

    def micro_batches(self, *, empty: bool) -> Iterator[MicroBatch]:
        """Yield the micro-batches. `empty` says whether to include those in which no rank has a row.

        Only a step that is short of rows, such as the last of an epoch, has such micro-batches.
        """
        plan, topology = self.plan, self.topology
        task = self.config.get_task()
        worker = get_worker_info()
        batches_before = 0
        for step in self.corpus.steps(self.split, plan, self.position):
            step_info = step.info(task)
            chosen_tokens = step.chosen_tokens() if task.paired else 0
            rounds = plan.grad_accum if empty else math.ceil(len(step.rows) / (plan.micro_batch_size * topology.dp))
            for index, rows_by_group in enumerate(assign_rows(step.rows, topology.dp, plan.micro_batch_size, rounds)):
                # A DataLoader asks its workers in turn, so each of them makes every n-th micro-batch.
                if worker is None or (batches_before + index) % worker.num_workers == worker.id:
                    rows = rows_by_group[topology.dp_rank]
                    yield slice_rows(rows, task, topology, step_info, chosen_tokens, ends_step=index == rounds - 1)
            batches_before += rounds
