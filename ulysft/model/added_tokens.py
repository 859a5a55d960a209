"""The rows of added tokens, in the embeddings and the output head.

Under LoRA they are a small parameter beside each frozen matrix. PEFT's own wrapper would copy the whole matrix at each
call and make its whole gradient, so only its file format is used.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.errors import UserError
from ulysft.model.submodules import Submodules, in_use

ROWS = "trainable_tokens_delta"  # PEFT's name, though they replace the matrix's rows and are not added to them
SAVED_ROWS = f".token_adapter.{ROWS}"


def with_mean_rows(tensor: Tensor, rows: int) -> Tensor:
    """A token whose row is the mean has the mean logit, so the model first writes what it did."""
    mean = tensor.mean(0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(rows - len(tensor), *tensor.shape[1:])])


def embedding_modules(model: Any) -> dict[str, Any]:
    """The embeddings and, if there are logits, the output head, by their names in the Transformers model."""
    parts = Submodules.of(model)
    modules = [parts.top.get_input_embeddings(), *[parts.top.get_output_embeddings()] * parts.has_logits]
    names = {module: name for name, module in parts.top.named_modules()}
    return {names[module]: module for module in modules}


@torch.no_grad()
def grow(model: Any, size: int) -> None:
    """Before ZeRO-3 takes these two, which it does last."""
    for module in embedding_modules(model).values():
        for parameter in module.parameters():
            if len(parameter) < size:  # a tied one has grown already
                parameter.data = with_mean_rows(parameter.data, size)
        setattr(module, "num_embeddings" if isinstance(module, nn.Embedding) else "out_features", size)
    model.config.get_text_config().vocab_size = size


def train_rows(model: Any, ids: Sequence[int]) -> dict[str, list[int]] | None:
    """They begin as the matrices have them. Gives PEFT's `trainable_token_indices`, unless both are trained whole."""
    found = embedding_modules(model)
    whole = [name for name, module in found.items() if in_use(module) is not module]
    if not ids or len(whole) == len(found):
        return None
    if whole:
        problem = f"With model.add_tokens, lora.modules_to_save takes both {' and '.join(found)}, or neither."
        raise UserError(problem, "With neither, only the new tokens' rows are trained.")
    rows: dict[nn.Parameter, tuple[str, nn.Parameter]] = {}
    for name, module in found.items():
        module.register_buffer("token_ids", torch.tensor(ids, device=module.weight.device), persistent=False)
        own = nn.Parameter(module.weight.detach()[module.token_ids])
        module.register_parameter(ROWS, rows.setdefault(module.weight, (name, own))[1])
        if isinstance(module, nn.Embedding):
            vars(module)["forward"] = partial(_embed, module, module.forward)
    return {name: list(ids) for name, _ in rows.values()}


def refresh_rows(module: Any) -> Tensor | None:
    """Write the trained rows, if it has any, into the matrix as ZeRO has gathered it."""
    if (rows := getattr(module, ROWS, None)) is not None:
        module.weight.data.index_copy_(0, module.token_ids, rows.detach())
    return rows


def _embed(module: Any, plain: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    rows = refresh_rows(module)
    if rows is None or not torch.is_grad_enabled():
        return plain(ids)
    # Zeros that carry the gradient. The last stands for all other tokens, and for padding, which gets none.
    zeros = nn.functional.pad((rows - rows.detach()) * getattr(module, "embed_scale", 1), (0, 0, 0, 1)).to(rows.dtype)
    places = ids.new_full([module.num_embeddings], len(rows))
    places[module.token_ids] = torch.arange(len(rows), device=ids.device)
    if module.padding_idx is not None:
        places[module.padding_idx] = len(rows)
    return plain(ids).add_(nn.functional.embedding(places[ids], zeros, padding_idx=len(rows)))
