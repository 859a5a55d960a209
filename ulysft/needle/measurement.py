"""Measures a grid: checks the model, builds the documents, and asks their questions, from the shortest length up."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.hf.frozen_model import FrozenModel, frozen_model
from ulysft.needle import results
from ulysft.needle.documents import Document, DocumentBuilder
from ulysft.needle.grid import Grid
from ulysft.needle.scoring import Answer, answer_questions, predict_on_ranks
from ulysft.training import model_source
from ulysft.training.run import Run, join_ranks
from ulysft.training.setup import RunSpec
from ulysft.units import format_count, format_duration

# The settings that say which model to run, and how. A run's task and its data have no bearing on the grid.
_MODEL_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("output_dir", "ds_config", "model", "memory"), True),
    "train": {"precision", "sequence_parallel", "micro_batch_size", "timeout"},
}


def measure_grid(config: Config, grid: Grid, output: Path | None) -> dict[str, Any]:
    """Measure `model.name`, and return what the result file holds. Under a launcher, every rank calls this.

    The file is written again after each length, so that a failure at a longer one loses nothing.
    """
    with join_ranks(config) as ranks, ExitStack() as stack:
        config = ranks.run_on_rank0(lambda: model_source.without_superseded_adapter(config))
        path = ranks.run_on_rank0(lambda: results.choose_file(config, output))
        model = ranks.run_on_rank0(lambda: stack.enter_context(open_model(config, grid.lengths[-1])))
        documents_by_length = ranks.run_on_rank0(lambda: _build_documents(grid, config, model))
        run = stack.enter_context(loaded_run(model, ranks, grid.lengths[-1]))

        answers: list[Answer] = []
        for length, documents in documents_by_length.items():
            started_at = time.monotonic()
            new_answers = answer_questions(documents, run.spec.corpus.vocabulary, partial(predict_on_ranks, run))
            answers += new_answers
            summary = results.summarize(grid, str(model_source.model_path(config)), answers, path)
            ranks.run_on_rank0(partial(results.write_file, path, summary))
            logger.info(
                f"At {length:,} tokens, the model got {sum(answer.correct for answer in new_answers):,} of "
                f"{format_count(len(new_answers), 'answer')} right ({format_count(len(documents), 'document')} in "
                f"{format_duration(time.monotonic() - started_at)}). Saved to {path}."
            )
        return summary


@contextmanager
def open_model(config: Config, longest: int) -> Iterator[FrozenModel]:
    """Describe the model that the settings name, and refuse it if it cannot answer at this length."""
    config = Config.model_validate(config.model_dump(include=_MODEL_SETTINGS, exclude_unset=True))
    with model_source.as_model_folder(config) as loadable_config:
        model = frozen_model(loadable_config)
        if model.pretrained.has_score_head:
            problem = f"{model_source.model_path(config)} has a score head, so it cannot answer questions."
            raise UserError(problem, "Set model.name to a language model.")
        if longest > model.pretrained.max_positions:
            problem = (
                f"--lengths has {longest:,} tokens, but {model_source.model_path(config)} can take at most "
                f"{model.pretrained.max_positions:,}."
            )
            raise UserError(problem, model.pretrained.hint_for_length(longest))
        yield model


@contextmanager
def loaded_run(model: FrozenModel, ranks: Ranks, longest: int) -> Iterator[Run]:
    """Load the model, with the parallelism and the kernels that suit documents of `longest` tokens.

    A run is planned from its data. One row of random tokens stands in for the documents there, and is never evaluated.
    """
    with tempfile.TemporaryDirectory(prefix="ulysft-needle-") as cache_dir:
        data = {"eval": "mock:1", "seq_len": longest, "cache_dir": cache_dir}
        config = model.config.with_(data=data)
        run = Run(config, ranks, RunSpec.resolve(config, ranks, evaluated_model=model.pretrained))
    with closing(run):
        run.load_model()
        run.engine.train(False)
        yield run


def _build_documents(grid: Grid, config: Config, model: FrozenModel) -> dict[int, list[Document]]:
    """Build all documents before the weights load, so that a mistake such as too little text shows early."""
    builder = DocumentBuilder(grid, config, Vocabulary(model.config.model, model.pretrained))
    return {length: builder.build(length) for length in grid.lengths}
