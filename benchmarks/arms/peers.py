"""How the peers load a model."""

from typing import Any

import torch
from transformers.utils import is_flash_attn_2_available

from benchmarks.workload import Job


def attention(job: Job) -> str:
    return "flash_attention_2" if job.workload.device == "cuda" and is_flash_attn_2_available() else "sdpa"


def loading(job: Job) -> dict[str, Any]:
    return {"dtype": torch.bfloat16 if job.bf16 else torch.float32, "attn_implementation": attention(job)}
