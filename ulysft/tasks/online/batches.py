"""Turns a step's rollouts into the records of its file, and those into micro-batches.

The records pass through the code that reads rollouts from files, so the file holds exactly what was trained on.
"""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulysft.batch import MicroBatch, StepInfo
from ulysft.config import Config
from ulysft.data.cache.chunks import join_chunks
from ulysft.data.cache.encoder import Encoder
from ulysft.data.packing.order import Row, assign_rows
from ulysft.data.packing.slicing import slice_rows
from ulysft.data.row_plan import plan_rows
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.find import source_options
from ulysft.data.sources.records import TRAIN, Record
from ulysft.data.streaming.windows import cache_in_memory
from ulysft.runtime import disk
from ulysft.tasks.online.rewards import Group
from ulysft.training.run import Run

RolloutRecord = dict[str, Any]


def rollout_records(
    groups: Sequence[Group], rewards: Sequence[Sequence[float]], step: int, policy_step: int
) -> Iterator[RolloutRecord]:
    """Yield a record for each rollout of a step. Each holds a copy of its prompt's tokens."""
    for index, (group, group_rewards) in enumerate(zip(groups, rewards, strict=True)):
        prompt_ids = np.array(group.prompt.ids, np.int32)
        for rollout, reward in zip(group.rollouts, group_rewards, strict=True):
            yield ({} if group.record_id is None else {"id": group.record_id}) | {
                "group": f"{step}-{index}",
                "reward": reward,
                "completion_text": rollout.text,
                "prompt_source": group.prompt.source,
                "policy_step": policy_step,
                "logprobs": rollout.log_probs,
                "input_ids": np.append(prompt_ids, np.array(rollout.token_ids, np.int32)),
                "completion_mask": np.append(np.zeros(len(prompt_ids), np.int8), np.array(rollout.is_sampled, np.int8)),
            }


def write_records(path: Path, records: Sequence[RolloutRecord]) -> None:
    with disk.writing(path):
        path.parent.mkdir(exist_ok=True)
        with disk.temporary_path(path).open("w", encoding="utf-8", errors="backslashreplace") as file:
            for record in records:
                file.write(json.dumps(record, separators=(",", ":"), ensure_ascii=False, default=np.ndarray.tolist))
                file.write("\n")
        disk.commit(path)


def make_micro_batches(
    run: Run, records: Sequence[RolloutRecord], path: Path, position: dict[str, Any]
) -> list[MicroBatch]:
    """Return this rank's micro-batches for the records of the file `path`. There is always one, even if it is empty."""
    spec, plan = run.spec, run.plan
    config = _settings_for_rollouts(run.config, spec.corpus.seq_len)
    task = config.get_task()
    file = SourceFile(str(path), str(path), "json", options=source_options(config.data, config))
    encoder = Encoder(config, spec.corpus.vocabulary, spec.pretrained, [file], copy_ids=True)
    chunk = join_chunks([encoder([Record(0, line, 0, 0, record) for line, record in enumerate(records, 1)])])
    teaches_nothing = task.compute_advantages(chunk.task_columns, chunk.table)
    cache = cache_in_memory(chunk, encoder)

    rows = []
    if not teaches_nothing.all():
        planned_rows = plan_rows(cache, config, spec.pretrained, TRAIN, excluded=teaches_nothing).train
        rows = [Row.from_rows(cache, planned_rows, index) for index in range(planned_rows.size)]
    # As in TRL, the loss is averaged over all rollouts, including those that add nothing and are not computed.
    step = StepInfo(
        number=position["step"],
        examples=len(records),
        tokens=sum(row.tokens for row in rows),
        supervised_tokens=int(cache.table["targets"].sum()),
        attended=sum(row.attended for row in rows),
        position=position,
    )
    rounds = max(1, math.ceil(len(rows) / (plan.micro_batch_size * plan.data_parallel)))
    return [
        slice_rows(rows_by_group[spec.topology.dp_rank], task, spec.topology, step, 0, ends_step=index == rounds - 1)
        for index, rows_by_group in enumerate(assign_rows(rows, plan.data_parallel, plan.micro_batch_size, rounds))
    ]


def _settings_for_rollouts(config: Config, seq_len: int) -> Config:
    """Return the settings of a run that reads the rollouts from files. Most `data` settings are for the prompts."""
    share_context = "tree" if config.data.share_context == "auto" else config.data.share_context
    data = {"seq_len": seq_len, "packing": config.data.packing, "share_context": share_context}
    grpo = config.grpo.model_dump(exclude={"reward", "rollout", "num_generations"})
    return Config.model_validate({"task": "grpo", "data": data, "grpo": grpo})
