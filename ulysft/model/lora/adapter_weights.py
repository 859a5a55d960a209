"""Loads the weights of a saved PEFT adapter into a model that already has the adapter's modules."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.errors import UserError, describe_error
from ulysft.model.added_tokens import ADDED_ROWS_KEY_SUFFIX, ADDED_ROWS_NAME, embedding_modules, with_mean_rows
from ulysft.model.skeleton import is_multimodal
from ulysft.model.submodules import Submodules
from ulysft.pretrained.adapter import VOCAB_SIZED_KEY, SavedAdapter

# PEFT puts this before the name of every module of the model that it wraps.
PEFT_PREFIX = "base_model.model."
# Two values count as equal if they differ by no more than rounding to bf16.
_BF16_RTOL = 2**-7
_LAGUNA_MODULE_NAME = ".mlp.shared_experts."
_LAGUNA_STORED_NAME = ".mlp.shared_expert."


def saved_name(name: str) -> str:
    """Return the name that a parameter of the running model has in the files of Transformers and PEFT."""
    without_adapter_name = name.replace(".modules_to_save.default.", ".").replace(".default.", ".")
    return without_adapter_name.replace(f".{ADDED_ROWS_NAME}", ADDED_ROWS_KEY_SUFFIX)


def keys_for_peft(tensors: dict[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """Return an adapter's tensors under the keys by which PEFT finds their modules.

    PEFT renames an adapter's keys as Transformers does a checkpoint's. Laguna's rule also matches the names that it
    produces, so PEFT would silently skip those. It loads them under the checkpoint's names.
    """
    if model_type != "laguna":
        return tensors
    return {
        key.replace(_LAGUNA_MODULE_NAME, _LAGUNA_STORED_NAME) if ".lora_" in key else key: tensor
        for key, tensor in tensors.items()
    }


def with_wrapper_prefix(name: str, model: Any) -> str:
    """Return the name that a module of a text-only model has in the multimodal `model`. Other names stay as they are.

    `AutoModelForCausalLM` loads only the language model of Qwen3.5, so adapters made with it lack the wrapper's
    prefix.
    """
    submodules = Submodules.of(model)
    decoder_path = next(path for path, module in submodules.hf_model.named_modules() if module is submodules.decoder)
    is_wrapped = "." in decoder_path
    match = re.fullmatch(
        rf"(?P<peft>{re.escape(PEFT_PREFIX)})?{submodules.hf_model.base_model_prefix}\.(?P<in_decoder>(?P<child>\w+)(\..*)?)",
        name,
    )
    if match and is_wrapped and hasattr(submodules.decoder, match["child"]):
        return f"{match['peft'] or ''}{decoder_path}.{match['in_decoder']}"
    return name


def read_adapter_tensors(adapter: SavedAdapter, model: Any) -> dict[str, Tensor]:
    """Return the adapter's tensors under the keys that PEFT would save for `model`."""
    from peft import load_peft_weights

    tensors = load_peft_weights(str(adapter.files[0].parent), device="cpu")
    if model.config.model_type == "laguna":
        return {key.replace(_LAGUNA_STORED_NAME, _LAGUNA_MODULE_NAME): tensor for key, tensor in tensors.items()}
    if not is_multimodal(model.config):
        return tensors
    return {with_wrapper_prefix(key, model): tensor for key, tensor in tensors.items()}


@torch.no_grad()
def load_adapter_weights(model: Any, adapter: SavedAdapter, token_ids: Sequence[int], *, trains: bool) -> None:
    """Load the adapter's weights into the model, and refuse an adapter that does not fit it.

    PEFT alone would skip a weight that it has no place for, and leave a missing one as it was initialized. `token_ids`
    are the tokens whose embedding rows the run trains. With `trains`, the run must also be able to save all it loads.
    """
    from peft import set_peft_model_state_dict

    tensors = read_adapter_tensors(adapter, model)
    token_rows = {key: tensors.pop(key) for key in list(tensors) if key.endswith(ADDED_ROWS_KEY_SUFFIX)}
    # If this run adds tokens, the adapter's embeddings and head have to grow as the model's did.
    vocab_size = model.config.get_text_config().vocab_size
    tensors = {
        key: with_mean_rows(tensor, vocab_size) if VOCAB_SIZED_KEY.search(key) else tensor
        for key, tensor in tensors.items()
    }
    trained: dict[str, Tensor] = {
        saved_name(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    # A reward model may start from an adapter that has no score head.
    score_key = f"{PEFT_PREFIX}score.weight"
    if trains and score_key in trained:
        tensors.setdefault(score_key, trained[score_key])

    # PEFT saves the full embeddings and head if they have grown, even though they are frozen.
    for name, module in embedding_modules(model).items():
        possible_keys = {f"{PEFT_PREFIX}{name}.weight", f"{PEFT_PREFIX}{name}.token_adapter.base_layer.weight"}
        for key in (possible_keys & tensors.keys()) - trained.keys():
            if not _load_frozen_matrix(module.weight.data, tensors.pop(key), token_ids, trains=trains):
                raise _misfit(
                    adapter,
                    f"its copy of {name} differs from the base model's, and this run would neither train nor save "
                    "that module.",
                )
    _refuse_extra_tensors(model, adapter, tensors, trained, trains=trains)

    try:
        missing_keys = set_peft_model_state_dict(model, keys_for_peft(tensors, model.config.model_type)).missing_keys
        _load_token_rows(model, adapter, token_rows)
    except (KeyError, RuntimeError) as error:
        raise _misfit(adapter, describe_error(error)) from None
    if missing := trained.keys() & set(map(saved_name, missing_keys)):
        raise _misfit(adapter, f"it lacks the tensor {min(missing)}.")


def _load_frozen_matrix(matrix: Tensor, saved: Tensor, token_ids: Sequence[int], *, trains: bool) -> bool:
    """Copy saved embeddings or a saved head into the model's frozen `matrix`, and return whether the two now agree.

    A run that trains will save only the rows of `token_ids`. So it takes only those, and the others must be equal.
    """
    if saved.shape != matrix.shape:
        return False
    saved = saved.to(matrix)
    rows = list(token_ids) if trains else slice(None)
    matrix[rows] = saved[rows]
    return torch.allclose(matrix, saved, rtol=_BF16_RTOL, atol=1e-6)


def _refuse_extra_tensors(
    model: Any, adapter: SavedAdapter, tensors: dict[str, Tensor], trained: dict[str, Tensor], *, trains: bool
) -> None:
    """Refuse a tensor that a training run would lose when it saves, and LoRA weights on the output head."""
    buffer_names = {saved_name(name) for name, _ in model.named_buffers()}
    extra_keys = tensors.keys() - trained.keys() - buffer_names
    if trains and extra_keys:
        raise _misfit(adapter, f"it holds the tensor {min(extra_keys)}, which this run would neither train nor save.")
    if any(f"{PEFT_PREFIX}{name}.lora_A.weight" in tensors for name in embedding_modules(model)):
        raise _misfit(adapter, "it has LoRA weights on the output head, which is not supported.")


def _load_token_rows(model: Any, adapter: SavedAdapter, token_rows: dict[str, Tensor]) -> None:
    """Write the rows that the adapter has trained for single tokens into the model's embeddings and head."""
    for name, module in embedding_modules(model).items():
        rows = token_rows.get(f"{PEFT_PREFIX}{name}{ADDED_ROWS_KEY_SUFFIX}")
        if rows is not None:
            module_name = name.rpartition(".")[2]
            module.weight.data[adapter.trained_token_ids(module_name)] = rows.to(module.weight)


def _misfit(adapter: SavedAdapter, reason: str) -> UserError:
    hint = (
        "Check that model.name and task are the ones that the adapter was trained with. "
        "If they are, merge the adapter into its base model with PEFT, and set model.name to the merged model."
    )
    return UserError(f"The adapter {adapter.source} does not fit the model: {reason}", hint)
