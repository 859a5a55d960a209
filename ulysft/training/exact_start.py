"""Starts the optimizer's float32 weights from the values in the files, rather than from their rounding to bf16.

The model is loaded in bf16, and DeepSpeed makes its master weights from that. A weight that is stored in float32 or
float16, such as Qwen3.5's `A_log` or any adapter, would then move by up to 0.4% before the first step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ulysft.model.added_tokens import ADDED_ROWS_KEY_SUFFIX
from ulysft.model.hf.base_weights import BaseWeights
from ulysft.model.hf.loading import model_config
from ulysft.model.hf.state_dict_adapter import StateDictAdapter
from ulysft.model.lora.adapter_weights import PEFT_PREFIX, read_adapter_tensors
from ulysft.model.skeleton import skeleton
from ulysft.pretrained.weights import weight_files
from ulysft.training.run import Run


def restore_exact_weights(run: Run) -> None:
    """Correct the master weights of a run that begins at its first step. No rank waits for another here."""
    dtype, pretrained = run.setup.dtype, run.spec.pretrained
    if dtype == torch.float32 or run.config.model.init == "random":
        return
    adapter_tensors = read_adapter_tensors(pretrained.adapter, run.engine.model.model) if pretrained.adapter else {}
    read_base_weight = _base_weight_reader(run)
    for shard in run.engine.param_shards():
        name, master = shard.name, shard.tensors["weight"]
        stored = adapter_tensors[name] if name in adapter_tensors else read_base_weight(name.removeprefix(PEFT_PREFIX))
        if stored is None or tuple(stored.shape) != run.engine.shapes[name]:
            continue
        exact = stored.flatten()[shard.start : shard.start + len(master)].to(master)
        # What loading has changed on purpose, such as the rows of new tokens, stays as it was loaded.
        was_only_rounded = exact.to(dtype).float() == master
        master.copy_(torch.where(was_only_rounded, exact, master))


def _base_weight_reader(run: Run) -> Callable[[str], Tensor | None]:
    """Return a function that reads a weight by the model's name for it. It gives None if the files hold it in bf16."""
    pretrained = run.spec.pretrained
    config = model_config(run.config, pretrained)
    base = BaseWeights(
        weight_files(pretrained.source), pretrained.config, run.setup.dtype, pretrained.stored_vocab_size
    )
    adapter = StateDictAdapter(skeleton(config, torch.float32, run.spec.task.head), base.entries)
    groups_by_name: dict[str, Any] = {}
    for group in adapter.groups:
        if any(base.entries[key].dtype in ("float32", "float16") for key in group.all_keys):
            groups_by_name |= dict.fromkeys(group.shapes, group)

    def read(name: str) -> Tensor | None:
        if name.endswith(ADDED_ROWS_KEY_SUFFIX):
            matrix = read(f"{name.removesuffix(ADDED_ROWS_KEY_SUFFIX)}.weight")
            return None if matrix is None else matrix[list(pretrained.added_token_ids)]
        return adapter.load(groups_by_name[name], base.tensor)[name] if name in groups_by_name else None

    return read
