"""Reads the tensors of a pretrained model's files, one at a time."""

import functools
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from torch import Tensor

from ulysft.errors import UserError
from ulysft.model.added_tokens import with_mean_rows
from ulysft.model.hf.stored_quantization import (
    DESCRIPTION_SUFFIXES,
    QuantizedWeight,
    find_quantized_weights,
    stored_format,
)
from ulysft.pretrained.adapter import VOCAB_SIZED_KEY
from ulysft.versions import require_supported

_SAFETENSORS_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_ONE_BYTE_DTYPES = ("F8", "F4", "U8", "I8")  # Safetensors' names begin with these.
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
        headers: dict[str, TensorEntry] = {}
        for file in files:
            file_headers = _list_headers(self._open(file))
            headers |= file_headers
            self._file_by_key |= dict.fromkeys(file_headers, file)
        self.entries = {key: TensorEntry(shape, _torch_name(name)) for key, (shape, name) in headers.items()}

        self.quantized: dict[str, QuantizedWeight] = {}  # By their keys in `entries`.
        if weight_format := stored_format(config):
            if weight_format.extra:
                require_supported(weight_format.extra)
            shapes = {key: header.shape for key, header in headers.items()}
            dtypes = {key: header.dtype for key, header in headers.items()}
            self.quantized = find_quantized_weights(shapes, dtypes, weight_format)
            self._show_as_plain(dtypes)

        self._resized_keys = [
            key
            for key, entry in self.entries.items()
            if entry.shape[:1] == [vocab_size] and VOCAB_SIZED_KEY.search(key)
        ]
        for key in self._resized_keys:
            self.entries[key].shape[0] = config.get_text_config().vocab_size

    def tensor(self, key: str, device: torch.device | None = None) -> Tensor:
        """Read one of `entries`. A quantized weight is expanded on `device`."""
        if key in self.quantized:
            weight_format, field_keys, _ = self.quantized[key]
            tensor = weight_format.expand([self.stored(field).to(device) for field in field_keys], self._dtype)
        else:
            tensor = self.stored(key).to(device)
        return with_mean_rows(tensor, self.entries[key].shape[0]) if key in self._resized_keys else tensor

    def stored(self, key: str) -> Tensor:
        """Return a tensor as the files hold it. Of a safetensors file, only the parts that are then used are read."""
        weight_file = self._open(self._file_by_key[key])
        if isinstance(weight_file, dict):
            # Tied tensors share their memory in a .bin file, and safetensors refuses to write such tensors.
            return weight_file[key].clone(memory_format=torch.contiguous_format)
        return weight_file.get_tensor(key)

    def release_pages(self) -> None:
        """Close the safetensors files. What has been read of an open one counts as this process's memory."""
        if any(file.suffix == ".safetensors" for file in set(self._file_by_key.values())):
            self._open.cache_clear()

    def lazy_state_dict(self, keys: Iterable[str], device: torch.device) -> dict[str, "_LazyTensor"]:
        """Return a state dict for `from_pretrained`, whose tensors are read when they are loaded."""
        return {key: _LazyTensor(self, key, device) for key in keys}

    def _show_as_plain(self, stored_dtypes: dict[str, str]) -> None:
        """Replace the entries of packed values and their scales with those of the weights that they stand for."""
        plain_keys = {weight.field_keys[0]: key for key, weight in self.quantized.items()}
        stored_entries = self.entries
        self.entries = {}
        for key, entry in stored_entries.items():
            if plain_key := plain_keys.get(key):
                self.entries[plain_key] = TensorEntry(self.quantized[plain_key].shape, dtype_name(self._dtype))
            elif key.endswith(DESCRIPTION_SUFFIXES):
                continue
            elif stored_dtypes[key].startswith(_ONE_BYTE_DTYPES) or key.endswith(".weight_packed"):
                raise UserError(
                    f"The tensor {key} in {self._file_by_key[key]} is quantized in a format that ulysft cannot read.",
                    "Set model.name to the unquantized model.",
                )
            else:
                self.entries[key] = entry


@dataclass(frozen=True)
class _LazyTensor:
    """A tensor that is read only when it is indexed. Transformers reads a safetensors slice by `[...]` too."""

    weights: BaseWeights
    key: str
    device: torch.device

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.weights.tensor(self.key, self.device)[index]
        self.weights.release_pages()
        return tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _torch_name(header_dtype: str) -> str:
    """Return the dtype for a `TensorEntry`. The headers of a .bin file have PyTorch's lowercase names already."""
    return header_dtype if header_dtype.islower() else _SAFETENSORS_DTYPES.get(header_dtype, "other")


def _open_weight_file(path: Path) -> Any:
    """Return the state dict of a .bin file, or the handle of a safetensors file."""
    if path.suffix == ".bin":
        can_map = zipfile.is_zipfile(path)  # Files from before PyTorch 1.6 cannot be memory-mapped.
        return torch.load(path, map_location="cpu", mmap=can_map, weights_only=True)
    return safe_open(path, "pt")


def _list_headers(weight_file: Any) -> dict[str, TensorEntry]:
    """Return each tensor's shape, and its dtype as the file names it."""
    if isinstance(weight_file, dict):
        return {key: TensorEntry.of(tensor) for key, tensor in weight_file.items()}
    headers = {key: weight_file.get_slice(key) for key in weight_file.offset_keys()}
    return {key: TensorEntry(header.get_shape(), header.get_dtype()) for key, header in headers.items()}
