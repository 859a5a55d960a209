"""`ulysft score` and `ulysft.score`: a model's score for each record, computed on the path that training takes."""

import os
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from ulysft.checkpoint.export_record import export_record_or_none
from ulysft.config import Config
from ulysft.data import report
from ulysft.errors import UserError
from ulysft.log import ProgressLog, logger
from ulysft.model.hf.frozen_model import FrozenModel, frozen_model
from ulysft.scoring.records import RecordCollector
from ulysft.tasks.base import Result
from ulysft.tasks.scoring import Scoring
from ulysft.training import model_source
from ulysft.training.evaluation import forward_passes, task_results
from ulysft.training.inputs import require_config, with_datasets
from ulysft.training.resumable_results import (
    Job,
    ResumableResults,
    choose_resumable_file,
    require_resumable_or_new,
    resumable_results,
)
from ulysft.training.run import Run, join_ranks
from ulysft.training.run_record import model_identity
from ulysft.training.setup import RunSpec
from ulysft.units import format_count


def score(
    config: Config, *, output: str | os.PathLike[str] | None = None, eval_data: Any = None, best: bool = False
) -> dict[str, Any]:
    """Score each record of the evaluation data with the model that `model.name` names, and write the scores to a file.

    Returns what `ulysft score --json` prints: the number of `records`, the number of `lines` that were written, and
    under `results` the path of the file. That is `output`, or a new file in `output_dir/score`. `eval_data` is a
    `datasets.Dataset` that takes the place of `data.eval`. With `best`, the file gets the best record of each group
    instead. Under a launcher, every rank calls this.
    """
    require_config(config)
    with join_ranks(config) as ranks, ExitStack() as stack:
        config = with_datasets(config, ranks, eval_data=eval_data)
        config = ranks.run_on_rank0(lambda: model_source.without_superseded_adapter(config))
        ranks.run_on_rank0(partial(require_resumable_or_new, config, output, "score"))
        model = ranks.run_on_rank0(lambda: _read_model(stack.enter_context(model_source.as_model_folder(config)), best))
        spec = RunSpec.resolve(model.config, ranks, evaluated_model=model.pretrained)
        task, sets = spec.task, spec.corpus.evaluation_sets
        assert isinstance(task, Scoring) and sets is not None
        for warning in report.describe_dropped_and_trimmed(report.corpus_statistics(spec.corpus)):
            logger.warning(warning)
        report.log_reading_warnings(spec.corpus)
        collector = ranks.run_on_all_ranks(lambda: RecordCollector(spec.corpus, task, best=best))

        job = _describe_job(spec, best)
        path = ranks.run_on_rank0(lambda: choose_resumable_file(config, output, "score", job))
        with ExitStack() as file_stack:
            keep_file = partial(file_stack.enter_context, resumable_results(path, job))
            file = ranks.run_on_all_ranks(lambda: keep_file() if ranks.is_rank0 else None)
            done = set().union(*ranks.gather(set(file.done) if file else set()))
            remaining = [item for item in collector.records_of_item if item not in done]
            if done:
                logger.info(f"Resuming {path}, of which {format_count(len(done), 'line')} had been finished.")
            if remaining:
                with closing(Run(spec.config, ranks, spec)) as run:
                    sets.keep_only_rows_of([example for item in remaining for example in collector.examples_of(item)])
                    _score_rows(run, collector, file)
            assert file is None or file.done.keys() == collector.records_of_item.keys()
            ranks.run_on_rank0(file_stack.close)
        records = sum(map(len, collector.records_of_item.values()))
        return {"records": records, "lines": len(collector.records_of_item), "results": str(path)}


def _read_model(config: Config, best: bool) -> FrozenModel:
    """Describe the model, with settings under which it scores. Its head decides how, whatever the task is."""
    config, pretrained = frozen_model(config, infer_task=True)
    config = _ignoring_label_fields(config)
    config = config.with_(train={"eval_group_by": []}).for_scoring(keeps_records=best)
    task = config.get_task()
    if best and not (isinstance(task, Scoring) and task.ranking_key):
        problem = f"--best needs a reward model or a regression model, but {pretrained.display_name} is neither."
        raise UserError(problem, "Set model.name to such a model, or leave out --best.")
    return FrozenModel(config, pretrained)


def _ignoring_label_fields(config: Config) -> Config:
    """Keep the fields that held a classifier's labels out of its input. A field such as `answer` would be read."""
    record = export_record_or_none(model_source.model_path(config))
    section = config.get_task().settings_section
    if not (record and record.run and section):
        return config
    label_fields = record.run.identity.as_json().get(section, {}).get("label_fields", ())
    # A field that the settings map is dealt with already, and ignoring it could hide a document that is nested in it.
    data = config.data
    all_columns = [data.columns, *(source.columns for source in data.sources("eval"))]
    mapped_fields = {path.partition(".")[0] for columns in all_columns for path in columns.values()}
    ignored_fields = {path.partition(".")[0] for path in label_fields} - mapped_fields
    return config.with_(data={"ignore_fields": [*data.ignore_fields, *sorted(ignored_fields)]})


def _describe_job(spec: RunSpec, best: bool) -> Job:
    """Return everything that decides the lines of the file. The number of ranks does not."""
    source = spec.corpus.evaluation
    assert source is not None
    return {
        "the model": model_identity(spec).model_dump(mode="json"),
        "the model's head": spec.task.head_config() if spec.task.has_score_head else None,
        # The token cache's name changes with its files, and with every setting that decides how they are read.
        "the data": [source.folder.name, spec.eval_data_digest, int(source.row_plan.splits.sum())],
        "the sets' names": [entry.name for entry in spec.config.data.sources("eval")],
        "train.precision": spec.config.train.precision,
        "--best": best,
    }


def _score_rows(run: Run, collector: RecordCollector, file: ResumableResults | None) -> None:
    """Run the model over the remaining rows. After each step, rank 0 adds the finished lines to its `file`."""
    sets = run.spec.corpus.evaluation_sets
    assert sets is not None
    steps = len(sets.plan_steps(run.plan.rows_per_step))
    run.load_model()
    progress = ProgressLog("step", steps)
    local_results: list[tuple[int, Result]] = []
    for batch, _, outputs in forward_passes(run, run.micro_batches("eval")):
        if run.spec.topology.sp_rank == 0:  # All ranks that share the micro-batch have the same outputs.
            results = task_results(run.spec.task, batch, outputs)
            local_results += zip(batch["cache_indexes"].tolist(), results, strict=True)
        if not batch["ends_step"]:
            continue
        step_results = [result for of_rank in run.ranks.gather(local_results) for result in of_rank]
        local_results = []
        run.ranks.run_on_rank0(partial(_record_step, step_results, collector, file))
        progress.advance()


def _record_step(results: list[tuple[int, Result]], collector: RecordCollector, file: ResumableResults | None) -> None:
    assert file is not None
    file.add(collector.add(results, file.done))
