"""Folds a LoRA adapter into the pretrained weights. PEFT computes each sum, as only it knows every layer's shapes."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.checkpoint.format import Checkpoint
from ulysft.errors import UserError
from ulysft.model.added_tokens import ADDED_ROWS_KEY_SUFFIX
from ulysft.model.lora.adapter_weights import PEFT_PREFIX


class LoraMerger:
    """Merges a checkpoint's adapter into one pretrained weight at a time.

    `model` is the base on the meta device, and `folder` holds the adapter's config.
    """

    def __init__(self, checkpoint: Checkpoint, folder: Path, model: Any) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        self._checkpoint = checkpoint
        with warnings.catch_warnings(action="ignore"):
            config = LoraConfig.from_pretrained(str(folder))
            self._token_ids_by_module = config.trainable_token_indices or {}
            config.megatron_config = None  # With it, PEFT would import a module that the checkpoint names.
            config.trainable_token_indices = None  # `merge` copies those rows itself.
            model = inject_adapter_in_model(config, copy.deepcopy(model), low_cpu_mem_usage=True)

        self._layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
        self._layer_name_by_weight = {_adapted_weight_name(name, layer): name for name, layer in self._layers.items()}
        factor_names = self._check_factors()

        # The next two map the model's name for a weight to the checkpoint's name for what was trained of it.
        # These are the trained rows of added tokens.
        self.token_rows = {
            f"{module}.weight": f"{PEFT_PREFIX}{module}{ADDED_ROWS_KEY_SUFFIX}" for module in self._token_ids_by_module
        }
        # These are the weights of `lora.modules_to_save`, and a score head.
        self.saved_in_full = {
            name.removeprefix(PEFT_PREFIX): name
            for name in checkpoint.shapes
            if name not in factor_names and name not in self.token_rows.values()
        }
        self.adapted_names = {*self._layer_name_by_weight, *self.token_rows}

    def merge(self, weight_name: str, pretrained_weight: Tensor) -> Tensor:
        """Return a weight of `adapted_names` with the adapter folded into it, in float32."""
        if weight_name in self.token_rows:
            token_ids = torch.tensor(self._token_ids_by_module[weight_name.removesuffix(".weight")])
            trained_rows = self._checkpoint.tensor(self.token_rows[weight_name])
            return pretrained_weight.float().index_copy(0, token_ids, trained_rows)

        layer_name = self._layer_name_by_weight[weight_name]
        layer = copy.deepcopy(self._layers[layer_name])  # The weights are put in a copy, so they are freed with it.
        for checkpoint_name, factor in _lora_factors(layer_name, layer).items():
            factor.weight = nn.Parameter(self._checkpoint.tensor(checkpoint_name), requires_grad=False)
        base_layer = layer.get_base_layer()
        attribute = weight_name.rpartition(".")[2]
        setattr(base_layer, attribute, nn.Parameter(pretrained_weight.float().clone(), requires_grad=False))
        layer.merge()
        return getattr(base_layer, attribute).data

    def _check_factors(self) -> set[str]:
        """Check that the checkpoint has each layer's A and B in the shapes that PEFT expects. Return their names."""
        factor_names = set()
        for layer_name, layer in self._layers.items():
            for name, factor in _lora_factors(layer_name, layer).items():
                if list(self._checkpoint.shapes.get(name, ())) != list(factor.weight.shape):
                    problem = f"{self._checkpoint.path} has no tensor {name} of the shape that PEFT expects."
                    raise UserError(problem, "Merge with the version of PEFT that the run used.")
                factor_names.add(name)
        return factor_names


def _adapted_weight_name(layer_name: str, layer: Any) -> str:
    """Return the base model's name for the weight that a LoRA layer adapts.

    The adapters of routed experts each name a parameter, and several on one module are nested through `base_layer`.
    """
    module_name = layer_name.replace(".base_layer", "")
    return f"{module_name}.{getattr(layer, 'parameter_name', 'weight')}"


def _lora_factors(layer_name: str, layer: Any) -> dict[str, Any]:
    """Return the modules that hold a layer's A and B, by the checkpoint's names for their weights."""
    return {
        f"{PEFT_PREFIX}{layer_name}.{part}.weight": getattr(layer, part)["default"] for part in ("lora_A", "lora_B")
    }
