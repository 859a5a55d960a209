"""Starts the optimizer's float32 weights from the values in the files, rather than from their rounding to bf16.

The model is loaded in bf16, and DeepSpeed makes its master weights from that. A weight that is stored in float32 or
float16, such as Qwen3.5's `A_log` or any adapter, would so move by up to 0.4% before the first step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ulysft.export.base_weights import BaseWeights
from ulysft.export.state_dict_adapter import StateDictAdapter
from ulysft.model.added_tokens import SAVED_ROWS
from ulysft.model.hf.loading import model_config
from ulysft.model.lora.adapter_weights import PREFIX, read_adapter_tensors
from ulysft.model.skeleton import skeleton
from ulysft.pretrained.weights import weight_files
from ulysft.training.run import Run


def restore_exact_weights(run: Run) -> None:
    """For a run that begins at its first step. No rank waits for another here."""
    dtype, pretrained = run.setup.dtype, run.spec.pretrained
    if dtype == torch.float32 or run.config.model.init == "random":
        return
    from_adapter = read_adapter_tensors(pretrained.adapter, run.engine.model.model) if pretrained.adapter else {}
    from_base = _base_reader(run)
    for fragment in run.engine.param_shards():
        name, master = fragment.name, fragment.tensors["weight"]
        stored = from_adapter[name] if name in from_adapter else from_base(name.removeprefix(PREFIX))
        if stored is None or tuple(stored.shape) != run.engine.shapes[name]:
            continue
        exact = stored.flatten()[fragment.start : fragment.start + len(master)].to(master)
        # What loading has changed on purpose, such as the rows of new tokens, stays as it was loaded.
        master.copy_(torch.where(exact.to(dtype).float() == master, exact, master))


def _base_reader(run: Run) -> Callable[[str], Tensor | None]:
    """Return a function that reads a weight by the model's name for it, unless its files have it in the run's dtype."""
    pretrained, config = run.spec.pretrained, model_config(run.config, run.spec.pretrained)
    stored = BaseWeights(weight_files(pretrained.source), config, run.setup.dtype, pretrained.stored_vocab_size)
    layout = StateDictAdapter(skeleton(config, torch.float32, run.spec.task.head), stored.entries)
    groups = {
        name: group
        for group in layout.groups
        if any(stored.entries[key].dtype in ("float32", "float16") for key in group.all_keys)
        for name in group.shapes
    }

    def read(name: str) -> Tensor | None:
        if name.endswith(SAVED_ROWS):
            matrix = read(f"{name.removesuffix(SAVED_ROWS)}.weight")
            return None if matrix is None else matrix[list(pretrained.token_ids)]
        return layout.load(groups[name], stored.tensor)[name] if name in groups else None

    return read
