"""ulysft, through the loop that `ulysft train` runs."""

from benchmarks.rank import Turns
from benchmarks.workload import Trial
from ulysft.training.run import Run


def train(trial: Trial, turns: Turns) -> None:
    work = trial.workload
    with Run(trial.config()) as run:
        turns.ready()
        for record in run.steps():
            if record["examples"] != work.documents * work.questions:
                raise RuntimeError(f"The step has {record['examples']} examples, which is not what the peers have.")
            turns.done(record["loss"], record["grad_norm"])
