"""As tests/support/served.py, for folders without a tokenizer."""

import json
import sys
from pathlib import Path

import torch
import transformers

IDS = torch.arange(40)[None] * 37 % 94 + 3  # longer than any window, or any length that a RoPE switches at


def read(folder):
    values = json.loads(Path(folder, "config.json").read_text())
    cls = getattr(transformers, values["architectures"][0])
    model, report = cls.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"], (folder, report)
    return model(input_ids=IDS, use_cache=False).logits


if __name__ == "__main__":
    with torch.no_grad():
        torch.save((transformers.__version__, {folder: read(folder) for folder in sys.argv[2:]}), sys.argv[1])
