"""The checks that a run passes before any weights load. `ulysft train`, `eval`, `plan` and `slurm` all share them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from ulysft.config import Config
from ulysft.data.corpus import Corpus, open_corpus
from ulysft.data.sources.find import find_files
from ulysft.data.sources.remote import Listings
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.forward.float8 import device_has_fp8, no_fp8_error
from ulysft.model.hf.frozen_model import FrozenModel, blaming_the_reference, frozen_model, reference_model
from ulysft.model.hf.loading import check_model, choose_dtype, model_config
from ulysft.model.hf.router_loss import router_aux_loss_weight
from ulysft.model.hf.stored_quantization import stored_format
from ulysft.model.lora.adapters import embedding_module_names
from ulysft.model.skeleton import skeleton
from ulysft.planning.advice import hint_to_fit
from ulysft.planning.footprint import Hardware
from ulysft.planning.gpu_specs import LARGEST_MEMORY
from ulysft.planning.resolved_run import ResolvedRun
from ulysft.pretrained.adapter import EXPORT_RECORD_FILE
from ulysft.pretrained.model_config import Pretrained, get_eos_token_ids
from ulysft.pretrained.weights import weight_files
from ulysft.remote.hub import Commits
from ulysft.sampling.vllm_completions import logprobs_modes
from ulysft.sampling.vllm_policies import require_plain_adapter
from ulysft.topology import Launch
from ulysft.versions import require_supported

T = TypeVar("T")


_SETTINGS_THAT_COMPARE_EVALUATIONS = ("keep_best", "patience")


class Inputs(Enum):
    """What `preflight` reads beside the settings and the models' configs and tokenizers."""

    ALL = auto()  # The run is about to start, so its data and the reference model's weights must be there.
    DATA_IF_AVAILABLE = auto()  # The settings stand in for data that cannot be read. No weights are fetched.
    NONE = auto()


class Coordinator(Protocol):
    """Decides which processes run each stage of `preflight`. In a real run this is `distributed.ranks.Ranks`."""

    @property
    def launch(self) -> Launch:
        """This process's place among the ranks."""

    def run_on_all_ranks(self, work: Callable[[], T], /) -> T:
        """Run `work` on every rank, for as long as it takes. A failure on one rank is raised on all."""

    def local_main_first(self, work: Callable[[], T], /) -> T:
        """Run `work` on one rank of each node, and then on the others, which find the caches filled."""


class SingleProcess:
    """The coordinator of a command that starts no ranks."""

    launch = Launch()

    def run_on_all_ranks(self, work: Callable[[], T]) -> T:
        return work()

    def local_main_first(self, work: Callable[[], T]) -> T:
        return work()


def preflight(
    config: Config,
    hardware: Hardware,
    inputs: Inputs,
    ranks: Coordinator | None = None,
    *,
    evaluated_model: Pretrained | None = None,
    listings: Listings | None = None,
    resumed_rows_per_step: int | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> ResolvedRun:
    """Check a run as far as `inputs` allows, and resolve what its settings leave open. Mistakes raise `UserError`.

    The quick checks come first, so that no mistake in the settings waits for an hour of tokenizing. Too little memory
    raises nothing: the result's `fit` tells of it.

    With `evaluated_model`, the run only evaluates that model. `listings` holds what the servers have answered already,
    so that they are not asked again. `progress` is called with the name of each stage.
    """
    ranks = ranks or SingleProcess()
    trains = evaluated_model is None
    commits = listings.commits if listings else {}
    layout: dict[str, Any] = {
        "world_size": hardware.world_size,
        "gpus_per_node": hardware.ranks_per_node,
        "resumed_rows_per_step": resumed_rows_per_step,
    }

    progress("Checking the model")
    model = evaluated_model or ranks.local_main_first(partial(Pretrained.read, config.model, commits))
    model = replace(model, tokenizer_is_cached=ranks.launch.local_rank > 0, rebuilds_tokenizer=config.began_in_format_1)
    config = ranks.run_on_all_ranks(partial(model.with_head_settings, config))
    if trains:
        config = ranks.run_on_all_ranks(partial(model.with_adapter_settings, config))
        ranks.run_on_all_ranks(partial(_check_starting_model, config, model))
    if config.train.sequence_parallel != "auto":  # The batch sizes can then be checked without the row length.
        ranks.run_on_all_ranks(partial(config.plan, rows=1, seq_len=1, heads=model.query_heads, **layout))
    dtype = choose_dtype(config, hardware.device, is_planned=not hardware.started)
    if config.train.precision == "fp8":
        ranks.run_on_all_ranks(partial(_require_fp8, hardware))
    ranks.run_on_all_ranks(partial(check_model, config, model, dtype))
    weight_format = stored_format(model.config) if config.model.init == "pretrained" else None
    if hardware.started and weight_format and weight_format.extra:  # A plan may be made without that library.
        ranks.run_on_all_ranks(partial(require_supported, weight_format.extra))
    if trains:
        ranks.run_on_all_ranks(partial(router_aux_loss_weight, config, model))
    reference = ranks.local_main_first(partial(_read_reference, config, model, dtype, commits, inputs))

    progress("Counting the steps")
    shows_progress = ranks.launch.rank == 0
    open_data = partial(
        open_corpus, config, progress=shows_progress, pretrained=model, eval_only=not trains, listings=listings
    )
    corpus, data_error = None, None
    if inputs is Inputs.ALL:
        corpus = ranks.local_main_first(open_data)
    elif inputs is Inputs.DATA_IF_AVAILABLE:
        corpus, data_error = _open_data_if_available(config, open_data)
    if corpus and corpus.found_settings:
        config = config.with_(**corpus.found_settings)
    if trains:
        ranks.run_on_all_ranks(partial(_check_evaluation_settings, config, corpus))
    if trains and corpus:
        model = ranks.run_on_all_ranks(partial(_with_stop_token_rows, config, model, corpus))

    if trains and config.sampling.server and config.get_task().samples_rollouts:
        ranks.run_on_all_ranks(partial(_check_server_settings, config, model))

    plan = None
    if corpus:
        plan = ranks.run_on_all_ranks(partial(corpus.plan, estimate=inputs is not Inputs.ALL, **layout))
    elif _states_its_length(config) and config.data.seq_len:
        plan = config.plan(heads=model.query_heads, **layout)
    return ResolvedRun(
        config=config,
        hardware=hardware,
        pretrained=model,
        reference=reference,
        trains=trains,
        corpus=corpus,
        data_error=data_error,
        plan=plan,
    )


def preflight_warnings(config: Config, hardware: Hardware, *, trains: bool) -> Iterator[str]:
    """Yield each reason why a job would fail, before it waits in a queue. This reads no data and fetches no weights."""
    pretrained = None
    try:
        evaluated_model = None
        if not trains:
            config, evaluated_model = frozen_model(config)
        run = preflight(config, hardware, Inputs.NONE, evaluated_model=evaluated_model)
        config, pretrained = run.config, run.pretrained
        Vocabulary(config.model, pretrained)  # This fails for a tokenizer or a chat template that cannot be loaded.
        if trains and config.memory.check:
            yield from _memory_warnings(run)
        if config.model.init == "pretrained" and Path(pretrained.name).is_dir():
            weight_files(pretrained.name)
    except UserError as error:
        yield str(error)
    yield from _data_file_warnings(config, pretrained, trains=trains)
    resume = config.train.resume
    if trains and resume not in ("auto", "never") and not Path(resume).exists():
        yield f"train.resume={resume} does not exist. Set train.resume to auto, never, or the path of a checkpoint."


def _check_starting_model(config: Config, model: Pretrained) -> None:
    """Refuse settings that could not train the model, or would discard its training."""
    if config.model.load_in_4bit and not config.lora.r:
        hint = "Set lora.r to the adapter's rank, such as 16."
        raise UserError(
            "Training with model.load_in_4bit=true needs LoRA, because 4-bit weights cannot be trained.", hint
        )
    if config.began_in_format_1:
        return
    if config.model.init == "random" and Path(model.name, EXPORT_RECORD_FILE).is_file():
        problem = f"model.init=random would discard the weights of {model.name}, which an earlier run has trained."
        hint = "Set model.init=pretrained. To start from random weights, set model.name as the earlier run did."
        raise UserError(problem, hint)


def _require_fp8(hardware: Hardware) -> None:
    """Refuse hardware without FP8 products. A planned GPU is judged by its data sheet, and a real one is asked."""
    if hardware.has_gpus and not hardware.started:
        if hardware.gpu_spec and not hardware.gpu_spec.has_fp8:
            raise no_fp8_error("is planned for a GPU that has no FP8")
    elif not device_has_fp8(hardware.device):
        raise no_fp8_error(f"is on an {torch.cuda.get_device_name()}" if hardware.has_gpus else "is on CPUs")


def _read_reference(
    config: Config, model: Pretrained, dtype: torch.dtype, commits: Commits, inputs: Inputs
) -> FrozenModel | None:
    """Return the reference model that the settings name, if any. Refuse one that cannot score the run's tokens."""
    task = config.get_task()
    if task.reference_name is None:
        return None
    reference = reference_model(config, commits)
    with blaming_the_reference(config):
        check_model(reference.config, reference.pretrained, dtype)
        if inputs is Inputs.ALL:
            reference.files()  # This fails for a model without weights, before the data is tokenized.
        reference_tokens = Vocabulary(reference.config.model, reference.pretrained).token_ids_by_text()
    model_tokens = Vocabulary(config.model, model).token_ids_by_text()
    tokenizers_differ = model_tokens and reference_tokens and model_tokens != reference_tokens
    # The two models may pad their vocabularies differently, so only the ids that the tokenizer has must be in both.
    used_ids = min(model.vocab_size, max(model_tokens.values()) + 1) if model_tokens else model.vocab_size
    if tokenizers_differ or reference.pretrained.vocab_size < used_ids:
        setting = f"{task.reference_setting}={task.reference_name}"
        problem = f"{setting} has a different vocabulary than {model.name}, so it cannot score the run's tokens."
        hint = "Use a model with the same tokenizer, including any tokens in model.add_tokens."
        raise UserError(problem, hint)
    return reference


def _check_server_settings(config: Config, model: Pretrained) -> None:
    """Refuse what no vLLM server could sample, before any weights load."""
    logprobs_modes(config.sampling)
    if config.lora.r:
        require_plain_adapter(config.lora.modules_to_save, bool(model.added_token_ids))


def _states_its_length(config: Config) -> bool:
    """Whether the settings give the number of steps, so that the size of the data does not matter."""
    return bool(config.train.max_steps or config.train.token_budget)


def _open_data_if_available(config: Config, open_data: Callable[[], Corpus]) -> tuple[Corpus | None, UserError | None]:
    """Return the data, or else the error that opening it raised. Only a run with `data.seq_len` can do without it."""
    if not config.data.train and config.data.seq_len is None:
        problem = "The plan needs the row length, but neither data.seq_len nor data.train is set."
        raise UserError(problem, "Set data.seq_len, as in data.seq_len=32768.")
    if config.data.streaming and _states_its_length(config):
        return None, None  # Reading the stream would not change the row length or the steps.
    try:
        return open_data(), None
    except UserError as error:
        if config.data.seq_len is None:
            raise
        return None, error


def _check_evaluation_settings(config: Config, corpus: Corpus | None) -> None:
    """Refuse settings that need evaluations in a run that has no evaluation data.

    Nothing is refused without the corpus, since a field of its records may mark some of them for evaluation.
    """
    for key in _settings_that_need_evaluations(config):
        if not getattr(config.train, key):
            continue
        if corpus and not corpus.has_eval:
            hint = f"Set data.eval or data.eval_fraction. To train without evaluations, set train.{key}=null."
            if key not in _SETTINGS_THAT_COMPARE_EVALUATIONS:
                hint = f"Set data.eval or data.eval_fraction, or remove train.{key}."
            raise UserError(f"train.{key} needs evaluations, but there is no evaluation data.", hint)
        if config.train.eval_every is None and key in _SETTINGS_THAT_COMPARE_EVALUATIONS:
            logger.warning(
                f"train.{key} compares evaluations, but this run evaluates only once, at its end. Set train.eval_every."
            )


def _settings_that_need_evaluations(config: Config) -> tuple[str, ...]:
    if config.began_in_format_1:  # Release 0.1.0 accepted train.eval_every without evaluation data.
        return _SETTINGS_THAT_COMPARE_EVALUATIONS
    return (*_SETTINGS_THAT_COMPARE_EVALUATIONS, "eval_every", "eval_on_start", "eval_group_by")


def _with_stop_token_rows(config: Config, model: Pretrained, corpus: Corpus) -> Pretrained:
    """Have LoRA train the embedding rows of each token that ends the answers and is not yet a stop token of the model.

    A base model was never trained to produce that token, and adapters in the layers cannot change its row.
    """
    if not config.lora.r or not config.get_task().learns_to_stop or config.began_in_format_1:
        return model
    known_ids = {
        *get_eos_token_ids(model.generation_config()),
        *get_eos_token_ids(model.text_config),
        *model.added_token_ids,
    }
    new_ids = tuple(token_id for token_id in corpus.stop_token_ids if token_id not in known_ids)
    if not new_ids:
        return model
    embeddings, head = embedding_module_names(skeleton(model_config(config, model), torch.float32))
    if any(head in name for name in config.lora.modules_to_save):
        return model
    if any(embeddings in name for name in config.lora.modules_to_save):
        token = corpus.vocabulary.describe(new_ids[0])
        problem = f"{model.name} must learn to end its answers with {token}, but this run does not train {head}."
        raise UserError(problem, f"Add {head} to lora.modules_to_save, or remove {embeddings} from that list.")
    return replace(model, added_token_ids=tuple(sorted({*model.added_token_ids, *new_ids})), stop_token_ids=new_ids)


def _memory_warnings(run: ResolvedRun) -> Iterator[str]:
    """Yield a warning if the run does not fit under any of the DeepSpeed JSONs that it may use."""
    footprint = run.fit.footprint
    if footprint is None or footprint.fits:
        return
    if run.hardware.device_memory == LARGEST_MEMORY:
        hint = "This assumes the largest GPU on sale, because --gpu-type is not set to a known GPU"
    else:
        hint = hint_to_fit(run.memory_model)
    problem = f"With rows of {run.seq_len:,} tokens, the run needs {footprint.describe()}."
    yield f"{problem} {hint}. `ulysft plan` shows what uses the memory."


def _data_file_warnings(config: Config, pretrained: Pretrained | None, *, trains: bool) -> Iterator[str]:
    """Look for the data's files without reading them. `pretrained` is None if the model has failed its checks."""
    needs_training_data = trains or not config.data.eval
    for key in ("train", "eval") if needs_training_data else ("eval",):
        sources = config.data.paths(key)
        is_mock = any(source.startswith("mock:") for source in sources)
        if not sources or (is_mock and pretrained is None):
            continue
        try:
            find_files(config, pretrained, key)  # type: ignore[arg-type]  # Only a mock source needs the model.
        except UserError as error:
            yield str(error)
