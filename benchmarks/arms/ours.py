"""ulysft, through the loop that `ulysft train` runs."""

from pathlib import Path

import ulysft
from benchmarks.rank import Turns
from benchmarks.workload import Trial
from ulysft.training.run import Run


def train(trial: Trial, turns: Turns) -> None:
    work = trial.workload
    if trial.tree and not Path(ulysft.__file__).is_relative_to(trial.tree):
        raise RuntimeError(f"{ulysft.__file__} was imported, which is not the version to compare with.")
    with Run(trial.config()) as run:
        turns.ready()
        for record in run.steps():
            if record["examples"] != work.documents * work.questions:
                raise RuntimeError(f"The step has {record['examples']} examples, which is not what the peers have.")
            turns.done(record["loss"], record["grad_norm"])
