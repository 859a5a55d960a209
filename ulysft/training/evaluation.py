"""Scores the evaluation data on the same path that training takes. Nothing is generated, and nothing is changed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.batch import ExampleInfo, MicroBatch
from ulysft.errors import UserError
from ulysft.tasks.base import TOKEN_ID_KEYS, Result, Task
from ulysft.training.metrics.breakdowns import LossByPosition, Summarize, summarize_by_group, summarize_by_length
from ulysft.training.run import Run


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    results: list[Result]  # One for each example or pair, in the order of the input.


class _IndexedResult(NamedTuple):
    example: int  # The example's index in the token cache.
    step: int  # This orders the pieces of a document that is cut into rows.
    result: Result


@dataclass
class _SetTotals:
    """What one rank has summed up over the steps of one evaluation set."""

    loss: float = 0.0
    denominator: int = 0  # Only rank 0 counts this, since every rank knows that of the whole step.
    by_position: LossByPosition = field(default_factory=LossByPosition)


def evaluate_run(run: Run) -> Evaluation:
    """Evaluate the model as it is now. All ranks call this, and all get the same answer."""
    sets = run.spec.corpus.evaluation_sets
    assert sets is not None
    summarize: Summarize
    totals: list[tuple[str | None, _SetTotals]] = []
    if run.rollouts is not None:
        indexed = zip(sets.examples.tolist(), run.rollouts.evaluate(), strict=True)
        results = [sets.annotations(example) | result for example, result in indexed]
        summarize = run.rollouts.summarize
    else:
        results, totals = _score_evaluation_data(run)
        summarize = partial(summarize_task, run.spec.task)

    metrics = _metrics(run, summarize, results, [total for _, total in totals])
    if sets.names:
        metrics["sets"] = sets.names
    for name in sets.names:
        results_of_set = [result for result in results if result.get("set") == name]
        totals_of_set = [total for set_name, total in totals if set_name == name]
        metrics_of_set = _metrics(run, summarize, results_of_set, totals_of_set)
        metrics |= {f"{name}_{key}": value for key, value in metrics_of_set.items()}
    return Evaluation(metrics, results)


def _score_evaluation_data(run: Run) -> tuple[list[Result], list[tuple[str | None, _SetTotals]]]:
    """Return the results in the input's order, and each rank's totals for each set."""
    task, sets, decode = run.spec.task, run.spec.corpus.evaluation_sets, run.spec.corpus.vocabulary.decode
    assert sets is not None
    steps = sets.plan_steps(run.plan.rows_per_step)
    local_results: list[_IndexedResult] = []
    local_totals: dict[str | None, _SetTotals] = defaultdict(_SetTotals)
    for batch, loss, outputs in forward_passes(run, run.micro_batches("eval")):
        step = batch["step"]
        totals = local_totals[steps[step.number - 1].set_name]
        totals.loss += loss
        if batch["ends_step"] and run.ranks.is_rank0:
            totals.denominator += task.denominator(step)
        if run.spec.topology.sp_rank != 0:  # All ranks that share the micro-batch have the same outputs.
            continue
        if task.reports_loss_by_position and "losses" in outputs:
            totals.by_position.add(batch, outputs)
        example_of = _example_finder(task, batch)
        for result in task_results(task, batch, outputs):
            example = example_of(result)
            texts = {key: decode(result[key]) for key in TOKEN_ID_KEYS if key in result}
            local_results.append(_IndexedResult(example, step.number, sets.annotations(example) | result | texts))

    indexed = [result for results_of_rank in run.ranks.gather(local_results) for result in results_of_rank]
    indexed.sort(key=lambda entry: (entry.example, entry.step))
    totals_by_rank = run.ranks.gather(list(local_totals.items()))
    return [entry.result for entry in indexed], [entry for of_rank in totals_by_rank for entry in of_rank]


def forward_passes(
    run: Run, micro_batches: Iterator[MicroBatch]
) -> Iterator[tuple[MicroBatch, float, dict[str, Tensor]]]:
    """Yield each micro-batch with this rank's share of its summed loss, and the head's outputs at all its targets."""
    run.engine.train(False)
    for batch in micro_batches:
        with torch.no_grad(), run.explaining_out_of_memory():
            loss, outputs = run.engine(batch=batch, scale=1.0)
        yield batch, loss.item(), outputs
    run.engine.train(True)


def _example_finder(task: Task, batch: MicroBatch) -> Callable[[Result], int]:
    """Return a function that takes a micro-batch's results in their order, and gives each one's index in the cache."""
    candidates: dict[tuple[str, int], deque[int]] = defaultdict(deque)  # Several records may share a line of a file.
    for example, index in zip(batch["examples"], batch["cache_indexes"].tolist(), strict=True):
        candidates[example.source, example.part].append(index)

    def example_of(result: Result) -> int:
        indexes = candidates[result["source"], result["part"]]
        if not indexes:
            problem = f"{type(task).__name__}.results yielded a result whose source and part are those of no example."
            raise UserError(problem, "Leave the values of example._asdict() unchanged.")
        return indexes.popleft() if len(indexes) > 1 else indexes[0]

    return example_of


def _metrics(run: Run, summarize: Summarize, results: list[Result], totals: list[_SetTotals]) -> dict[str, Any]:
    """Return the metrics of one evaluation set or of all the data, with their breakdowns."""
    task, group_by = run.spec.task, run.config.train.eval_group_by
    metrics = summarize_by_length(summarize, results)
    if "loss" not in metrics:  # The task cannot say what each example's share of its loss is.
        metrics["loss"] = sum(total.loss for total in totals) / max(1, sum(total.denominator for total in totals))
    by_position = LossByPosition.combine(total.by_position for total in totals).summarize(task.cross_entropy_key)
    if by_position:
        metrics["by_position"] = by_position
    if group_by:
        metrics["by_group"] = {name: summarize_by_group(summarize, results, name) for name in group_by}
    return metrics | task.tabulate(results)


def task_results(task: Task, batch: MicroBatch, outputs: dict[str, Tensor]) -> list[Result]:
    """Copy the head's outputs to the host, and have the task turn them into results."""
    results = list(task.results(batch, {name: values.tolist() for name, values in outputs.items()}))
    if any(key not in result for result in results for key in ExampleInfo._fields):
        keys = ", ".join(ExampleInfo._fields)
        problem = f"{type(task).__name__}.results yielded a result that lacks one of the required keys {keys}."
        raise UserError(problem, 'Start each result from example._asdict(), where example is in batch["examples"].')
    return results


def summarize_task(task: Task, results: Sequence[Result], required: Sequence[str] | None = None) -> dict[str, float]:
    """Reduce results to the task's metrics, which must include the `required` ones, or else all that it declares."""
    metrics = task.summarize(results)
    for name in required or (*task.eval_metrics, *task.step_metrics):
        if name not in metrics and name not in task.optional_metrics:
            problem = f"{type(task).__name__}.summarize did not return the metric {name}, which the task declares."
            raise UserError(problem, f"Return {name}, or remove it from the task's eval_metrics and step_metrics.")
    return metrics
