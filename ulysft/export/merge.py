"""Folds a LoRA adapter into one pretrained weight at a time. PEFT does the sum, as only it knows each kind's shapes."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.checkpoint.format import Checkpoint
from ulysft.errors import UserError
from ulysft.model.added_tokens import SAVED_ROWS
from ulysft.model.lora.adapter_weights import PREFIX


class Adapter:
    """`model` is the base on the meta device, and `folder` has the adapter's config."""

    def __init__(self, checkpoint: Checkpoint, folder: Path, model: Any) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        self._checkpoint = checkpoint
        with warnings.catch_warnings(action="ignore"):
            config = LoraConfig.from_pretrained(str(folder))
            self._token_ids, config.trainable_token_indices = config.trainable_token_indices or {}, None
            model = inject_adapter_in_model(config, copy.deepcopy(model), low_cpu_mem_usage=True)
        self.layers: dict[str, tuple[str, Any]] = {}  # by the weight that each adapts
        left = dict(checkpoint.shapes)
        for name, layer in model.named_modules():
            if isinstance(layer, LoraLayer):
                weight = f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
                self.layers[weight] = name, layer
                for key, factor in _factors(name, layer).items():
                    if list(left.pop(key, ())) != list(factor.weight.shape):
                        hint = "Merge with the version of PEFT that trained it."
                        raise UserError(f"{checkpoint.path} has no {key} of the shape that PEFT now gives it.", hint)
        self.rows = {f"{name}.weight": f"{PREFIX}{name}{SAVED_ROWS}" for name in self._token_ids}
        self.adapted = {*self.layers, *self.rows}
        # lora.modules_to_save, and a score head
        self.whole = {key.removeprefix(PREFIX): key for key in left if key not in self.rows.values()}

    def merged(self, weight: str, tensor: Tensor) -> Tensor:
        if weight in self.rows:
            ids = torch.tensor(self._token_ids[weight.removesuffix(".weight")])
            return tensor.float().index_copy(0, ids, self._checkpoint.tensor(self.rows[weight]))
        name, layer = self.layers[weight]
        layer, attribute = copy.deepcopy(layer), weight.rpartition(".")[2]  # the copy takes the weights with it
        for key, factor in _factors(name, layer).items():
            factor.weight = nn.Parameter(self._checkpoint.tensor(key), requires_grad=False)
        setattr(layer.get_base_layer(), attribute, nn.Parameter(tensor.float().clone(), requires_grad=False))
        layer.merge()
        return getattr(layer.get_base_layer(), attribute).data


def _factors(name: str, layer: Any) -> dict[str, Any]:
    return {f"{PREFIX}{name}.{part}.weight": getattr(layer, part)["default"] for part in ("lora_A", "lora_B")}
