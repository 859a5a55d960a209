"""Reads the tensors of a pretrained model's files, one at a time."""

import functools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from torch import Tensor

from ulysft.model.added_tokens import with_mean_rows
from ulysft.model.hf.dequantize import LazyTensor, dequantized_state_dict, stored_quantization
from ulysft.pretrained.adapter import VOCAB_SIZED_KEY

_SAFETENSORS_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_MAX_OPEN_FILES = 2


class TensorEntry(NamedTuple):
    """The shape and dtype of a stored tensor, which are known without reading it."""

    shape: list[int]
    dtype: str

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(list(tensor.shape), dtype_name(tensor.dtype))


class BaseWeights:
    """The tensors of a pretrained model's weight files. `entries` lists them by key, and `tensor` reads them.

    Quantized tensors appear as plain weights of `dtype`. If the embeddings and the head were stored for `vocab_size`
    tokens, they appear with the number of rows that `config`, the model's config, gives them.
    """

    def __init__(self, files: list[Path], config: Any, dtype: torch.dtype, vocab_size: int | None = None) -> None:
        self._dtype = dtype
        self._open = functools.lru_cache(_MAX_OPEN_FILES)(_open_weight_file)
        self._file_by_key: dict[str, Path] = {}
        self.entries: dict[str, TensorEntry] = {}
        for file in files:
            file_entries = _list_entries(self._open(file))
            self.entries |= file_entries
            self._file_by_key |= dict.fromkeys(file_entries, file)

        self._quantized: dict[str, LazyTensor] = {}
        if quantization := stored_quantization(config):
            self._show_as_plain(dequantized_state_dict(files, quantization, torch.device("cpu")))

        self._resized_keys = [
            key
            for key, entry in self.entries.items()
            if entry.shape[:1] == [vocab_size] and VOCAB_SIZED_KEY.search(key)
        ]
        for key in self._resized_keys:
            self.entries[key].shape[0] = config.get_text_config().vocab_size

    def tensor(self, key: str) -> Tensor:
        if key in self._resized_keys:
            return with_mean_rows(self._read(key), self.entries[key].shape[0])
        return self._read(key)

    def _show_as_plain(self, plain_tensors: dict[str, LazyTensor]) -> None:
        """Replace the entries of packed values and their scales with those of the weights that they stand for."""
        stored_entries = self.entries
        self.entries = {}
        for key, lazy_tensor in plain_tensors.items():
            if key not in stored_entries:
                # MXFP4 stores blocks of inputs, with two values in each byte.
                experts, outputs, blocks, block_bytes = stored_entries[f"{key}_blocks"].shape
                shape = [experts, 2 * blocks * block_bytes, outputs]
            elif f"{key}_scale_inv" in stored_entries:  # FP8 keeps the weight's shape.
                shape = stored_entries[key].shape
            else:
                self.entries[key] = stored_entries[key]
                continue
            self._quantized[key] = lazy_tensor
            self.entries[key] = TensorEntry(shape, dtype_name(self._dtype))

    def _read(self, key: str) -> Tensor:
        if key in self._quantized:
            return self._quantized[key].read().to(self._dtype)
        weight_file = self._open(self._file_by_key[key])
        if isinstance(weight_file, dict):
            # Tied tensors share their memory in a .bin file, and safetensors refuses to write such tensors.
            return weight_file[key].clone(memory_format=torch.contiguous_format)
        return weight_file.get_tensor(key)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _open_weight_file(path: Path) -> Any:
    """Return the state dict of a .bin file, or the handle of a safetensors file."""
    if path.suffix == ".bin":
        can_map = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 cannot be memory-mapped.
        return torch.load(path, map_location="cpu", mmap=can_map, weights_only=True)
    return safe_open(path, "pt")


def _list_entries(weight_file: Any) -> dict[str, TensorEntry]:
    if isinstance(weight_file, dict):
        return {key: TensorEntry.of(tensor) for key, tensor in weight_file.items()}
    entries = {}
    for key in weight_file.offset_keys():
        header = weight_file.get_slice(key)
        entries[key] = TensorEntry(header.get_shape(), _SAFETENSORS_DTYPES.get(header.get_dtype(), "other"))
    return entries
