"""The tensors in a pretrained model's files, one at a time. Quantized ones appear as plain weights."""

import functools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "U8": "uint8", "F8_E4M3": "float8_e4m3fn"}


class Entry(NamedTuple):
    shape: list[int]
    dtype: str


class Stored:
    """`dtype` is that which quantized tensors get."""

    def __init__(self, files: list[Path], dtype: torch.dtype) -> None:
        self._dtype, self._open = dtype, functools.lru_cache(2)(_open)
        self._files: dict[str, Path] = {}
        self._scales: dict[str, str] = {}
        self.entries: dict[str, Entry] = {}
        for file in files:
            found = _entries(self._open(file))
            self.entries |= found
            self._files |= dict.fromkeys(found, file)
        for key, (shape, kind) in list(self.entries.items()):
            name = key.removesuffix("_blocks")
            if kind == "uint8" and name != key and f"{name}_scales" in self.entries:  # MXFP4, two values to a byte
                del self.entries[key]
                self._scales[name], shape = f"{name}_scales", [shape[0], 2 * shape[2] * shape[3], shape[1]]
            elif kind == "float8_e4m3fn" and f"{key}_scale_inv" in self.entries:
                self._scales[name] = f"{key}_scale_inv"
                for unused in (key.removesuffix("weight") + "activation_scale", f"{key}_activation_scale"):
                    self.entries.pop(unused, None)
            else:
                continue
            del self.entries[self._scales[name]]
            self.entries[name] = Entry(shape, _name(dtype))

    def tensor(self, key: str) -> Tensor:
        if key not in self._scales:
            return self._read(key)
        scales = self._read(self._scales[key])
        if key in self._files:
            return _from_fp8(self._read(key), scales).to(self._dtype)
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(self._read(f"{key}_blocks"), scales, dtype=self._dtype)

    def _read(self, key: str) -> Tensor:
        opened = self._open(self._files[key])
        if isinstance(opened, dict):  # tied ones share their memory there, which safetensors refuses
            return opened[key].clone(memory_format=torch.contiguous_format)
        return opened.get_tensor(key)


def entry_of(tensor: Tensor) -> Entry:
    return Entry(list(tensor.shape), _name(tensor.dtype))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _open(file: Path) -> Any:
    if file.suffix == ".bin":  # those from before PyTorch 1.6 cannot be mapped
        return torch.load(file, map_location="cpu", mmap=zipfile.is_zipfile(file), weights_only=True)
    return safe_open(file, "pt")


def _entries(opened: Any) -> dict[str, Entry]:
    if isinstance(opened, dict):
        return {key: entry_of(tensor) for key, tensor in opened.items()}
    views = {key: opened.get_slice(key) for key in opened.offset_keys()}
    return {key: Entry(view.get_shape(), _DTYPES.get(view.get_dtype(), "other")) for key, view in views.items()}


def _from_fp8(weight: Tensor, scales: Tensor) -> Tensor:
    """There is a scale for each block of the matrix, or one for all of it."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(*scales.shape, *[1] * (weight.dim() - scales.dim()))
    for dim in (-2, -1):
        block, rest = divmod(weight.shape[dim], scales.shape[dim])
        size = 2 ** block.bit_length() if rest else block  # the last block may be cut short
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
    return weight.float() * scales
