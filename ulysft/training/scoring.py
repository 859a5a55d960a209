"""`ulysft eval`: evaluation without a run around it."""

from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from ulysft.checkpoint.log_probs import read_record
from ulysft.config import Config
from ulysft.data import report
from ulysft.errors import UserError
from ulysft.model.saved import as_saved, saved_reference
from ulysft.tasks import TASKS
from ulysft.training.evaluation import evaluate, summarize, write_results
from ulysft.training.reference import Reference
from ulysft.training.run import Run, join_ranks
from ulysft.training.setup import RunSpec


def score(config: Config, output: Path | None = None) -> dict[str, Any]:
    """The figures of `model.name` on the evaluation data. Each example's result goes to `output`."""
    with join_ranks(config) as ranks:
        path = ranks.on_first(lambda: _new_file(config, output))
        saved, pretrained, adapter = ranks.on_first(lambda: as_saved(config))
        compares = TASKS[config.task].has_reference
        if compares and not config.dpo.reference:
            saved = saved.with_(dpo={"reference": ranks.on_first(lambda: _reference_of_run(config))})
        spec = RunSpec.count(saved, ranks, scored=pretrained)
        report.warn_of_reading(spec.corpus)
        with closing(Run(saved, ranks, spec, adapter=adapter)) as run:
            Reference(run, None).load_run() if compares else run.load()
            results = evaluate(run)

        ranks.on_first(lambda: write_results(path, results))
        return summarize(spec.task, results) | {"results": str(path)}


def _reference_of_run(config: Config) -> str:
    """The reference of the run in whose folder the model lies, if that is still as the run saw it."""
    record, problem = read_record(Path(config.model.name or "").resolve().parent), "is not known"
    if weights := record and (record["model"]["adapter"] or record["model"]["weights"]):
        if saved_reference(config.with_(dpo={"reference": record["name"]})).digest() == weights:
            return record["name"]
        problem = f"was {record['name']}, which has other weights now"
    raise UserError(
        f"Rewards are measured against a reference model, and that of {config.model.name} {problem}.",
        "Set dpo.reference to the model that its training began with.",
    )


def _new_file(config: Config, output: Path | None) -> Path:
    if output is not None:
        if output.exists():
            raise UserError(f"{output} exists.", "Name a new file with --output, or remove that one.")
        return output
    name = Path(config.model.name or "model").name
    options = (Path(config.output_dir) / "eval" / f"{name}{f'-{n}' if n > 1 else ''}.jsonl" for n in count(1))
    return next(path for path in options if not path.exists())
