"""Turns the settings into a Transformers model with its adapters, and checks beforehand that this will work.

Under ZeRO-3, `load_model` runs inside `zero/partitioned_loading.py`, which partitions each weight as it is assigned.
"""

import copy
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.mixers.registry import untrained_modules
from ulysft.model.added_tokens import grow_vocabulary
from ulysft.model.experts.packed import Placement
from ulysft.model.forward.prepare import prepare_packed_generation
from ulysft.model.hf.base_weights import BaseWeights
from ulysft.model.hf.expert_loading import ExpertLoader, can_pack_experts, format_of_experts, remove_stand_ins
from ulysft.model.hf.freezing import freeze
from ulysft.model.hf.quantization import (
    keep_trainable_layout,
    nf4_config,
    skipped_module_patterns,
    unquantized_experts_warning,
)
from ulysft.model.hf.stored_quantization import stored_format, stored_quantization
from ulysft.model.hf.unused_weights import refuse_unused_weights
from ulysft.model.lora.adapters import add_lora
from ulysft.model.parity_check import check_parity
from ulysft.model.projections import float32_router_names
from ulysft.model.skeleton import copy_without_named_kernels, model_class, skeleton, text_only
from ulysft.model.submodules import Submodules
from ulysft.model.tracing.model_spec import ModelSpec, check_precision, refusing_if_unsupported, trace_model
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files
from ulysft.tasks import task_for_head
from ulysft.units import format_count

_MAX_SHARE_FOR_EXPANDED_WEIGHTS = 0.8  # In generation, the rest of the memory is for the key/value cache.


def choose_dtype(config: Config, device: torch.device, *, is_planned: bool = False) -> torch.dtype:
    """Return the dtype of the weights and activations. `train.precision=auto` means bf16 on a GPU that has it.

    A device that `is_planned` is not this machine's, so it cannot be asked. Such a GPU is assumed to have bf16.
    """
    precision = config.train.precision
    if precision == "auto" and device.type == "cuda":
        has_bf16 = is_planned or torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.bfloat16 if precision in ("bf16", "fp8") else torch.float32


def model_config(config: Config, pretrained: Pretrained) -> Any:
    """Return the Transformers config of the model that is trained, with the task's head."""
    hf_config = _language_model_config(config, pretrained)
    task = config.get_task()
    if task.has_score_head:
        for key, value in task.head_config().items():
            setattr(hf_config, key, value)
    return hf_config


def _language_model_config(config: Config, pretrained: Pretrained) -> Any:
    """Copy the model's Transformers config, without its stored quantization. A random model is text-only."""
    hf_config = copy_without_named_kernels(
        pretrained.text_config if config.model.init == "random" else pretrained.config
    )
    for section in (hf_config, hf_config.get_text_config()):
        vars(section).pop("quantization_config", None)
    return hf_config


def model_spec_of(config: Config, pretrained: Pretrained) -> ModelSpec:
    """Trace the model that is trained on the meta device. A model that is not supported raises a `UserError`."""
    with refusing_if_unsupported(pretrained.name, pretrained.config):
        return trace_model(_language_model_config(config, pretrained))


def check_model(config: Config, pretrained: Pretrained, dtype: torch.dtype) -> None:
    """Refuse a model that cannot be loaded, or cannot be trained exactly. Only its config is read."""
    _check_loadable(config, pretrained)
    if pretrained.adapter and not config.lora.r:
        pretrained.adapter.require_evaluable()
    if config.model.freeze or pretrained.adapter or pretrained.added_token_ids:
        # These settings name modules or parameters, and building the model checks the names.
        empty_model(config, model_config(config, pretrained), dtype, pretrained)
    check_parity(Pretrained(pretrained.name, _language_model_config(config, pretrained)))
    with refusing_if_unsupported(pretrained.name, pretrained.config):
        check_precision(model_spec_of(config, pretrained), dtype)


def _check_loadable(config: Config, pretrained: Pretrained) -> None:
    """Refuse a model whose stored quantization cannot be read, or whose head does not suit the task."""
    reads_weights = config.model.init == "pretrained"
    if reads_weights:
        stored_format(pretrained.config, f"model.name={pretrained.name}")
    if config.get_task().has_score_head:
        _require_linear_score_head(config, pretrained)
    elif (head := pretrained.score_head) and reads_weights and not _may_drop_weights(config):
        problem = (
            f"{pretrained.display_name} is {head.description}, but task={config.task} would discard its score head."
        )
        raise UserError(problem, f"Set task={task_for_head(head)}, or set model.name to a language model.")


def _require_linear_score_head(config: Config, pretrained: Pretrained) -> None:
    model = skeleton(model_config(config, pretrained), torch.float32, "score")
    if not hasattr(model, "score"):
        problem = (
            f"task={config.task} trains a linear score head, but {type(model).__name__} has a different kind of head."
        )
        raise UserError(problem, "Set model.name to a model with a different architecture.")


def _may_drop_weights(config: Config) -> bool:
    """Release 0.1.0 silently ignored stored weights that the model had no place for, and its runs must resume."""
    return config.began_in_format_1


def load_model(
    config: Config,
    pretrained: Pretrained,
    dtype: torch.dtype,
    *,
    spread: bool = False,
    packed_experts: Placement | None = None,
) -> Any:
    """Load the model in training mode, with its adapters added and its frozen parameters marked.

    With `spread`, the layers are divided among all GPUs of this process, as by `device_map="auto"`. With
    `packed_experts`, the routed experts are kept packed in that way, and the model's own `forward` cannot run them.
    """
    _check_loadable(config, pretrained)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    meta_model = skeleton(_stored_model_config(config, pretrained), dtype, config.get_task().head)
    float32_names = float32_router_names(meta_model)
    torch.manual_seed(config.train.seed)
    with _building_in_float32(meta_model, float32_names):
        if config.model.init == "random":
            model = _random_model(config, pretrained, dtype, device)
        else:
            model = _pretrained_model(config, pretrained, meta_model, device, spread=spread, placement=packed_experts)

    for name, parameter in list(model.named_parameters()):
        if name in float32_names:
            # Loading makes every parameter trainable, even a router's fixed bias.
            parameter.requires_grad_(meta_model.get_parameter(name).requires_grad)
        elif parameter.is_floating_point() and parameter.dtype != dtype:
            # Transformers keeps some other weights in float32 too, but ZeRO needs its parameters in one dtype.
            parameter.data = parameter.data.to(dtype)
    # The loss would take the noise of dropout for a difference from the reference model.
    if config.get_task().has_reference:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    freeze(model, config.model)
    # Seed again, so that the adapters do not depend on how many random numbers loading has drawn.
    torch.manual_seed(config.train.seed)
    model = add_lora(model, config, dtype, pretrained).train()
    remove_stand_ins(model)
    return model


def load_for_generation(
    config: Config, pretrained: Pretrained, dtype: torch.dtype, *, spread: bool = False, memory: int | None = None
) -> Any:
    """Load the model in evaluation mode. `memory` is what the devices have free for it, if that is known.

    Expanding an expert again for each new token is slow. So the experts stay packed only with `model.load_in_4bit`, or
    if they are stored quantized and the expanded model would leave too little of `memory`.
    """
    is_too_large = False
    if memory is not None and stored_quantization(pretrained.config):
        weights = skeleton(model_config(config, pretrained), dtype).parameters()
        is_too_large = sum(weight.nbytes for weight in weights) > _MAX_SHARE_FOR_EXPANDED_WEIGHTS * memory
    if config.model.load_in_4bit or is_too_large:
        model_spec = model_spec_of(config, pretrained)
        meta_model = empty_model(config, model_config(config, pretrained), dtype, pretrained)
        if can_pack_experts(meta_model, model_spec, config.model, trains=False):
            model = load_model(config, pretrained, dtype, spread=spread, packed_experts=Placement(experts_per_slice=1))
            prepare_packed_generation(model, model_spec)
            return model.eval()
    return load_model(config, pretrained, dtype, spread=spread).eval()


@contextmanager
def _building_in_float32(meta_model: Any, names: Collection[str]) -> Iterator[None]:
    """Inside this context, these parameters of such a model are created in float32, and so are loaded in it."""
    owners = set()
    for name in names:
        module_name, _, attribute = name.rpartition(".")
        module = meta_model.get_submodule(module_name)
        if type(module) is not nn.Linear:  # Other modules have that class too. Transformers finds these by their names.
            owners.add((type(module), attribute))

    def to_float32(module: nn.Module, name: str, parameter: Any) -> Any:
        if (type(module), name) in owners and parameter.is_meta:
            return nn.Parameter(parameter.float(), parameter.requires_grad)
        return None

    with register_module_parameter_registration_hook(to_float32):
        yield


def empty_model(config: Config, transformers_config: Any, dtype: torch.dtype, start: Pretrained | None = None) -> Any:
    """Build what `load_model` would return, but on the meta device. No weights are read.

    `start` is the model that the run starts from, if its adapter or added tokens should be taken into account.
    """
    with torch.device("meta"):
        hf_class = model_class(transformers_config, config.get_task().head)
        model = text_only(hf_class._from_config(copy.deepcopy(transformers_config), dtype=dtype))
        freeze(model, config.model)
        return add_lora(model, config, dtype, start).train()


def _stored_model_config(config: Config, pretrained: Pretrained) -> Any:
    """Return the config to load the files with. The embeddings grow only afterwards, if the run adds tokens."""
    hf_config = model_config(config, pretrained)
    hf_config.get_text_config().vocab_size = pretrained.stored_vocab_size or pretrained.vocab_size
    return hf_config


def _pretrained_model(
    config: Config,
    pretrained: Pretrained,
    meta_model: Any,
    device: torch.device,
    *,
    spread: bool,
    placement: Placement | None,
) -> Any:
    """Load the stored weights with `from_pretrained`, and refuse files that do not match the model's config."""
    task = config.get_task()
    hf_config = _stored_model_config(config, pretrained)
    dtype = Submodules.of(meta_model).head.weight.dtype
    options: dict[str, Any] = {
        "config": hf_config,
        "dtype": dtype,
        "device_map": "auto" if spread else {"": device},
        # Hub kernels would run unchecked, and each switch between train() and eval() would remove our `forward`s.
        "use_kernels": False,
        "revision": pretrained.revision,
    }
    if config.model.load_in_4bit:
        options["quantization_config"] = nf4_config(dtype, skipped_module_patterns(meta_model))
        if config.model.quantize_experts and not placement and (warning := unquantized_experts_warning(meta_model)):
            logger.warning(warning)

    name_or_path: str | None = pretrained.name
    experts = None
    # Transformers' own dequantization cannot be combined with QLoRA, and would expand the experts too.
    if placement or stored_quantization(pretrained.config):
        weights = BaseWeights(weight_files(pretrained.source), pretrained.config, dtype)
        if placement:
            weight_format = format_of_experts(config.model, pretrained.config)
            experts = ExpertLoader(meta_model, weights, weight_format, device, dtype)
        packed_keys = experts.stored_keys if experts else set()
        keys = [key for key in weights.entries if key not in packed_keys]
        options["state_dict"] = weights.lazy_state_dict(keys, device)
        name_or_path = None

    with _no_progress_bars(), experts.leaving_matrices_out() if experts else nullcontext():
        model, loading_info = model_class(hf_config, task.head).from_pretrained(
            name_or_path, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    keep_trainable_layout(text_only(model))
    if experts:
        loading_info["missing_keys"] = set(loading_info["missing_keys"]) | experts.missing_names
    _refuse_missing_weights(model, pretrained, loading_info)
    if not _may_drop_weights(config):
        refuse_unused_weights(pretrained, loading_info["unexpected_keys"], has_score_head=task.has_score_head)
    if experts and placement:
        experts.load_into(model, placement)
    if pretrained.stored_vocab_size:
        grow_vocabulary(model, pretrained.vocab_size)
    return model


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Hide Transformers' bar for loading weights, which every rank would draw. The download had a separate bar."""
    from transformers.utils import logging

    previous_hook = logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)


def _refuse_missing_weights(model: Any, pretrained: Pretrained, loading_info: dict[str, Any]) -> None:
    """Refuse a model in which Transformers has left a weight random. Only a new score head may start that way."""
    absent = set(loading_info["missing_keys"]) - {"score.weight"}
    wrong_shape = {name for name, *_ in loading_info["mismatched_keys"]}
    # The towers of a multimodal model have been removed by now, so their weights do not count.
    missing = sorted((absent | wrong_shape) & model.state_dict().keys())
    if not missing:
        return
    more = f" and {format_count(len(missing) - 1, 'more tensor')}" if len(missing) > 1 else ""
    in_shape = " in the shape that its config expects" if wrong_shape else ""
    raise UserError(
        f"{pretrained.name} has no weights for {missing[0]}{more}{in_shape}, so part of the model would be "
        "initialized at random.",
        "Check that the model's config.json matches its weight files, and that the model suits the task.",
    )


class _NewTensor(NamedTuple):
    """A parameter or buffer that has just been given memory, as the attribute `name` of `module`."""

    module: nn.Module
    name: str
    tensor: torch.Tensor


@torch.no_grad()
def _random_model(config: Config, pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Any:
    """Build a model with Transformers' own random initialization.

    It is built one layer at a time, so that ZeRO-3 has partitioned each layer before the next one takes up memory.
    """
    model = skeleton(model_config(config, pretrained), dtype, config.get_task().head)
    if untrained_modules(model):
        logger.warning(
            "The loss gives this model's indexers no gradient. With model.init=random they stay random, and so "
            "attention selects its keys at random. To train such a model, start from pretrained weights."
        )
    submodules = Submodules.of(model)
    for layer in submodules.layers:
        new_tensors = _allocate_meta_tensors(layer, device)
        layer.apply(submodules.decoder._initialize_weights)
        _finish_initialization(new_tensors)

    # What remains on the meta device is outside the layers: the embeddings, the final norm and the head.
    new_tensors = _allocate_meta_tensors(model, device)
    model.initialize_weights()
    _finish_initialization(new_tensors)
    model.tie_weights()
    return model


def _allocate_meta_tensors(root: nn.Module, device: torch.device) -> list[_NewTensor]:
    """Give memory to the meta tensors under `root`. Floats are filled with NaN, to expose any left uninitialized."""
    new_tensors = []
    for module in root.modules():
        for name, meta in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not meta.is_meta:
                continue
            tensor = torch.full_like(meta, math.nan if meta.is_floating_point() else 0, device=device)
            if isinstance(meta, nn.Parameter) and not meta.requires_grad:
                # A router's fixed bias becomes a buffer, because a new model's checkpoints save no frozen parameters.
                delattr(module, name)
                module.register_buffer(name, tensor)
            else:
                setattr(module, name, nn.Parameter(tensor) if isinstance(meta, nn.Parameter) else tensor)
            new_tensors.append(_NewTensor(module, name, getattr(module, name)))
    return new_tensors


def _finish_initialization(new_tensors: list[_NewTensor]) -> None:
    """Check that Transformers has initialized each tensor, and hand it over to ZeRO-3."""
    for module, name, tensor in new_tensors:
        if tensor.isnan().any():
            problem = (
                "model.init=random does not work for this model, because Transformers does not initialize the tensor "
                f"{name} of {type(module).__name__}."
            )
            raise UserError(
                problem,
                "Create and save a randomly initialized model with Transformers. "
                "Then set model.name to its folder, and remove model.init.",
            )
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        # Loading assigns each weight once it has its values, and that assignment is what makes ZeRO-3 partition it.
        setattr(module, name, tensor)
