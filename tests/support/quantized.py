"""Tiny checkpoints in the published quantized forms, each with a plain one of the weights that it stands for."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import reference
from tests.support.tiny import tiny_model

INT4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32},
        }
    },
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_mxfp4(folder, **changes):
    """As gpt-oss: 32 inputs of an output share a power of two, and a byte holds two of them, the first one low."""

    def pack(key, tensor):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = tensor.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(120, 124, codes.shape[:-1])
        stored = {f"{key}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), f"{key}_scales": scales.byte()}
        return stored, (_E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT

    return _both(folder, "gpt_oss", {"quant_method": "mxfp4"}, pack, hidden_size=64, **changes)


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


def as_int4(folder, family="kimi_k25", **changes):
    """As Kimi K2.5: only the routed experts, in groups of 32 inputs. The format's own library packs them."""
    from compressed_tensors.compressors import pack_to_int32

    def pack(key, tensor):
        if ".experts." not in key:
            return None
        values = torch.randint(-8, 8, tensor.shape, dtype=torch.int8)
        scales = (torch.rand(len(tensor), tensor.shape[1] // 32) / 20).bfloat16()
        stored = {"_packed": pack_to_int32(values, 4), "_scale": scales, "_shape": torch.tensor(tensor.shape).int()}
        meant = values.bfloat16() * scales.repeat_interleave(32, 1)
        return {key + suffix: value.contiguous() for suffix, value in stored.items()}, meant.float()

    return _both(folder, family, INT4_CONFIG, pack, **{"hidden_size": 64, "moe_intermediate_size": 32} | changes)


def with_experts_rounded_to_nf4(folder, family, **changes):
    """Return an unquantized checkpoint, and a copy in which bitsandbytes has quantized and restored each expert."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    original = tiny_model(Path(folder, "original"), family, **changes)
    model = reference.load(original)
    for name, parameter in model.named_parameters():
        if ".experts." in name and parameter.dim() == 3:
            for matrix in parameter.data:
                blocks = matrix.view(-1, 64)  # bitsandbytes' AVX-512 kernel misreads rows that are no whole blocks.
                blocks.copy_(dequantize_4bit(*quantize_4bit(blocks, blocksize=64, quant_type="nf4")))
    model.save_pretrained(Path(folder, "rounded"))
    return original, Path(folder, "rounded")


def _both(folder, family, quantization, pack, **changes):
    plain = Path(tiny_model(Path(folder, "plain"), family, **changes))
    packed = shutil.copytree(plain, Path(folder, "packed"))
    stored, meant = {}, {}
    for key, tensor in load_file(plain / "model.safetensors").items():
        own, value = pack(key, tensor) or ({key: tensor.clone()}, tensor)
        stored, meant[key] = stored | own, value.clone(memory_format=torch.contiguous_format)
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    save_file(meant, plain / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    section = config["text_config"] if family == "kimi_k25" else config
    section["quantization_config"] = quantization
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain
