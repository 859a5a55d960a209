"""`ulysft generate` and `ulysft.generate`: writes a model's answers, in one process and without DeepSpeed's engine."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, get_args

import torch
import xxhash

from ulysft.config import Config
from ulysft.data.cache.annotations import as_json
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import Failure, UserError
from ulysft.export.verification import verify_model
from ulysft.generation import rating
from ulysft.generation.decoding import Decoder
from ulysft.generation.output import AnswerLineBuilder
from ulysft.generation.prompts import Decoding, Prompt
from ulysft.generation.reading import PromptReader
from ulysft.generation.server import Server, ServerDecoder
from ulysft.log import ProgressLog, logger
from ulysft.model.hf.frozen_model import FrozenModel, frozen_model
from ulysft.model.hf.loading import choose_dtype, load_for_generation
from ulysft.pretrained.weights import weights_digest
from ulysft.runtime import host
from ulysft.tasks.base import Result
from ulysft.tasks.online.rewards import RewardFunction
from ulysft.training import model_source
from ulysft.training.inputs import require_config, with_datasets
from ulysft.training.resumable_results import (
    Job,
    ResumableResults,
    choose_resumable_file,
    require_resumable_or_new,
    resumable_results,
)
from ulysft.units import format_count, parse_duration
from ulysft.versions import require_supported

MIN_DEFAULT_NEW_TOKENS = 32


def generate(
    config: Config,
    *,
    output: str | os.PathLike[str] | None = None,
    eval_data: Any = None,
    prompts: str | Sequence[str] = (),
    samples: int = 1,
    greedy: bool = False,
    keep: rating.Keep = "all",
    reward_function: str | None = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    chunk: int = 1024,
    served_model: str | None = None,
    concurrency: int = 16,
) -> dict[str, Any]:
    """Answer `prompts`, or else those of the evaluation data, with the model that `model.name` names.

    Returns the metrics that `ulysft generate --json` prints, and under `answers` the lines of the file of answers. That
    is `output`, or a new file in `output_dir/generate`. `eval_data` is a `datasets.Dataset` that takes the place of
    `data.eval`. The other arguments are the command's flags.
    """
    require_config(config)
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    _require_counts(samples=samples, max_new_tokens=max_new_tokens, limit=limit, chunk=chunk, concurrency=concurrency)
    _require_prompts(texts, eval_data)
    samples_randomly = _samples_randomly(config, samples, greedy)
    function_name = reward_function or config.get_task().reward_function
    _require_usable_options(config, keep, function_name, served_model)
    config = model_source.without_superseded_adapter(with_datasets(config, None, eval_data=eval_data))
    require_resumable_or_new(config, output, "generate")

    with ExitStack() as stack:
        function = stack.enter_context(closing(RewardFunction(function_name))) if function_name else None
        model = frozen_model(stack.enter_context(model_source.as_model_folder(config)))
        pretrained, model_path = model.pretrained, model_source.model_path(config)
        _require_language_model(model)
        vocabulary = Vocabulary(model.config.model, pretrained)
        reader = PromptReader(
            model.config, pretrained, vocabulary, texts, max_new_tokens or config.sampling.max_new_tokens
        )
        all_prompts = reader.read(limit, uses_all_fields=function is not None)
        decoding = Decoding(
            config.sampling if samples_randomly else None,
            samples,
            config.train.seed,
            max_new_tokens or _default_new_tokens(config, all_prompts, samples_randomly),
            pretrained.generation_stop_ids(sorted(reader.stop_token_ids)),
        )
        rater = rating.Rater(vocabulary, decoding, function, answers_in_fields=config.get_task().samples_rollouts)
        if keep == "correct" and all(rater.expected(prompt) is None for prompt in all_prompts):
            problem = "--keep correct compares each answer with the expected one, but no prompt has an expected answer."
            raise UserError(problem, "Add the answers to the data, or pass --keep best with a --reward-function.")

        server = None
        if config.sampling.server:
            server = Server(config.sampling.server, parse_duration(config.train.timeout, "train.timeout"))
            served_model = served_model or server.find_model(pretrained, str(model_path))
            server.require_tokenizer(served_model, vocabulary)
            model_description = f"{served_model!r} on the server"
        else:
            verify_model(pretrained)
            base = f" (a LoRA adapter for {pretrained.name})" if pretrained.adapter else ""
            model_description = f"{model_path}{base}"

        job = _describe_job(model, served_model, all_prompts, rater, decoding, function_name)
        path = choose_resumable_file(config, output, "generate", job)
        line_builder = AnswerLineBuilder(model.config, pretrained, vocabulary)
        lines: list[Result] = []

        def make_lines(results: ResumableResults) -> list[Result]:
            for index, group in sorted(results.done.items()):
                lines.extend(
                    line_builder.line(all_prompts[index], kept) for kept in rating.results_to_keep(group, keep)
                )
            return lines

        prompt_tokens_read = 0
        with resumable_results(path, job, make_lines) as results:
            _log_start(len(all_prompts), len(results.done), decoding, model_description)
            if len(results.done) < len(all_prompts):
                decoder: Decoder | ServerDecoder
                try:
                    if server and served_model:
                        decoder = ServerDecoder(server, served_model, pretrained, vocabulary, decoding, concurrency)
                    else:
                        decoder = Decoder(_load(model), pretrained, vocabulary, decoding, chunk)
                    _answer_and_rate(decoder, all_prompts, rater, results)
                except torch.OutOfMemoryError:
                    hint = (
                        "Lower --chunk, or make more GPUs visible. "
                        "The GPUs must hold the full model and the key/value cache of one document."
                    )
                    raise Failure("Out of GPU memory.", hint) from None
                prompt_tokens_read = decoder.prompt_tokens_read

    return rating.summarize([group for _, group in sorted(results.done.items())]) | {
        "kept": len(lines),
        "prompt_tokens": sum(prompt.length for prompt in all_prompts),
        "prompt_tokens_read": prompt_tokens_read,
        "max_new_tokens": decoding.max_new_tokens,
        "results": str(path),
        "answers": lines,
    }


def _require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count > 0):
            raise UserError(f"{name} is {count!r}.", "Pass a whole number above zero.")


def _require_prompts(texts: list[str], eval_data: Any) -> None:
    if texts and eval_data is not None:
        raise UserError("Both prompts and eval_data are given.", "Pass only one of them.")
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"Prompt {number} is {text!r:.60}.", "Pass text that is not empty.")


def _samples_randomly(config: Config, samples: int, greedy: bool) -> bool:
    if not greedy and config.sampling.temperature > 0:
        return samples > 1 or not config.sampling.model_fields_set.isdisjoint({"temperature", "top_p"})
    if samples > 1:
        problem = f"Greedy decoding would write the same answer for each of the {samples:,} samples."
        raise UserError(problem, f"Remove --samples, or {'--greedy' if greedy else 'sampling.temperature=0'}.")
    return False


def _require_usable_options(config: Config, keep: str, function_name: str | None, served_model: str | None) -> None:
    if config.get_task().has_score_head:
        raise UserError(f"task={config.task} has no answers to generate.", "Use `ulysft score` or `ulysft eval`.")
    if keep not in get_args(rating.Keep):
        raise UserError(f"keep is {keep!r}.", f"Pass one of {', '.join(get_args(rating.Keep))}.")
    if keep == "best" and not function_name:
        hint = "Pass --reward-function file.py:function. To choose with a reward model, use `ulysft score --best`."
        raise UserError("--keep best needs a function that rates the answers.", hint)
    if served_model and not config.sampling.server:
        raise UserError("--served-model is given, but sampling.server is not set.", "Set it to the server's URL.")


def _require_language_model(model: FrozenModel) -> None:
    if model.pretrained.has_score_head:
        problem = f"{model.pretrained.display_name} is a reward model or a classifier, which cannot generate answers."
        raise UserError(problem, "Use `ulysft score` or `ulysft eval`.")


def _default_new_tokens(config: Config, prompts: list[Prompt], samples_randomly: bool) -> int:
    """Greedy answers that are only compared with expected ones need not be much longer than those."""
    setting = config.sampling.max_new_tokens
    if "max_new_tokens" in config.sampling.model_fields_set:
        return setting
    lengths = [len(prompt.answer) for prompt in prompts if prompt.answer is not None]
    is_only_compared = len(lengths) == len(prompts) and not samples_randomly
    return max(MIN_DEFAULT_NEW_TOKENS if is_only_compared else setting, 2 * max(lengths, default=0))


def _describe_job(
    model: FrozenModel,
    served_model: str | None,
    prompts: list[Prompt],
    rater: rating.Rater,
    decoding: Decoding,
    function_name: str | None,
) -> Job:
    """Return all that decides the results. A server may move, and a reward function may get a fix, before a resume."""
    prompts_hash = xxhash.xxh3_128()
    for prompt in prompts:
        rated_by = [rater.expected(prompt), prompt.record if function_name else None]
        prompts_hash.update(as_json([prompt.length, *rated_by]).encode())
        prompts_hash.update(prompt.ids.astype("<i4").tobytes())
    job: dict[str, Any] = {
        "the prompts or their records": prompts_hash.hexdigest(),
        "sampling.temperature": decoding.sampling.temperature if decoding.sampling else 0,
        "sampling.top_p": decoding.sampling.top_p if decoding.sampling else 1,
        "train.seed": decoding.seed if decoding.sampling else None,
        "--samples": decoding.samples,
        "--max-new-tokens": decoding.max_new_tokens,
        "the stop tokens": decoding.stop_ids,
        "--reward-function": function_name and function_name.rpartition(":")[2],
    }
    if served_model:
        return job | {"the server's model": served_model}
    settings = model.config.model.model_dump(
        mode="json", include={"rope", "config", "load_in_4bit", "quantize_experts"}
    )
    job |= {f"model.{name}": value for name, value in settings.items()}
    return job | {"the weights": weights_digest(model.files()), "train.precision": model.config.train.precision}


def _log_start(prompts: int, done: int, decoding: Decoding, model_description: str) -> None:
    if done:
        logger.info(f"Resuming: an earlier command has answered {done:,} of the {format_count(prompts, 'prompt')}.")
    method = "greedily"
    if decoding.sampling:
        top_p = f" and top-p {decoding.sampling.top_p:g}" if decoding.sampling.top_p < 1 else ""
        method = f"at temperature {decoding.sampling.temperature:g}{top_p}"
    answers = format_count((prompts - done) * decoding.samples, "answer")
    tokens = format_count(decoding.max_new_tokens, "token")
    logger.info(f"Generating {answers} of up to {tokens} {method}, with {model_description}.")


def _load(model: FrozenModel) -> Any:
    config = model.config
    if config.model.load_in_4bit:
        require_supported("qlora")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = torch.cuda.device_count()
    memory = sum(torch.cuda.mem_get_info(gpu)[0] for gpu in range(gpus)) if gpus else host.available_memory()
    loaded = load_for_generation(config, model.pretrained, choose_dtype(config, device), spread=gpus > 1, memory=memory)
    if any(parameter.is_meta for parameter in loaded.parameters()):  # Transformers found no room for these on a GPU.
        raise torch.OutOfMemoryError
    return loaded.eval()


def _answer_and_rate(
    decoder: Decoder | ServerDecoder, prompts: list[Prompt], rater: rating.Rater, results: ResumableResults
) -> None:
    """Store the results of each prompt that has none yet, and report the progress now and then."""
    done_before = frozenset(results.done)
    progress = ProgressLog("prompt", len(prompts), done=len(done_before))
    with closing(decoder.answers(prompts, done_before)) as groups:
        for index, answers in groups:
            results.add({index: rater.rate(prompts[index], answers)})
            progress.advance()
