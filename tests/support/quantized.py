"""Tiny checkpoints in the published quantized forms, each with a plain one of the weights that it stands for."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import tiny_model

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_mxfp4(folder):
    """As gpt-oss: 32 inputs of an output share a power of two, and a byte holds two of them, the first one low."""

    def pack(key, tensor):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = tensor.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(120, 124, codes.shape[:-1])
        stored = {f"{key}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), f"{key}_scales": scales.byte()}
        return stored, (_E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT

    return _both(folder, "gpt_oss", {"quant_method": "mxfp4"}, pack, hidden_size=64)


def as_fp8(folder, family, block, **changes):
    """With a `block` as DeepSeek-V3, where the last of a row may be cut short; without one as Ministral 3."""

    def pack(key, tensor):
        if "_proj" not in key or "vision" in key or "multi_modal" in key:
            return None
        codes = (tensor * 500).clamp(-448, 448).to(torch.float8_e4m3fn)
        if block is None:
            scales = each = (torch.rand(()) / 500).bfloat16()
            more = {key.replace("weight", "activation_scale"): torch.ones(())}
        else:
            rows, columns = (torch.arange(side) // size for side, size in zip(tensor.shape, block, strict=True))
            scales, more = torch.rand(rows[-1] + 1, columns[-1] + 1) / 500, {}
            each = scales[rows][:, columns]
        return {key: codes, f"{key}_scale_inv": scales} | more, codes.float() * each.float()

    return _both(folder, family, {"quant_method": "fp8", "weight_block_size": block}, pack, **changes)


def _both(folder, family, quantization, pack, **changes):
    plain = Path(tiny_model(Path(folder, "plain"), family, **changes))
    packed = shutil.copytree(plain, Path(folder, "packed"))
    stored, meant = {}, {}
    for key, tensor in load_file(plain / "model.safetensors").items():
        own, value = pack(key, tensor) or ({key: tensor.clone()}, tensor)
        stored, meant[key] = stored | own, value.clone(memory_format=torch.contiguous_format)
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    save_file(meant, plain / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": quantization}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain
