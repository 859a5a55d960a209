"""How the peers load a model."""

from typing import Any

import torch
from transformers.utils import is_flash_attn_2_available

from benchmarks.workload import Trial


def attention(trial: Trial) -> str:
    return "flash_attention_2" if trial.workload.device == "cuda" and is_flash_attn_2_available() else "sdpa"


def loading(trial: Trial) -> dict[str, Any]:
    return {"dtype": torch.bfloat16 if trial.bf16 else torch.float32, "attn_implementation": attention(trial)}
