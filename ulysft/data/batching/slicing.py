"""Lays a micro-batch's rows end to end, and cuts out one rank's slice."""

import numpy as np
import torch

from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.data.batching.order import Row
from ulysft.data.batching.rows import BRANCH, TRUNK
from ulysft.tasks import Task
from ulysft.topology import Topology


def slice_rows(rows: list[Row], task: Task, topology: Topology, step: StepInfo, ends_step: bool) -> MicroBatch:
    total = sum(int(np.sum(row.pieces["stop"] - row.pieces["start"])) for row in rows)
    width = max(1, -(-total // topology.sp))
    low = topology.sp_rank * width
    ids, positions, labels = np.zeros(width, np.int64), np.zeros(width, np.int64), np.full(width, IGNORE, np.int64)
    segments: list[Segment] = []
    examples: list[ExampleInfo] = []
    targets, pairs = [np.empty(0, np.int64)], []
    at = trunk = chosen = 0

    for store, pieces in rows:
        for example, start, stop, seen, count, kind in pieces.tolist():
            length = stop - start
            trunk = len(segments) if kind == TRUNK else trunk
            segments.append(Segment(at, length, trunk if kind == BRANCH else None))
            before = start if kind == BRANCH else 0  # a document that is cut starts anew; a branch continues
            mine = slice(max(at, low) - low, min(at + length, low + width) - low)
            if mine.start < mine.stop:
                skipped, taken = mine.start + low - at, mine.stop - mine.start
                ids[mine] = store.ids(example, start + skipped, start + skipped + taken)
                positions[mine] = np.arange(before + skipped, before + skipped + taken)

            if count:
                described = store.table[example]
                part = int(described["part"])
                if task.paired:
                    chosen = chosen if part else len(examples)
                    pairs += [(chosen, len(examples))] if part else []
                if task.scored:
                    targets.append(np.array([at + length - 1]))
                else:
                    # Shifted on the whole example: the label of a slice's last token lies in the next slice.
                    begin = max(start + seen, int(described["first"]) - 1)
                    following = store.labels_of(example, begin + 1, stop + 1)
                    found = np.flatnonzero(following != IGNORE)
                    targets.append(places := found + (at + begin - start))
                    here = (places >= low) & (places < low + width)
                    labels[places[here] - low] = following[found[here]]
                examples.append(ExampleInfo(store.source(example), before + length, part))
            at += length

    return MicroBatch(
        input_ids=torch.from_numpy(ids)[None],
        position_ids=torch.from_numpy(positions)[None],
        shift_labels=torch.from_numpy(labels)[None],
        segments=tuple(segments),
        targets=torch.from_numpy(np.concatenate(targets)),
        target_examples=torch.from_numpy(np.repeat(np.arange(len(examples)), [len(some) for some in targets[1:]])),
        examples=tuple(examples),
        pairs=torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2),
        step=step,
        ends_step=ends_step,
    )
