"""`ulysft generate` and `ulysft.generate`: writes a model's answers, in one process and without DeepSpeed's engine."""

import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ulysft.config import Config
from ulysft.data import report
from ulysft.data.corpus import open_corpus
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import Failure, UserError
from ulysft.export.verification import verify_model
from ulysft.generation import metrics
from ulysft.generation.decoding import Decoder
from ulysft.generation.prompts import Prompt, evaluation_prompts, order_by_tokens
from ulysft.log import logger
from ulysft.model.hf.frozen_model import FrozenModel, frozen_model
from ulysft.model.hf.loading import choose_dtype, load_model
from ulysft.tasks import suggest_tasks
from ulysft.tasks.base import Result
from ulysft.training import model_source, result_files
from ulysft.training.inputs import require_config, with_datasets
from ulysft.training.metrics.breakdowns import summarize_by_length
from ulysft.units import format_count, format_duration
from ulysft.versions import require_supported

MIN_DEFAULT_NEW_TOKENS = 32
PROMPT_END_TOKENS = 48  # A result shows this many tokens of its prompt's end.
REPORT_EVERY_SECONDS = 30.0


def generate(
    config: Config,
    *,
    output: str | os.PathLike[str] | None = None,
    eval_data: Any = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    chunk: int = 1024,
) -> dict[str, Any]:
    """Answer the prompts of the evaluation data greedily, with the model that `model.name` names.

    Returns the metrics that `ulysft generate --json` prints, and under `answers` each answer's result. Those are also
    written to `output`, or to a new file in `output_dir/generate`. `eval_data` is a `datasets.Dataset` that takes the
    place of `data.eval`. The other arguments are the command's flags.
    """
    require_config(config)
    for name, count in (("max_new_tokens", max_new_tokens), ("limit", limit), ("chunk", chunk)):
        if count is not None and not (isinstance(count, int) and count > 0):
            raise UserError(f"{name} is {count!r}.", "Pass a whole number above zero.")
    _require_task_with_answers(config)
    config = model_source.without_superseded_adapter(with_datasets(config, None, eval_data=eval_data))
    path = result_files.choose_results_file(config, output, "generate")
    with model_source.as_model_folder(config) as loadable:
        model = frozen_model(loadable)
        pretrained = model.pretrained
        if pretrained.has_score_head:
            problem = f"{pretrained.display_name} is a reward model, which cannot generate answers."
            raise UserError(problem, "Use `ulysft eval` to evaluate a reward model.")
        verify_model(pretrained)

        corpus = open_corpus(model.config, progress=True, pretrained=pretrained, eval_only=True)
        assert corpus.evaluation is not None
        for warning in report.describe_dropped_and_trimmed(report.corpus_statistics(corpus)):
            logger.warning(warning)
        report.log_reading_warnings(corpus)
        prompts = list(islice(evaluation_prompts(corpus.evaluation, paired=config.get_task().paired), limit))
        stop_ids = pretrained.generation_stop_ids(corpus.evaluation.meta["stops"])
        if max_new_tokens is None:
            max_new_tokens = max(MIN_DEFAULT_NEW_TOKENS, 2 * max(len(prompt.answer) for prompt in prompts))

        base = f" (a LoRA adapter for {pretrained.name})" if pretrained.adapter else ""
        sizes = f"{format_count(len(prompts), 'answer')} of up to {format_count(max_new_tokens, 'token')}"
        logger.info(f"Generating {sizes} with {model_source.model_path(config)}{base}.")
        try:
            decoder = Decoder(_load(model), pretrained, stop_ids, max_new_tokens, chunk)
            answers = _answer_and_write(decoder, prompts, corpus.vocabulary, path)
        except torch.OutOfMemoryError:
            hint = (
                "Lower --chunk, or make more GPUs visible. "
                "The GPUs must hold the full model and the key/value cache of one document."
            )
            raise Failure("Out of GPU memory.", hint) from None

    return summarize_by_length(metrics.summarize, answers) | {
        "prompt_tokens": sum(prompt.length for prompt in prompts),
        "prompt_tokens_read": decoder.prompt_tokens_read,
        "max_new_tokens": max_new_tokens,
        "cut_off": sum(not answer["stopped"] for answer in answers),
        "results": str(path),
        "answers": answers,
    }


def _require_task_with_answers(config: Config) -> None:
    task = config.get_task()
    if task.samples_rollouts:
        problem = "In online training, the data has no answers to compare the generated ones with."
        raise UserError(problem, "Use `ulysft eval`, which samples answers and scores them as training does.")
    if task.learns_to_stop:
        return
    hint = "Evaluate the model with `ulysft eval` instead"
    if not task.has_score_head:
        hint += f", or set {suggest_tasks(lambda other: other.record_formats == 'answers')} and use data with answers"
    raise UserError(f"task={config.task} has no answers to generate.", f"{hint}.")


def _load(model: FrozenModel) -> Any:
    config = model.config
    if config.model.load_in_4bit:
        require_supported("qlora")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loaded = load_model(config, model.pretrained, choose_dtype(config, device), spread=torch.cuda.device_count() > 1)
    if any(parameter.is_meta for parameter in loaded.parameters()):  # Transformers found no room for these on a GPU.
        raise torch.OutOfMemoryError
    return loaded.eval()


def _answer_and_write(decoder: Decoder, prompts: list[Prompt], vocabulary: Vocabulary, path: Path) -> list[Result]:
    """Return a result for each prompt. The file gets the answers so far even if this is interrupted."""
    results_by_index: dict[int, Result] = {}
    try:
        for index, token_ids in _answers_with_progress(decoder, prompts):
            results_by_index[index] = _result(prompts[index], token_ids, decoder.stop_ids, vocabulary)
    finally:
        results = [results_by_index[index] for index in sorted(results_by_index)]
        if results:
            result_files.write_results(path, results)
        if 0 < len(results) < len(prompts):
            logger.warning(
                f"Generation ended early, so {path} has only {len(results):,} of the {len(prompts):,} answers."
            )
    return results


def _answers_with_progress(decoder: Decoder, prompts: list[Prompt]) -> Iterator[tuple[int, list[int]]]:
    """Yield each prompt's index and its answer's tokens, in the order that lets prompts share their prefixes."""
    order = order_by_tokens(prompts)
    answers = decoder.answers([prompts[index] for index in order])
    started = reported_at = time.monotonic()
    for done, (index, token_ids) in enumerate(zip(order, answers, strict=True), 1):
        yield index, token_ids
        now = time.monotonic()
        if now - reported_at >= REPORT_EVERY_SECONDS:
            seconds_left = (now - started) / done * (len(order) - done)
            logger.info(f"answer {done:,}/{len(order):,}  {format_duration(seconds_left)} left")
            reported_at = now


def _result(prompt: Prompt, generated_ids: list[int], stop_ids: list[int], vocabulary: Vocabulary) -> Result:
    def text_without_stop(token_ids: list[int]) -> str:
        return vocabulary.decode(token_ids[:-1] if token_ids[-1] in stop_ids else token_ids)

    generated, expected = text_without_stop(generated_ids), text_without_stop(prompt.answer.tolist())
    return {
        "source": prompt.cache.source(prompt.example),
        "part": int(prompt.cache.table["part"][prompt.example]),
        "turn": prompt.turn,
        "tokens": prompt.length + len(prompt.answer),
        "prompt_end": vocabulary.decode(prompt.ids[-PROMPT_END_TOKENS:].tolist()),
        "expected": expected,
        "generated": generated,
        "stopped": generated_ids[-1] in stop_ids,
        "exact_match": metrics.exact_match(generated, expected),
        "token_f1": metrics.token_f1(generated, expected),
    }
