"""Partitions a model's weights for ZeRO-3 while they load, so that no rank ever holds the whole model.

Transformers has a loader of its own for ZeRO-3. It is not used: one rank or all of them hold the whole checkpoint, a
quantized model is not partitioned at all, and `zero.Init` rounds the buffers to bf16.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


@contextlib.contextmanager
def partitioned_as_loaded(ds_config: dict[str, Any]) -> Iterator[None]:
    """Inside, each weight is partitioned as it is put into its module. `deepspeed.initialize` takes what is left."""
    import deepspeed
    from transformers import modeling_utils

    dtype = torch.bfloat16 if ds_config["bf16"]["enabled"] else torch.float32
    vocabulary, convert = 0, None

    def partition(module: nn.Module, name: str, parameter: Any) -> None:
        nonlocal vocabulary, convert
        # Transformers compares the embeddings with the head before it ties them, and partitioned ones look equal.
        if isinstance(module, nn.Embedding):
            vocabulary = max(vocabulary, module.num_embeddings)
            return
        loaded = getattr(parameter, "_is_hf_initialized", False)
        if not loaded or hasattr(parameter, "ds_id") or parameter.shape[:1] == (vocabulary,):
            return
        # On a CPU the broadcast would write to the file's mapping, whose pages then stay until all of it is read.
        parameter.data = parameter.data.to(dtype if parameter.is_floating_point() else None, copy=parameter.is_cpu)
        if convert:  # each `zero.Init` parses the whole config again
            convert(param_list=[parameter])
            return
        alone = nn.Module()
        alone._parameters[name] = parameter  # `register_parameter` would call this hook again
        deepspeed.zero.Init(module=alone, config_dict_or_path=ds_config)
        convert = parameter.convert_to_zero_parameters

    # Transformers would reserve the whole model's room on the GPU, and its threads would read far ahead into it.
    reserve, modeling_utils.caching_allocator_warmup = modeling_utils.caching_allocator_warmup, lambda *_: None
    before, os.environ[_IN_TURN] = os.environ.get(_IN_TURN, "0"), "1"
    try:
        with register_module_parameter_registration_hook(partition):
            yield
    finally:
        modeling_utils.caching_allocator_warmup, os.environ[_IN_TURN] = reserve, before
