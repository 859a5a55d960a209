"""Writes a gpt-oss with random weights in the published MXFP4 layout, without ever holding it expanded."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

_BLOCK = 32  # The inputs that share an exponent.
_EXPONENT = 120  # With its bias of 127, this makes the largest weight about 0.05.


def write_mxfp4_model(config: Any, folder: Path) -> None:
    """Write one file for each layer, and one for the other weights."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("meta"):
        shapes = {key: weight.shape for key, weight in AutoModelForCausalLM.from_config(config).state_dict().items()}
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    keys_by_file = defaultdict(list)
    for key in shapes:
        keys_by_file[f"model-{key.split('.')[2] if '.layers.' in key else 'rest'}.safetensors"].append(key)

    weight_map = {}
    for file_name, keys in keys_by_file.items():
        tensors = {}
        for key in keys:
            if len(shapes[key]) == 3:
                experts, inputs, outputs = shapes[key]
                blocks = (experts, outputs, inputs // _BLOCK)
                tensors[f"{key}_blocks"] = torch.randint(256, (*blocks, _BLOCK // 2), dtype=torch.uint8)
                tensors[f"{key}_scales"] = torch.full(blocks, _EXPONENT, dtype=torch.uint8)
            else:
                tensors[key] = torch.normal(1 if key.endswith("norm.weight") else 0, 0.02, shapes[key]).bfloat16()
        save_file(tensors, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file_name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
