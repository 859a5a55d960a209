"""The dataset that a rank iterates over."""

from collections.abc import Iterator
from itertools import count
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


class RowStream(IterableDataset[MicroBatch]):
    """This rank's slice of each micro-batch of a run: `plan.grad_accum` of them for each of `plan.max_steps` steps.

    It never communicates: every rank works out the same steps, and takes its own part. Given the `position` of a step
    it resumes at the next, on any number of ranks. `split="eval"` makes one pass over the evaluation rows, in order.
    In a `DataLoader`, set `batch_size=None`.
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
            raise UserError(f"split is {split!r}.", "Give train or eval.")
        launch = Launch.from_environment()
        if world_size is None and plan is None:
            world_size, gpus_per_node = launch.world_size, gpus_per_node or launch.ranks_per_node
        self.config, self.split, self.position = config, split, position
        self.corpus = corpus or open_corpus(config, eval_only=split == "eval" and config.data.train is None)
        self.plan = plan or self.corpus.plan(
            world_size=world_size or 1,
            gpus_per_node=gpus_per_node,
            resumed_rows_per_step=position.get("rows_per_step") if position else None,
        )
        if world_size not in (None, self.plan.world_size):
            raise UserError(f"The plan is for {self.plan.world_size} ranks, not {world_size}.", "Make it again.")
        self.topology = Topology(
            launch.rank if rank is None else rank, self.plan.world_size, self.plan.sequence_parallel
        )
        if position is not None:
            check_position(position, self.plan.rows_per_step, config.data.streaming and split == "train")

    def __iter__(self) -> Iterator[MicroBatch]:
        return self.micro_batches(empty=True)

    def micro_batches(self, *, empty: bool) -> Iterator[MicroBatch]:
        """Without `empty`, a step that is short of rows ends with the last micro-batch in which any rank has one."""
        plan, topology, task = self.plan, self.topology, self.config.get_task()
        # A DataLoader asks its workers in turn, so each makes every n-th micro-batch.
        worker, turns = get_worker_info(), count()
        for step in self.corpus.steps(self.split, plan, self.position):
            info, chosen = step.info(task), step.chosen_tokens() if task.paired else 0
            rounds = plan.grad_accum if empty else -(-len(step.rows) // (plan.micro_batch_size * topology.dp))
            for number, rows in enumerate(assign_rows(step.rows, topology.dp, plan.micro_batch_size, rounds), 1):
                if worker is None or next(turns) % worker.num_workers == worker.id:
                    yield slice_rows(rows[topology.dp_rank], task, topology, info, chosen, number == rounds)
