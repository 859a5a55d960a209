"""What a run shows and records: the opening summary, progress, metrics.jsonl and TensorBoard. First rank only."""

from __future__ import annotations

import json
import os
import statistics
import textwrap
from collections import deque
from pathlib import Path
from typing import Any

from ulysft.config import to_yaml
from ulysft.config.ds_json import DeepSpeedJson
from ulysft.runtime import disk
from ulysft.training import evaluation
from ulysft.training.run import Run
from ulysft.units import format_duration


def summary(run: Run) -> str:
    config, plan, checked, counted = run.config, run.plan, run.checked, run.counted
    zero, tuning, sizes = DeepSpeedJson.read(config.ds_config), checked.tuning, checked.sizes
    offloaded = {
        "optimizer": zero.offloads_optimizer,
        "weights": zero.offloads_parameters,
        "activations": tuning.offload,
    }
    on_host = ", ".join(name for name, there in offloaded.items() if there)
    empty = plan.micro_batch_size * plan.grad_accum * plan.data_parallel - plan.rows_per_step
    lines = [
        f"Model: {config.model.name}, {sizes.total:,} parameters"
        + (f", of which LoRA trains {sizes.trained:,}" if config.lora.r else ""),
        *counted.corpus.summary(),
        f"Steps: {plan.max_steps:,} of {plan.rows_per_step:,} row{'s' * (plan.rows_per_step > 1)} each"
        + (f", filled up with {empty} empty" if empty else "")
        + f"; learning rate {counted.schedule.peak:g}, {counted.schedule.decay}",
        f"Layout: {plan.data_parallel} data parallel x {plan.sequence_parallel} sequence parallel on "
        f"{run.ranks.device.type}; ZeRO-{zero.stage}" + (f", offloading {on_host}" if on_host else ""),
        f"Kernel: {checked.kernel.title}, {'bf16' if checked.dtype.itemsize == 2 else 'fp32'}; tiles of "
        f"{tuning.tile:,} tokens, head groups {tuning.head_groups}",
        *([f"Memory: about {checked.footprint.describe()}"] if checked.footprint else []),
        f"Output: {config.output_dir}",
    ]
    return "\n".join(lines)


class Logs:
    """metrics.jsonl is the record. On a resume it is cut back to the checkpoint, and TensorBoard is rebuilt from it."""

    def __init__(self, run: Run, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._run, self._folder, self._path = run, folder, folder / "metrics.jsonl"
        self._seconds: deque[float] = deque(maxlen=20)
        earlier = [record for record in _read(self._path) if record["step"] <= run.step]
        self.evaluated = max((record["step"] for record in earlier if "eval_loss" in record), default=None)
        with disk.writing(folder):
            _write_settings(run, folder)
            disk.write_text(self._path, "".join(json.dumps(record) + "\n" for record in earlier))
            for old in (folder / "tensorboard").glob("events.out.tfevents.*.ulysft"):
                old.unlink()
            self._board = SummaryWriter(str(folder / "tensorboard"), flush_secs=10, filename_suffix=".ulysft")
            # Indented, it is a block of code, and TensorBoard does not read the user's text as Markdown.
            self._board.add_text("sample", textwrap.indent(run.counted.corpus.sample(), "    "), 0)
            for record in earlier:
                self._plot(record)

    def step(self, record: dict[str, Any]) -> None:
        self._write(record)
        self._seconds.append(record["seconds"])
        last = self._run.plan.max_steps
        left = format_duration(statistics.fmean(self._seconds) * (last - record["step"]))
        flops = record["flops_per_second"]
        speed = f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:,.1f} GFLOP/s"
        self._run.ranks.say(
            f"step {record['step']:>{len(str(last))}}/{last}  loss {record['loss']:.4f}  grad norm "
            f"{record['grad_norm']:.3g}  lr {record['lr']:.2e}  {record['tokens_per_second']:,.0f} tokens/s  {speed}  "
            f"{left} left"
        )

    def evaluation(self, results: list[evaluation.Result]) -> None:
        step, figures = self._run.step, evaluation.summarize(results)
        with disk.writing(self._folder):
            evaluation.write_results(self._folder / "eval" / f"step-{step}.jsonl", results)
        self._write({"step": step} | {f"eval_{name}": value for name, value in figures.items()})
        self._run.ranks.say(f"evaluation at step {step}: {evaluation.describe(figures)}")

    def close(self) -> None:
        with disk.writing(self._folder):
            self._board.close()

    def _write(self, record: dict[str, Any]) -> None:
        with disk.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())  # no checkpoint is to be ahead of its metrics
            self._plot(record)

    def _plot(self, record: dict[str, Any]) -> None:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, record["step"])


def _read(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if path.exists() else []
    records = []
    for line in lines:  # a kill can leave half a line, always past the last checkpoint
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def _write_settings(run: Run, folder: Path) -> None:
    plan, tuning = run.plan, run.checked.tuning
    exact = plan.rows_per_step == plan.micro_batch_size * plan.grad_accum * plan.data_parallel
    resolved = run.config.with_(
        train={
            "max_steps": plan.max_steps,
            "grad_accum": plan.grad_accum if exact else None,
            "global_batch_size": plan.rows_per_step,
            "sequence_parallel": plan.sequence_parallel,
            "precision": "bf16" if run.checked.dtype.itemsize == 2 else "fp32",
            "lr": run.counted.schedule.peak,
        },
        memory={"tile": tuning.tile, "head_groups": tuning.head_groups, "offload_activations": tuning.offload},
    )
    disk.write_text(folder / "config.yaml", to_yaml(resolved))
    disk.write_text(folder / "ds_config.json", json.dumps(run.ds_config, indent=2) + "\n")
