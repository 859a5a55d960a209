"""Gives added tokens their rows in the embeddings and the output head, and trains those rows under LoRA.

Under LoRA the rows are a small parameter beside each frozen matrix. PEFT's own wrapper would copy the full matrix at
each call and compute its full gradient, so we use only PEFT's file format.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.errors import UserError
from ulysft.model.patching import Replacement
from ulysft.model.submodules import Submodules, active_copy

# The name of that parameter. It is PEFT's name, although the rows replace those of the matrix and are no delta.
ADDED_ROWS_NAME = "trainable_tokens_delta"
# How the parameter's key ends in an adapter file.
ADDED_ROWS_KEY_SUFFIX = f".token_adapter.{ADDED_ROWS_NAME}"


def with_mean_rows(tensor: Tensor, rows: int) -> Tensor:
    """Extend a tensor to `rows` rows with copies of its mean row.

    A token whose row is the mean gets the mean logit, so the model at first generates what it did before.
    """
    mean = tensor.mean(0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(rows - len(tensor), *tensor.shape[1:])])


def embedding_modules(model: Any) -> dict[str, Any]:
    """Return the input embeddings and, if the model has one, its LM head, by their names in the Transformers model."""
    submodules = Submodules.of(model)
    modules = [submodules.hf_model.get_input_embeddings()]
    if submodules.has_logits:
        modules.append(submodules.hf_model.get_output_embeddings())
    names = {module: name for name, module in submodules.hf_model.named_modules()}
    return {names[module]: module for module in modules}


@torch.no_grad()
def grow_vocabulary(model: Any, vocab_size: int) -> None:
    """Extend the embeddings and the LM head to `vocab_size` tokens.

    This must happen before ZeRO-3 partitions these two modules, which it does last.
    """
    for module in embedding_modules(model).values():
        for parameter in module.parameters():
            if len(parameter) < vocab_size:  # A tied weight has been extended already.
                parameter.data = with_mean_rows(parameter.data, vocab_size)
        if isinstance(module, nn.Embedding):
            module.num_embeddings = vocab_size
        else:
            module.out_features = vocab_size
    model.config.get_text_config().vocab_size = vocab_size


def add_trainable_rows(model: Any, token_ids: Sequence[int]) -> dict[str, list[int]] | None:
    """Give the frozen embeddings and LM head a parameter that starts as a copy of these tokens' rows.

    Return PEFT's `trainable_token_indices`, or None if there are no such tokens or both matrices are trained in full.
    """
    modules = embedding_modules(model)
    fully_trained = [name for name, module in modules.items() if active_copy(module) is not module]
    if not token_ids or len(fully_trained) == len(modules):
        return None
    if fully_trained:
        listed = fully_trained[0].rpartition(".")[2]
        both = " and ".join(name.rpartition(".")[2] for name in modules)
        problem = (
            f"lora.modules_to_save lists only {listed}, but with model.add_tokens it must list both {both}, or neither."
        )
        hint = f"Remove {listed} from lora.modules_to_save. The embeddings of the added tokens are still trained."
        raise UserError(problem, hint)

    rows_by_matrix: dict[nn.Parameter, nn.Parameter] = {}
    trainable_token_indices = {}
    for name, module in modules.items():
        module.register_buffer("token_ids", torch.tensor(token_ids, device=module.weight.device), persistent=False)
        if module.weight not in rows_by_matrix:  # A tied head shares the embeddings' rows, and PEFT lists only those.
            rows_by_matrix[module.weight] = nn.Parameter(module.weight.detach()[module.token_ids])
            trainable_token_indices[name] = list(token_ids)
        module.register_parameter(ADDED_ROWS_NAME, rows_by_matrix[module.weight])
    return trainable_token_indices


def refresh_rows(module: Any) -> Tensor | None:
    """Write the module's trainable rows into its matrix, as ZeRO has just gathered it. Return the rows, if any."""
    rows = getattr(module, ADDED_ROWS_NAME, None)
    if rows is not None:
        module.weight.data.index_copy_(0, module.token_ids, rows.detach())
    return rows


def embedding_forwards(model: nn.Module) -> list[Replacement]:
    """Return a `forward` for each embedding that has trainable rows. It wraps the one that the embedding has now."""
    return [
        (module, partial(_embed_with_rows, module, module.forward))
        for module in model.modules()
        if isinstance(module, nn.Embedding) and ADDED_ROWS_NAME in module._parameters
    ]


def _embed_with_rows(module: Any, plain_forward: Callable[[Tensor], Tensor], input_ids: Tensor) -> Tensor:
    """Embed tokens with the refreshed matrix, and add zeros that carry the gradient to the trainable rows."""
    rows = refresh_rows(module)
    if rows is None or not torch.is_grad_enabled():
        return plain_forward(input_ids)

    # One more row of zeros stands for all other tokens and for padding, and gets no gradient.
    other_row = len(rows)
    zeros = (rows - rows.detach()) * getattr(module, "embed_scale", 1)
    zeros = nn.functional.pad(zeros, (0, 0, 0, 1)).to(rows.dtype)
    row_of_token = input_ids.new_full([module.num_embeddings], other_row)
    row_of_token[module.token_ids] = torch.arange(len(rows), device=input_ids.device)
    if module.padding_idx is not None:
        row_of_token[module.padding_idx] = other_row

    embeddings = plain_forward(input_ids)
    return embeddings.add_(nn.functional.embedding(row_of_token[input_ids], zeros, padding_idx=other_row))
