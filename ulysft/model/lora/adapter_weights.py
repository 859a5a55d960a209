"""Puts a saved adapter's weights into a model that has its modules."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.errors import UserError, brief
from ulysft.model.added_tokens import ROWS, SAVED_ROWS, embedding_modules, with_mean_rows
from ulysft.model.submodules import Submodules
from ulysft.pretrained.adapter import BY_TOKEN, SavedAdapter

PREFIX = "base_model.model."


def saved_name(name: str) -> str:
    """A parameter's name in the files of Transformers and PEFT."""
    return name.replace(".modules_to_save.default.", ".").replace(".default.", ".").replace(f".{ROWS}", SAVED_ROWS)


def with_wrapper_prefix(name: str, model: Any) -> str:
    """Return the name that a module of a text-only model has in the multimodal `model`. Other names stay as they are.

    `AutoModelForCausalLM` loads only the language model of Qwen3.5, so adapters made with it lack the wrapper's
    prefix.
    """
    parts = Submodules.of(model)
    decoder = next(path for path, module in parts.top.named_modules() if module is parts.decoder)
    inner = re.fullmatch(rf"({re.escape(PREFIX)})?{parts.top.base_model_prefix}\.((\w+)(\..*)?)", name)
    if inner and "." in decoder and hasattr(parts.decoder, inner[3]):
        return f"{inner[1] or ''}{decoder}.{inner[2]}"
    return name


def read_adapter_tensors(adapter: SavedAdapter, model: Any) -> dict[str, Tensor]:
    """Return the adapter's tensors under the keys that PEFT would save for `model`."""
    from peft import load_peft_weights

    tensors = load_peft_weights(str(adapter.files[0].parent), device="cpu")
    if model.config.get_text_config() is model.config:
        return tensors
    return {with_wrapper_prefix(key, model): tensor for key, tensor in tensors.items()}


@torch.no_grad()
def load_adapter_weights(model: Any, adapter: SavedAdapter, token_ids: Sequence[int], *, trains: bool) -> None:
    """PEFT would pass over a weight that it finds no place for, and leave one that is missing as it starts."""
    from peft import set_peft_model_state_dict

    def misfit(why: str) -> UserError:
        hint = "Check model.name and task. An adapter of another kind can be merged with PEFT, and named as model.name."
        return UserError(f"The adapter {adapter.source} does not fit the model: {why}", hint)

    tensors = read_adapter_tensors(adapter, model)
    rows = {key: tensors.pop(key) for key in list(tensors) if key.endswith(SAVED_ROWS)}
    size = model.config.get_text_config().vocab_size
    tensors = {key: with_mean_rows(one, size) if BY_TOKEN.search(key) else one for key, one in tensors.items()}
    trained: dict[str, Tensor] = {saved_name(n): one for n, one in model.named_parameters() if one.requires_grad}
    if (score := f"{PREFIX}score.weight") in trained and trains:  # a reward model may begin from any adapter
        tensors.setdefault(score, trained[score])
    for name, module in embedding_modules(
        model
    ).items():  # PEFT saves these whole if they have grown, though they are frozen
        for key in {f"{PREFIX}{name}{inner}.weight" for inner in ("", ".token_adapter.base_layer")} - trained.keys():
            if key in tensors and not _take_rows(module.weight.data, tensors.pop(key), token_ids, trains):
                raise misfit(f"its {name} is not the base's, and this run would neither train nor save it.")
    known = {*trained, *(saved_name(name) for name, _ in model.named_buffers())}
    if trains and (lost := tensors.keys() - known):
        raise misfit(f"it holds {min(lost)}, which this run would neither train nor save.")
    if any(f"{PREFIX}{name}.lora_A.weight" in tensors for name in embedding_modules(model)):
        raise misfit("it adapts the output head.")
    try:
        missing = set_peft_model_state_dict(model, tensors).missing_keys
        for name, module in embedding_modules(model).items():
            if (saved := rows.get(f"{PREFIX}{name}{SAVED_ROWS}")) is not None:
                module.weight.data[adapter.token_ids(name.rpartition(".")[2])] = saved.to(module.weight)
    except (KeyError, RuntimeError) as error:
        raise misfit(brief(error)) from None
    if absent := trained.keys() & set(map(saved_name, missing)):
        raise misfit(f"it has no {min(absent)}.")


def _take_rows(matrix: Tensor, saved: Tensor, ids: Sequence[int], only: bool) -> bool:
    """False if `only` those rows may change, and others differ by more than rounding to bf16."""
    if saved.shape != matrix.shape:
        return False
    rows = list(ids) if only else slice(None)
    matrix[rows] = (saved := saved.to(matrix))[rows]
    return torch.allclose(matrix, saved, rtol=2**-7, atol=1e-6)
