"""Measures a training step, and builds its line of metrics.jsonl."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.batch import MicroBatch, StepInfo
from ulysft.checkpoint.metrics_file import Metrics
from ulysft.planning.flops import useful_flops
from ulysft.runtime import host
from ulysft.training.evaluation import summarize_task, task_results
from ulysft.training.run import Run


class _RankReport(NamedTuple):
    peak_memory: int
    targets: int
    seconds: float
    balance_loss: float
    balance_weight: int


class StepMeter:
    """Create a meter as a step begins. It reads nothing back from the device until the step has ended."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._on_gpu = run.ranks.device.type == "cuda"
        self._started = time.perf_counter()
        self._targets = 0
        self._balance_losses: list[Tensor] = []
        self._balance_weight = 0  # The step's own count of tokens may include rollouts that are never computed.
        self._outputs: list[tuple[MicroBatch, dict[str, Tensor]]] = []
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            host.reset_peak_rss()

    def add(self, batch: MicroBatch, outputs: dict[str, Tensor]) -> None:
        """Count a micro-batch. Of the ranks that share it, only the first does."""
        if self._run.spec.topology.sp_rank == 0:
            self._targets += len(batch["targets"])
            if outputs:
                self._outputs.append((batch, outputs))

    def add_balance_loss(self, batch: MicroBatch, total: Tensor) -> None:
        """Count what `BalanceLoss.finish` has returned for a micro-batch."""
        if self._run.spec.topology.sp_rank == 0:
            self._balance_losses.append(total)
            self._balance_weight += int(batch["target_weights"].sum())

    def task_metrics(self) -> dict[str, float]:
        """Return the metrics that the task logs for the step's micro-batches. All ranks call this."""
        task = self._run.spec.task
        if not task.step_metrics:
            return {}
        local_results = [result for batch, outputs in self._outputs for result in task_results(task, batch, outputs)]
        results = [result for results_of_rank in self._run.ranks.gather(local_results) for result in results_of_rank]
        summary = summarize_task(task, results, required=task.step_metrics)
        return {name: summary[name] for name in task.step_metrics if name in summary}

    def metrics(self, step: StepInfo, task_metrics: Metrics, *, loss: float, grad_norm: float, lr: float) -> Metrics:
        """Return the step's line. All ranks call this, and all get the same."""
        run = self._run
        peak_memory = torch.cuda.max_memory_allocated() if self._on_gpu else host.peak_rss()
        local_seconds = time.perf_counter() - self._started
        reports = run.ranks.gather(
            _RankReport(
                peak_memory, self._targets, local_seconds, float(sum(self._balance_losses)), self._balance_weight
            )
        )
        if run.spec.router_aux_loss:
            weight = sum(report.balance_weight for report in reports)
            balance_loss = sum(report.balance_loss for report in reports) / max(1, weight)
            task_metrics = task_metrics | {"router_aux_loss": balance_loss}
        seconds = max(report.seconds for report in reports)
        model = run.engine.model
        flops = useful_flops(
            model.model_spec,
            run.setup.param_counts,
            model.mixers,
            has_lm_head=model.submodules.has_logits,
            tokens=step.tokens,
            attended_pairs=step.attended,
            targets=sum(report.targets for report in reports),
        )
        return {
            "step": step.number,
            "loss": loss,
            **task_metrics,
            "grad_norm": grad_norm,
            "lr": lr,
            "examples": step.examples,
            "tokens": step.tokens,
            "supervised_tokens": step.supervised_tokens,
            "seconds": seconds,
            "peak_memory": max(report.peak_memory for report in reports),
            "tokens_per_second": step.tokens / seconds,
            "flops_per_second": flops / seconds,
            **model.expert_load.pop_metrics(),
        }
