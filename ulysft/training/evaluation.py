"""Scores the evaluation data on the path that training takes. Nothing is generated, and nothing is changed."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ulysft.tasks.base import TOKEN_ID_KEYS, Result, Task
from ulysft.training.run import Run


def evaluate(run: Run) -> list[Result]:
    """A result for each example, or each pair, in file order. All ranks call this, and all get them."""
    results: list[Result] = []
    decode = run.spec.corpus.vocabulary.decode
    run.engine.train(False)
    with torch.no_grad(), run.explaining_memory():
        for batch in run.rows("eval"):
            _, figures = run.engine(batch=batch, scale=1.0)
            if run.spec.topology.sp_rank == 0:
                for result in run.spec.task.results(batch, {name: one.tolist() for name, one in figures.items()}):
                    results.append(result | {key: decode(result[key]) for key in TOKEN_ID_KEYS if key in result})
    run.engine.train(True)
    return sorted((result for some in run.ranks.gather(results) for result in some), key=_file_order)


def summarize(figures: Callable[[Sequence[Result]], dict[str, float]], results: Sequence[Result]) -> dict[str, Any]:
    """The figures of all examples, and under `by_length` those of the examples up to each power of two."""
    lengths: dict[int, list[Result]] = {}
    for result in results:
        lengths.setdefault(2 ** (result["tokens"] - 1).bit_length(), []).append(result)
    by_length = [{"up_to": n, "examples": len(some), **figures(some)} for n, some in sorted(lengths.items())]
    return {"examples": len(results), **figures(results), "by_length": by_length}


def describe(task: Task, figures: dict[str, Any]) -> str:
    return ", ".join(describe_figure(name, figures[name]) for name in ("loss", *task.eval_metrics))


def describe_figure(name: str, value: float) -> str:
    return f"{name.replace('_', ' ')} {value:{'.4f' if name.endswith(('loss', 'margin')) else '.1%'}}"


def _file_order(result: Result) -> tuple[str, int, int]:
    found = re.fullmatch(r"(.*?)(\d*)", result["source"], re.DOTALL)
    assert found is not None
    return found[1], int(found[2] or 0), result["part"]
