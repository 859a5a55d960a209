"""`ulysft eval`: evaluation without a run around it."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.data import report
from ulysft.model.hf.frozen_model import frozen_model
from ulysft.tasks import Task
from ulysft.training import model_source
from ulysft.training.evaluation import evaluate, summarize
from ulysft.training.reference import Reference
from ulysft.training.run import Run, join_ranks
from ulysft.training.setup import RunSpec


def score(config: Config, output: Path | None = None) -> tuple[Task, dict[str, Any]]:
    """Return the task, and the metrics of `model.name` on the evaluation data. Each result goes to `output`."""
    with join_ranks(config) as ranks, ExitStack() as stack:
        config = ranks.run_on_rank0(partial(model_source.chosen, config))
        path = ranks.run_on_rank0(lambda: model_source.new_file(config, output, "eval"))
        saved, pretrained = ranks.run_on_rank0(
            lambda: frozen_model(stack.enter_context(model_source.as_folder(config)))
        )
        compares = saved.get_task().has_reference
        if compares and not config.dpo.reference:
            saved = saved.with_(dpo={"reference": ranks.run_on_rank0(lambda: model_source.reference_of_run(config))})
        spec = RunSpec.count(saved, ranks, scored=pretrained)
        report.warn_of_reading(spec.corpus)
        with closing(Run(saved, ranks, spec)) as run:
            Reference(run, None).load_run() if compares else run.load()
            results = evaluate(run)

        ranks.run_on_rank0(lambda: model_source.write_results(path, results))
        return spec.task, summarize(spec.task.summarize, results) | {"results": str(path)}
