"""ulysft, through the step that `ulysft train` takes."""

import time
from itertools import pairwise, repeat
from pathlib import Path
from unittest.mock import patch

import ulysft
from benchmarks.rank import Turns
from benchmarks.workload import Trial
from ulysft.training.run import Run
from ulysft.training.trainer import train_steps


def train(trial: Trial, turns: Turns) -> None:
    work = trial.workload
    if trial.tree and not Path(ulysft.__file__).is_relative_to(trial.tree):
        raise RuntimeError(f"{ulysft.__file__} was imported, which is not the version to compare with.")
    run = Run(trial.config())  # It is never closed, since the harness ends this process.
    reference_seconds = _run_reference_pass(run, trial.folder) if run.spec.has_reference_pass else repeat(0.0)
    run.load_model()
    turns.ready()
    for metrics, seconds in zip(train_steps(run), reference_seconds, strict=False):
        if metrics["examples"] != work.documents * work.questions:
            raise RuntimeError(f"The step has {metrics['examples']} examples, which is not what the peers have.")
        turns.done(metrics["loss"], metrics["grad_norm"], earlier=seconds, tokens=metrics["tokens"])


def train_with_expanded_experts(trial: Trial, turns: Turns) -> None:
    """Expand the frozen experts as they load, and let ZeRO hold and gather them with their layers."""
    with patch("ulysft.planning.parameters.can_pack_experts", return_value=False):
        train(trial, turns)


def _run_reference_pass(run: Run, folder: Path) -> list[float]:
    """Return the seconds that the reference pass took for each step."""
    times = [time.perf_counter()]
    run.spec.task.before_training(run, folder, lambda _: times.append(time.perf_counter()))  # After each micro-batch.
    times[-1] = time.perf_counter()
    return [stop - start for start, stop in pairwise(times[:: run.plan.grad_accum])]
