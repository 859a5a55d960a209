"""`ulysft eval`: evaluation without a run around it."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.data import report
from ulysft.model.saved import as_saved
from ulysft.tasks import TASKS, Task
from ulysft.training import named
from ulysft.training.evaluation import evaluate, summarize
from ulysft.training.reference import Reference
from ulysft.training.run import Run, join_ranks
from ulysft.training.setup import RunSpec


def score(config: Config, output: Path | None = None) -> tuple[Task, dict[str, Any]]:
    """Return the task, and the metrics of `model.name` on the evaluation data. Each result goes to `output`."""
    with join_ranks(config) as ranks, ExitStack() as stack:
        config = ranks.on_first(partial(named.chosen, config))
        path = ranks.on_first(lambda: named.new_file(config, output, "eval"))
        saved, pretrained = ranks.on_first(lambda: as_saved(stack.enter_context(named.as_folder(config))))
        compares = TASKS[saved.task].has_reference
        if compares and not config.dpo.reference:
            saved = saved.with_(dpo={"reference": ranks.on_first(lambda: named.reference_of_run(config))})
        spec = RunSpec.count(saved, ranks, scored=pretrained)
        report.warn_of_reading(spec.corpus)
        with closing(Run(saved, ranks, spec)) as run:
            Reference(run, None).load_run() if compares else run.load()
            results = evaluate(run)

        ranks.on_first(lambda: named.write_results(path, results))
        return spec.task, summarize(spec.task.summarize, results) | {"results": str(path)}
