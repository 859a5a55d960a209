"""The tensors in a pretrained model's files, one at a time. Quantized ones appear as plain weights."""

import functools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ulysft.model.added_tokens import with_mean_rows
from ulysft.model.hf.dequantize import LazyTensor, dequantized, stored_quantization
from ulysft.pretrained.adapter import BY_TOKEN

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Entry(NamedTuple):
    shape: list[int]
    dtype: str


class BaseWeights:
    """`config` is the model's, and `dtype` that which its quantized tensors get.

    The embeddings and the head, if they were stored for `vocab_size` tokens, appear with the config's number of rows.
    """

    def __init__(self, files: list[Path], config: Any, dtype: torch.dtype, vocab_size: int | None = None) -> None:
        self._dtype, self._open = dtype, functools.lru_cache(2)(_open)
        self._files: dict[str, Path] = {}
        self.entries: dict[str, Entry] = {}
        for file in files:
            found = _entries(self._open(file))
            self.entries |= found
            self._files |= dict.fromkeys(found, file)
        self._plain: dict[str, LazyTensor] = {}
        if quantization := stored_quantization(config):
            raw, self.entries = self.entries, {}
            for key, lazy in dequantized(files, quantization, torch.device("cpu")).items():
                shape, kind = raw.get(key) or raw[f"{key}_blocks"]
                if key not in raw:  # MXFP4: [experts, outputs, blocks, bytes of two inputs each]
                    shape = [shape[0], 2 * shape[2] * shape[3], shape[1]]
                if key not in raw or f"{key}_scale_inv" in raw:
                    self._plain[key], kind = lazy, _name(dtype)
                self.entries[key] = Entry(shape, kind)
        self._grown = [
            key for key, one in self.entries.items() if one.shape[:1] == [vocab_size] and BY_TOKEN.search(key)
        ]
        for key in self._grown:
            self.entries[key].shape[0] = config.get_text_config().vocab_size

    def tensor(self, key: str) -> Tensor:
        return with_mean_rows(self._read(key), self.entries[key].shape[0]) if key in self._grown else self._read(key)

    def _read(self, key: str) -> Tensor:
        if key in self._plain:
            return self._plain[key].read().to(self._dtype)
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
