"""Scores the evaluation data on the path that training takes. Nothing is generated, and nothing is changed."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ulysft.batch import MicroBatch
from ulysft.training.run import Run

Result = dict[str, Any]


def evaluate(run: Run) -> list[Result]:
    """A result for each example, or each pair, in file order. All ranks call this, and all get them."""
    results: list[Result] = []
    run.engine.train(False)
    with torch.no_grad(), run.explaining_memory():
        for batch in run.rows("eval"):
            _, *figures = run.engine(batch=batch, weight=1.0)
            found = list(_pairs(batch, *figures) if run.config.task == "reward" else _answers(run, batch, *figures))
            results += found if run.counted.topology.sp_rank == 0 else []
    run.engine.train(True)
    return sorted((result for some in run.ranks.gather(results) for result in some), key=_file_order)


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    """The figures of all examples, and under `by_length` those of the examples up to each power of two."""
    lengths: dict[int, list[Result]] = {}
    for result in results:
        lengths.setdefault(2 ** (result["tokens"] - 1).bit_length(), []).append(result)
    return _figures(results) | {"by_length": [{"up_to": n} | _figures(some) for n, some in sorted(lengths.items())]}


def write_results(path: Path, results: Sequence[Result]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(result) + "\n" for result in results))


def describe(figures: dict[str, Any]) -> str:
    shares = [name for name in ("token_accuracy", "exact_match", "pair_accuracy") if name in figures]
    return f"loss {figures['loss']:.4f}" + "".join(f", {name.replace('_', ' ')} {figures[name]:.1%}" for name in shares)


def _answers(run: Run, batch: MicroBatch, losses: Tensor, correct: Tensor) -> Iterator[Result]:
    peers, width = run.engine.model.peers, batch["input_ids"].shape[1]
    owners = batch["target_examples"][batch["targets"] // width == peers.rank].to(losses.device)
    figures = torch.stack([losses, correct, torch.ones_like(losses)], dim=1).double()
    sums = figures.new_zeros(len(batch["examples"]) + 1, 3).index_add_(0, owners, figures)  # never empty
    for example, (loss, right, count) in zip(batch["examples"], peers.sum(sums).tolist(), strict=False):
        yield example._asdict() | {
            "supervised_tokens": int(count),
            "loss": loss / count,
            "token_accuracy": right / count,
            # Each answer token is the first choice after those before it, so greedy decoding would write them all.
            "exact_match": right == count,
        }


def _pairs(batch: MicroBatch, scores: Tensor) -> Iterator[Result]:
    values, owners = scores.tolist(), batch["target_examples"].tolist()
    for chosen, rejected in batch["pairs"].tolist():
        margin = values[chosen] - values[rejected]
        longer = max(batch["examples"][owners[index]].tokens for index in (chosen, rejected))
        yield batch["examples"][owners[rejected]]._replace(tokens=longer)._asdict() | {
            "loss": max(-margin, 0) + math.log1p(math.exp(-abs(margin))),
            "chosen_score": values[chosen],
            "rejected_score": values[rejected],
            "correct": margin > 0,
        }


def _figures(results: Sequence[Result]) -> dict[str, Any]:
    def mean(key: str, weight: str | None = None) -> float:
        weights = [result[weight] if weight else 1 for result in results]
        return sum(result[key] * n for result, n in zip(results, weights, strict=True)) / sum(weights)

    if "correct" in results[0]:
        return {"examples": len(results), "loss": mean("loss"), "pair_accuracy": mean("correct")}
    return {
        "examples": len(results),
        "loss": mean("loss", "supervised_tokens"),
        "token_accuracy": mean("token_accuracy", "supervised_tokens"),
        "exact_match": mean("exact_match"),
    }


def _file_order(result: Result) -> tuple[str, int, int]:
    found = re.fullmatch(r"(.*?)(\d*)", result["source"], re.DOTALL)
    assert found is not None
    return found[1], int(found[2] or 0), result["part"]
