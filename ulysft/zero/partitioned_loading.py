"""Partitions a model's weights for ZeRO-3 while they load, so that no rank ever holds the full model.

Transformers has its own loader for ZeRO-3, which is not used for three reasons. One rank or all of them would hold the
whole checkpoint, a quantized model would not be partitioned at all, and `zero.Init` would round the buffers to bf16.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_NO_ASYNC_LOAD_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"


@contextlib.contextmanager
def partitioned_as_loaded(ds_config: dict[str, Any]) -> Iterator[None]:
    """Inside this context, each loaded weight is partitioned as soon as it is assigned to its module.

    The embeddings, the head, the adapters and any float32 weights of a bf16 run are left for `deepspeed.initialize` to
    partition.
    """
    partitioner = _Partitioner(ds_config)
    with _loading_one_weight_at_a_time(), register_module_parameter_registration_hook(partitioner):
        yield


class _Partitioner:
    """A hook that PyTorch calls whenever any module registers a parameter."""

    def __init__(self, ds_config: dict[str, Any]) -> None:
        import deepspeed

        self._zero_init = deepspeed.zero.Init
        self._ds_config = ds_config
        self._dtype = torch.bfloat16 if ds_config["bf16"]["enabled"] else torch.float32
        # The rows of each embedding. The vocabulary is among them, but a table of n-grams is larger.
        self._embedding_sizes: set[tuple[int, ...]] = set()
        self._convert_to_zero: Callable[..., None] | None = None

    def __call__(self, module: nn.Module, name: str, parameter: Any) -> None:
        # The embeddings and the head, which has a row for each token, stay intact. Transformers compares the two before
        # it ties them, and partitioned parameters would always look equal.
        if isinstance(module, nn.Embedding):
            self._embedding_sizes.add((module.num_embeddings,))
            return
        is_loaded = getattr(parameter, "_is_hf_initialized", False)
        is_partitioned = hasattr(parameter, "ds_id")
        if not is_loaded or is_partitioned or tuple(parameter.shape[:1]) in self._embedding_sizes:
            return
        # Transformers loads a few small weights in float32. Loading decides later which of them stay so.
        is_wider = parameter.dtype == torch.float32 and self._dtype != torch.float32
        if is_wider or not parameter.numel():  # The matrices of packed experts are empty.
            return
        # On a CPU the weight is copied. Otherwise ZeRO's broadcast would write to the file's memory mapping, whose
        # pages would then stay in memory until the whole file has been read.
        dtype = self._dtype if parameter.is_floating_point() else None
        parameter.data = parameter.data.to(dtype, copy=parameter.is_cpu)
        self._partition(name, parameter)

    def _partition(self, name: str, parameter: Any) -> None:
        # Each `zero.Init` parses the whole config again, so only the first parameter gets one. The others are converted
        # by a method that it leaves on that parameter.
        if self._convert_to_zero:
            self._convert_to_zero(param_list=[parameter])
            return
        holder = nn.Module()
        holder._parameters[name] = parameter  # `register_parameter` would call this hook again.
        self._zero_init(module=holder, config_dict_or_path=self._ds_config)
        self._convert_to_zero = parameter.convert_to_zero_parameters


@contextlib.contextmanager
def _loading_one_weight_at_a_time() -> Iterator[None]:
    """Stop Transformers from reserving GPU memory for the full model, and its threads from reading far ahead."""
    from transformers import modeling_utils

    original_warmup = modeling_utils.caching_allocator_warmup
    original_value = os.environ.get(_NO_ASYNC_LOAD_VARIABLE, "0")
    modeling_utils.caching_allocator_warmup = lambda *_: None
    os.environ[_NO_ASYNC_LOAD_VARIABLE] = "1"
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = original_warmup
        os.environ[_NO_ASYNC_LOAD_VARIABLE] = original_value
