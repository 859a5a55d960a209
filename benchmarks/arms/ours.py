"""ulysft, through the loop that `ulysft train` runs."""

import time
from itertools import pairwise, repeat
from pathlib import Path

import ulysft
from benchmarks.rank import Turns
from benchmarks.workload import Trial
from ulysft.training.run import Run


def train(trial: Trial, turns: Turns) -> None:
    work = trial.workload
    if trial.tree and not Path(ulysft.__file__).is_relative_to(trial.tree):
        raise RuntimeError(f"{ulysft.__file__} was imported, which is not the version to compare with.")
    run, earlier = Run(trial.config()), repeat(0.0)
    if work.task == "dpo":
        earlier = _load_with_reference(run, trial.folder)
    else:
        run.__enter__()  # the harness ends this process
    turns.ready()
    for record, seconds in zip(run.steps(), earlier, strict=False):
        if record["examples"] != work.documents * work.questions:
            raise RuntimeError(f"The step has {record['examples']} examples, which is not what the peers have.")
        turns.done(record["loss"], record["grad_norm"], earlier=seconds, tokens=record["tokens"])


def _load_with_reference(run: Run, folder: Path) -> list[float]:
    """The seconds that the reference's pass took for each step."""
    from ulysft.training.reference import Reference

    times = [time.perf_counter()]
    Reference(run, folder).load_run(lambda _: times.append(time.perf_counter()))  # it asks after each micro-batch
    times[-1] = time.perf_counter()
    return [stop - start for start, stop in pairwise(times[:: run.plan.grad_accum])]
