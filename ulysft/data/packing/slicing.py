"""Lays a micro-batch's rows end to end, and cuts out one rank's slice."""

import numpy as np
import torch

from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.data.packing.order import Row
from ulysft.data.packing.segments import lay_out
from ulysft.tasks import Task
from ulysft.topology import Topology


def slice_rows(
    rows: list[Row], task: Task, topology: Topology, step: StepInfo, chosen_tokens: int, ends_step: bool
) -> MicroBatch:
    total = sum(int(np.sum(row.pieces["stop"] - row.pieces["start"])) for row in rows)
    width = max(1, -(-total // topology.sp))
    low = topology.sp_rank * width
    ids, positions, labels = np.zeros(width, np.int64), np.zeros(width, np.int64), np.full(width, IGNORE, np.int64)
    segments, examples, digests, pairs = list[Segment](), list[ExampleInfo](), [], []
    targets, owners, weights, runs = ([np.empty(shape, np.int64)] for shape in (0, 0, 0, (0, 3)))
    at = chosen = count = 0

    for row in rows:
        store, laid, first = row.store, lay_out(row, task), len(segments)
        targets.append(places := laid.targets + at)
        owners.append(laid.target_examples + len(examples))
        weights.append(laid.target_weights)
        runs.append(laid.example_targets + np.array([len(examples), count, count]))
        count += len(places)

        for example, start, stop, position, trunk in laid.segments:
            segments.append(segment := Segment(at, stop - start, None if trunk is None else first + trunk))
            begin, end = max(at, low), min(segment.stop, low + width)
            if begin < end:
                ids[begin - low : end - low] = store.ids(example, start + begin - at, start + end - at)
                positions[begin - low : end - low] = np.arange(position + begin - at, position + end - at)
                if not task.has_score_head and len(own := places[slice(*places.searchsorted((begin, end)))]):
                    # Shifted on the whole example: the label of a slice's last token lies in the next slice.
                    following = store.possible_labels(example, start + own[0] + 1 - at, start + own[-1] + 2 - at)
                    labels[own - low] = following[own - own[0]]
            at = segment.stop

        for example, tokens in laid.examples:
            described = store.table[example]
            part = int(described["part"])
            if task.paired:
                chosen = chosen if part else len(examples)
                pairs += [(chosen, len(examples))] if part else []
            examples.append(ExampleInfo(store.source(example), tokens, part))
            digests.append(described["digest"])

    return MicroBatch(
        input_ids=torch.from_numpy(ids)[None],
        position_ids=torch.from_numpy(positions)[None],
        shift_labels=torch.from_numpy(labels)[None],
        segments=tuple(segments),
        targets=torch.from_numpy(np.concatenate(targets)),
        target_examples=torch.from_numpy(np.concatenate(owners)),
        target_weights=torch.from_numpy(np.concatenate(weights)),
        examples=tuple(examples),
        example_targets=torch.from_numpy(np.concatenate(runs)),
        digests=torch.from_numpy(np.array(digests, np.uint64).view(np.int64)),
        reference=torch.zeros(len(examples), dtype=torch.float64),
        columns={},
        pairs=torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2),
        step=step,
        step_chosen_tokens=chosen_tokens,
        ends_step=ends_step,
    )
