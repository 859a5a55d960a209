"""From the settings to a file of answers, in one process and without DeepSpeed's engine."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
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
from ulysft.generation.prompts import Prompt, by_tokens, prompts_of
from ulysft.log import logger
from ulysft.model.hf.frozen_model import frozen_model
from ulysft.model.hf.loading import choose_dtype, load_model
from ulysft.pretrained.model_config import Pretrained, stop_tokens
from ulysft.tasks.base import Result
from ulysft.training import model_source
from ulysft.training.evaluation import summarize
from ulysft.units import format_duration
from ulysft.versions import require_supported

FEWEST_NEW_TOKENS = 32
SHOWN_TOKENS = 48  # of the prompt's end, in a result
REPORT_EVERY = 30.0  # seconds


def generate(
    config: Config, output: Path | None, *, max_new_tokens: int | None, chunk: int, limit: int | None
) -> tuple[dict[str, Any], list[Result]]:
    """The figures, and each answer's result, which goes to `output` too."""
    task = config.get_task()
    if not task.learns_to_stop:
        hint = "Score it with `ulysft eval`" + ", or set task=sft, with data that has answers." * (
            not task.has_score_head
        )
        raise UserError(f"task={config.task} has no answers to generate.", hint.rstrip(".") + ".")
    config = model_source.chosen(config)
    path = model_source.new_file(config, output, "generate")
    with ExitStack() as stack:
        saved, pretrained = frozen_model(stack.enter_context(model_source.as_folder(config)))
        if pretrained.has_score_head:
            problem = f"{pretrained.label} is a reward model, which writes no answers."
            raise UserError(problem, "Score it with `ulysft eval`.")
        verify_model(pretrained)
        corpus = open_corpus(saved, progress=True, pretrained=pretrained, eval_only=True)
        assert corpus.evaluation is not None
        for warning in report.dropped_and_trimmed(report.figures(corpus)):
            logger.warning(warning)
        report.warn_of_reading(corpus)
        prompts = list(islice(prompts_of(corpus.evaluation, paired=task.paired), limit))
        own = stop_tokens(pretrained.generation_config()) or stop_tokens(pretrained.text)
        stops = [*dict.fromkeys([*own, *corpus.evaluation.meta["stops"]])]
        most = max_new_tokens or max(FEWEST_NEW_TOKENS, 2 * max(len(prompt.answer) for prompt in prompts))
        model = f"{model_source.model_path(config)}{f' on {pretrained.name}' * bool(pretrained.adapter)}"
        logger.info(f"Generating with {model}. Answers: {len(prompts):,}, of up to {most:,} tokens.")
        found: dict[int, Result] = {}
        try:
            decoder = Decoder(_load(saved, pretrained), pretrained, stops, most, chunk)
            for number, written in _with_progress(decoder, prompts):
                found[number] = _result(prompts[number], written, stops, corpus.vocabulary)
        except torch.OutOfMemoryError:
            hint = "Lower --chunk, or show it more GPUs: it holds the whole model and one document's keys and values."
            raise Failure("Out of GPU memory.", hint) from None
        finally:
            if results := [found[number] for number in sorted(found)]:
                model_source.write_results(path, results)
            if 0 < len(results) < len(prompts):
                logger.warning(f"{path} has only {len(results):,} of the {len(prompts):,} answers.")
    counts = {"prompt_tokens": sum(prompt.length for prompt in prompts), "prompt_tokens_read": decoder.read}
    counts |= {"max_new_tokens": most, "cut_off": sum(not result["stopped"] for result in results)}
    return summarize(metrics.summarize, results) | counts | {"results": str(path)}, results


def _load(config: Config, pretrained: Pretrained) -> Any:
    if config.model.load_in_4bit:
        require_supported("qlora")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = load_model(config, pretrained, choose_dtype(config, device), spread=torch.cuda.device_count() > 1)
    if any(parameter.is_meta for parameter in model.parameters()):  # Transformers has left them on the host
        raise torch.OutOfMemoryError
    return model.eval()


def _with_progress(decoder: Decoder, prompts: list[Prompt]) -> Iterator[tuple[int, list[int]]]:
    order = by_tokens(prompts)
    began = said = time.monotonic()
    for done, answer in enumerate(zip(order, decoder.answers([prompts[n] for n in order]), strict=True), 1):
        yield answer
        if (now := time.monotonic()) - said >= REPORT_EVERY:
            left, said = (now - began) / done * (len(order) - done), now
            logger.info(f"answer {done:,}/{len(order):,}  {format_duration(left)} left")


def _result(prompt: Prompt, written: list[int], stops: list[int], vocabulary: Vocabulary) -> Result:
    row = prompt.store.table[prompt.example]
    generated, expected = (
        vocabulary.decode(ids[:-1] if ids[-1] in stops else ids) for ids in (written, prompt.answer.tolist())
    )
    return {
        "source": prompt.store.source(prompt.example),
        "part": int(row["part"]),
        "turn": prompt.turn,
        "tokens": prompt.length + len(prompt.answer),
        "prompt_end": vocabulary.decode(prompt.ids[-SHOWN_TOKENS:].tolist()),
        "expected": expected,
        "generated": generated,
        "stopped": written[-1] in stops,
        "exact_match": metrics.exact_match(generated, expected),
        "token_f1": metrics.token_f1(generated, expected),
    }
