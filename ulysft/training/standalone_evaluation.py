"""`ulysft eval` and `ulysft.evaluate`: evaluates a saved model, outside any training run."""

import os
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from ulysft.config import Config
from ulysft.data import report
from ulysft.model.hf.frozen_model import frozen_model
from ulysft.tasks import Task
from ulysft.training import model_source, result_files
from ulysft.training.evaluation import evaluate_run
from ulysft.training.inputs import require_config, with_datasets
from ulysft.training.run import Run, join_ranks
from ulysft.training.setup import RunSpec


class EvaluatedModel(NamedTuple):
    task: Task  # Unless the settings name a task, this follows from the model's head.
    metrics: dict[str, Any]


def evaluate(config: Config, *, output: str | os.PathLike[str] | None = None, eval_data: Any = None) -> dict[str, Any]:
    """Score `model.name` on the evaluation data, and return the metrics that `ulysft eval --json` prints.

    `model.name` may be a model, an adapter, a checkpoint or a run's folder. `eval_data` is a `datasets.Dataset` that
    takes the place of `data.eval`. Each example's result is written to `output`, or to a new file in `output_dir/eval`,
    whose path is in the metrics under `results`. Under a launcher, every rank calls this.
    """
    return evaluate_model(config, output, eval_data).metrics


def evaluate_model(config: Config, output: str | os.PathLike[str] | None, eval_data: Any = None) -> EvaluatedModel:
    require_config(config)
    with join_ranks(config) as ranks, ExitStack() as stack:
        config = with_datasets(config, ranks, eval_data=eval_data)
        config = ranks.run_on_rank0(lambda: model_source.without_superseded_adapter(config))
        results_path = ranks.run_on_rank0(lambda: result_files.choose_results_file(config, output, "eval"))
        frozen = ranks.run_on_rank0(lambda: frozen_model(stack.enter_context(model_source.as_model_folder(config))))
        task, model_path = frozen.config.get_task(), model_source.model_path(config)
        config = ranks.run_on_rank0(lambda: task.config_for_evaluation(frozen.config, model_path))
        spec = RunSpec.resolve(config, ranks, evaluated_model=frozen.pretrained)
        report.log_reading_warnings(spec.corpus)
        with closing(Run(config, ranks, spec)) as run:
            spec.task.before_training(run, None, lambda seconds: None)
            run.load_model()
            evaluation = evaluate_run(run)
        ranks.run_on_rank0(lambda: result_files.write_results(results_path, evaluation.results))
        return EvaluatedModel(spec.task, evaluation.metrics | {"results": str(results_path)})
