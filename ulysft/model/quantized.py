"""QLoRA's 4-bit weights, through bitsandbytes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ulysft.model.parts import Parts


def quantization(dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    # Stored as `dtype`, the packed weights are parameters like any other, which ZeRO-3 can partition and offload.
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,
    )


def quantized_matrices(model: Any) -> list[nn.Parameter]:
    """The weights that `model.load_in_4bit` keeps in four bits."""
    weights = (
        one for module in Parts.of(model).layers.modules() if isinstance(module, nn.Linear) for one in [module.weight]
    )
    return [one for one in weights if not one.requires_grad]


@contextlib.contextmanager
def partitioned_as_quantized() -> Iterator[None]:
    """Under ZeRO-3, each matrix that is loaded inside is partitioned as soon as it has been quantized.

    Transformers leaves out `zero.Init` when it quantizes, and so every GPU would hold the whole model first. It also
    reserves that much of the GPU beforehand, for which it has no switch.
    """
    from transformers import modeling_utils
    from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

    if not is_deepspeed_zero3_enabled():
        yield
        return

    def partition(module: nn.Module, name: str, parameter: Any) -> None:
        if getattr(parameter, "bnb_quantized", False) and not hasattr(parameter, "ds_id"):
            import deepspeed

            alone = nn.Module()
            alone._parameters[name] = parameter  # `register_parameter` would call this hook again
            deepspeed.zero.Init(module=alone, config_dict_or_path=deepspeed_config())

    reserve, modeling_utils.caching_allocator_warmup = modeling_utils.caching_allocator_warmup, lambda *_: None
    try:
        with register_module_parameter_registration_hook(partition):
            yield
    finally:
        modeling_utils.caching_allocator_warmup = reserve


def keep_trainable_layout(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, bitsandbytes repacks a weight in place when it is first used in eval mode.

    The new layout has no backward pass, so training would continue after an evaluation, with wrong gradients.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
